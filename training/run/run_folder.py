"""A run's folder, its lock and its logs. Only rank 0 writes."""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tqdm import tqdm

from dnnlib import UserError, atomic_path, outputs
from dnnlib.paths import PARTIAL_PATTERN, try_lock, where_supported
from torch_utils import training_stats
from training.run.history import STATS

LOG = "log.txt"
MAX_NAME_BYTES = 200


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error


def create_numbered(outdir: Path, description: str) -> Path:
    description = description.encode()[:MAX_NAME_BYTES].decode(errors="ignore")
    with writing(outdir):
        outdir.mkdir(parents=True, exist_ok=True)
        used = [int(match[0]) for path in outdir.iterdir() if (match := re.match(r"\d+(?=-)", path.name))]
        for number in count(max(used, default=-1) + 1):
            path = outdir / f"{number:05}-{description}"
            try:
                path.mkdir()  # Atomic, so two jobs that start together get two folders.
                break
            except FileExistsError:
                continue
    return path


class RunFolder:
    """On other ranks, `writer` is False and every method does nothing."""

    def __init__(self, path: Path, writer: bool) -> None:
        self.path, self.writer = path, writer
        self._lock: ExitStack | None = None
        self._events: EventsWriter | None = None

    def __enter__(self) -> "RunFolder":
        if self.writer:
            self._lock = try_lock(self.path, ".lock")
            if self._lock is None:
                raise UserError(f"another job is writing to {self.path}")
            for partial in self.path.glob(PARTIAL_PATTERN):
                partial.unlink()
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock:
            self._lock.close()

    def say(self, line: str) -> None:
        if self.writer:
            try:
                tqdm.write(line)
                sys.stdout.flush()
            except OSError:  # A closed pipe or terminal must not end a run, or change its exit status.
                with suppress(OSError):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        self.log(line)

    @contextmanager
    def dispensable(self, failure: str) -> Iterator[None]:
        """No score or picture is worth the run."""
        try:
            yield
        except Exception as error:
            cause = error if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
            self.say(f"{failure}, and training goes on: {cause}")

    def log(self, line: str) -> None:
        if self.writer:
            self._append(LOG, line)

    def replace(self, name: str, text: str) -> None:
        if self.writer:
            with atomic_path(self.path / name) as partial:
                partial.write_text(text, encoding="utf-8")

    def record(self, stats: training_stats.Summary, images_shown: int) -> None:
        if self.writer:
            self._append(STATS, json.dumps(stats | {"timestamp": time.time()}))
            self.chart({name: value["mean"] for name, value in stats.items()}, images_shown)

    def chart(self, scalars: Mapping[str, float], images_shown: int) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in scalars.items()]
        self._event(Event(step=images_shown, summary=Summary(value=values)))

    def log_lengths(self) -> dict[str, int]:
        """In bytes, once all of them are on disk."""
        lengths = {}
        for path in self._logs() if self.writer else ():
            with writing(path), path.open("ab") as file:
                with where_supported():
                    os.fsync(file.fileno())
                lengths[path.name] = file.tell()
        return lengths

    def rewind(
        self, lengths: Mapping[str, int], images_shown: int, is_settled: Callable[[str], bool]
    ) -> None:
        """Drop what was logged after the state being continued, since it will happen again.

        Errors stay, and so do later scores of any snapshot that `is_settled`: those are calc_metrics.py's.
        """
        if not self.writer:
            return

        def stays(name: str, line: bytes) -> bool:
            if name == LOG:
                return not line.startswith((b"tick ", b'{"'))
            return name != STATS and is_settled(json.loads(line)["snapshot_pkl"] or "")

        for path in self._logs():
            text, length = path.read_bytes(), lengths.get(path.name, 0)
            later = [line for line in text[length:].splitlines(keepends=True) if line.endswith(b"\n")]
            kept = text[:length] + b"".join(line for line in later if stays(path.name, line))
            if kept != text:
                with atomic_path(path) as partial:
                    partial.write_bytes(kept)
        # TensorBoard's own sign that the steps from here on replace earlier ones.
        self._event(Event(step=images_shown + 1, session_log=SessionLog(status=SessionLog.START)))

    def _logs(self) -> list[Path]:
        paths = (path for pattern in (LOG, STATS, "metric-*.jsonl") for path in self.path.glob(pattern))
        return [path for path in paths if outputs.run_file_mark(path.name)]

    def _append(self, name: str, line: str) -> None:
        with (
            writing(self.path / name),
            (self.path / name).open("a", encoding="utf-8", errors="backslashreplace") as file,
        ):
            file.write(line + "\n")

    def _event(self, event: Event) -> None:
        if self.writer:
            with writing(self.path):
                # Unlike SummaryWriter, this has no thread, so a tick is on disk before the state is.
                self._events = self._events or EventsWriter(str(self.path / "events"), f".{time.time_ns()}")
                event.wall_time = time.time()
                self._events.write_event(event)
                with where_supported():
                    self._events.flush()
