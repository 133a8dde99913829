"""A video's frames as a zip of pictures in the cache, without those that are nearly the same."""

import hashlib
import io
import logging
import zipfile
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dnnlib import UserError
from dnnlib.paths import atomic_path, cache_dir

SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi")
VERSION = 1  # Raise it when other frames would be chosen.
MAX_RATE, MAX_FRAMES, MAX_SIDE, MAX_HOURS = 5, 10_000, 1024, 4  # The side is the shorter one.
PRINT_SIDE, LEAST_DIFFERENCE = 16, 6  # The root mean square between thumbnails, in grey levels.
# Of the many things that ffmpeg opens, such as playlists, these name no other file or address.
ONLY_VIDEOS = ["-protocol_whitelist", "file", "-format_whitelist", "mov,matroska,avi"]


def frames_of(video: Path) -> Path:
    status = video.stat()
    identity = repr([VERSION, str(video.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    path = cache_dir("videos", f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.zip")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with atomic_path(path) as partial, zipfile.ZipFile(partial, "w") as archive:
                for seconds, frame in _distinct(_sampled(video)):
                    frame.save(encoded := io.BytesIO(), "JPEG", quality=98, subsampling=0)
                    archive.writestr(f"{seconds:08.2f}s.jpg", encoded.getvalue())
        except (OSError, RuntimeError) as error:
            cause = next(filter(None, reversed(str(error).splitlines())), "")
            raise UserError(f"cannot read the video {video} ({cause[:200]})") from error
    return path


def _sampled(video: Path) -> Iterator[tuple[float, Image.Image]]:
    """Upright, with square pixels, and spread over the whole length."""
    import imageio_ffmpeg

    logging.getLogger("imageio_ffmpeg").setLevel(logging.ERROR)  # It would warn of each change of size.

    def reading(*filters: str) -> Generator[Any, None, None]:
        output = ["-vf", ",".join(filters)]
        return imageio_ffmpeg.read_frames(f"file:{video}", input_params=ONLY_VIDEOS, output_params=output)

    with closing(reading("scale=2:2")) as probe:
        duration = next(probe)["duration"]
    if duration > 3600 * MAX_HOURS:
        raise UserError(f"{video} is past the limit of {MAX_HOURS} hours; cut out a part")
    rate, shrink = min(MAX_RATE, MAX_FRAMES / max(duration, 1)), f"min(1,{MAX_SIDE}/min(iw*sar,ih))"
    with closing(reading(f"fps={rate}", f"scale='iw*sar*{shrink}':'ih*{shrink}':flags=lanczos")) as frames:
        size = next(frames)["size"]
        for index, data in zip(range(MAX_FRAMES), frames, strict=False):
            yield index / rate, Image.frombytes("RGB", size, data)


def _distinct(frames: Iterator[tuple[float, Image.Image]]) -> Iterator[tuple[float, Image.Image]]:
    """Each is compared with all that were kept, since a camera often comes back."""
    prints, kept = np.empty((MAX_FRAMES, 3 * PRINT_SIDE**2), np.float32), 0
    squares = np.empty(MAX_FRAMES, np.float32)
    for seconds, frame in frames:
        own = (
            np.asarray(frame.resize((PRINT_SIDE, PRINT_SIDE), Image.Resampling.BOX), np.float32).ravel() - 128
        )
        distances = squares[:kept] - 2 * (prints[:kept] @ own) + own @ own
        if (distances >= LEAST_DIFFERENCE**2 * len(own)).all():
            prints[kept], squares[kept], kept = own, own @ own, kept + 1
            yield seconds, frame
