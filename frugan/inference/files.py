"""Write pictures, sheets of pictures and videos."""

import os
import subprocess
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import imageio_ffmpeg
import numpy as np

from dnnlib import UserError, outputs
from dnnlib.sizes import Size
from torch_utils.pictures import save_picture

MAX_GRID_PIXELS = 2**28
WRITER_THREADS = 8  # They wait for the disk much of the time.

FFMPEG_PIXELS = {1: "gray", 3: "rgb24", 4: "rgba"}
FFMPEG_OUTPUTS = {
    # Players guess the colour matrix from the size unless the file states it.
    ".mp4": "-vf scale=out_color_matrix=bt709:out_range=tv -colorspace bt709 -pix_fmt yuv420p "
    "-c:v libx264 -crf 15 -movflags +faststart -f mp4",
    # With a palette for each frame, ffmpeg need not hold the whole video in memory.
    ".gif": "-vf split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1 -loop 0 -f gif",
}


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot create the folder {path}: {error.strerror}") from error


def claim_all(planned: Iterable[tuple[Path, outputs.Kind]], label: str) -> None:
    """Before any work, so that a refusal leaves the folder as it was."""
    if moving := [aside for path, kind in planned if (aside := outputs.claim(path, kind, label))]:
        print(f"Another label's files are kept, under names like {moving[0]}")


def save_samples(pictures: Iterable[tuple[Path, np.ndarray, dict[str, Any]]], label: str) -> None:
    """Encode and write in the background, while the next pictures are computed."""
    pending: deque[Future[None]] = deque()
    with ThreadPoolExecutor(WRITER_THREADS) as pool:
        for path, picture, settings in pictures:
            pending.append(pool.submit(save_picture, path, picture, "sample", label, settings))
            if len(pending) > 8 * WRITER_THREADS:
                pending.popleft().result()
        for write in pending:
            write.result()


def empty_grid(rows: int, columns: int, size: Size, channels: int) -> np.ndarray:
    """Black, and [rows, H, columns, W, C], so that `grid[row, :, column]` is a picture."""
    if rows * columns * size.pixels > MAX_GRID_PIXELS:
        raise UserError(
            f"a grid of {rows}×{columns} pictures is too large: at most {MAX_GRID_PIXELS // size.pixels:,} "
            f"of {size} pixels fit"
        )
    return np.zeros((rows, size.height, columns, size.width, channels), np.uint8)


def save_video(path: Path, frames: Iterable[np.ndarray], fps: int, label: str = "") -> None:
    """uint8 [H, W, C] frames as an MP4 or a looping GIF, by the suffix of `path`."""
    frames = iter(frames)
    first = next(frames)
    height, width, channels = first.shape
    source = f"-f rawvideo -pix_fmt {FFMPEG_PIXELS[channels]} -s {width}x{height} -r {fps} -i -"
    arguments = f"-v error {source} {FFMPEG_OUTPUTS[path.suffix.lower()]}".split()
    with outputs.replacing(path, "video", label) as partial:
        # Not imageio_ffmpeg.write_frames, which ignores a failure while the file is finished.
        command = [imageio_ffmpeg.get_ffmpeg_exe(), *arguments, f"file:{partial}"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as ffmpeg:
            assert ffmpeg.stdin is not None
            with suppress(BrokenPipeError):  # ffmpeg gave up, and says why below.
                for frame in chain([first], frames):
                    ffmpeg.stdin.write(frame.tobytes())
            complaint = ffmpeg.communicate()[1].decode(errors="replace").strip()
        if ffmpeg.returncode:
            raise UserError(
                f"cannot write {path}: {complaint.splitlines()[-1] if complaint else 'ffmpeg stopped'}"
            )
        _append_mark(partial, path.suffix.lower(), bytes(outputs.Mark("video", label)))


def _append_mark(path: Path, suffix: str, mark: bytes) -> None:
    """As a comment before a GIF's last byte, or as a `free` box, which MP4 players skip."""
    with path.open("r+b") as file:
        if suffix == ".gif":
            file.seek(-1, os.SEEK_END)
            file.write(b"\x21\xfe" + bytes([len(mark)]) + mark + b"\x00\x3b")
        else:
            file.seek(0, os.SEEK_END)
            file.write((8 + len(mark)).to_bytes(4) + b"free" + mark)
