"""Copies the curves in a run's metrics.jsonl to TensorBoard's event files, through TensorBoard's own library."""

import json
import os
import time
from pathlib import Path
from typing import Any

from .errors import InputError
from .monitors import Monitor, StepRecord

_SUFFIX = ".tapeline"
_SECONDS_APART = 2


def _scalars(line: dict[str, Any]) -> dict[str, float]:
    found = {f"train/{name}": line.get(name) for name in ("loss", "lr", "loss_scale")}
    found |= {f"{part}/{name}": value for part in ("terms", "val") for name, value in line.get(part, {}).items()}
    return {tag: value for tag, value in found.items() if isinstance(value, int | float)}


class TensorBoard(Monitor):
    """Keeps the folder `tensorboard` of a run, or of each fold of a study, up with its log."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        try:
            from tensorboard.compat.proto.event_pb2 import Event
            from tensorboard.summary.writer.event_file_writer import EventFileWriter
        except ImportError as error:
            raise ImportError("TensorBoard is not installed: run `pip install tensorboard`") from error
        self._event, self._writer = Event, EventFileWriter
        self._folder, self._updated = Path(folder), 0.0
        self._followed: dict[Path, tuple[Any, int]] = {}

    def logs(self) -> list[Path]:
        """Those of the run, or of the study's folds."""
        return [*self._folder.glob("metrics.jsonl"), *sorted(self._folder.glob("*/metrics.jsonl"))]

    def update(self) -> None:
        """Copies the lines that are new."""
        for log in self.logs():
            writer, done = self._followed.get(log, (None, 0))
            # A resume cuts the log back to the checkpoint, so the curves are then written anew.
            if writer is None or log.stat().st_size < done:
                if writer is not None:
                    writer.close()
                for earlier in log.parent.glob(f"tensorboard/events.out.tfevents.*{_SUFFIX}"):
                    earlier.unlink()
                writer, done = self._writer(str(log.parent / "tensorboard"), filename_suffix=_SUFFIX), 0
            with log.open("rb") as file:
                file.seek(done)
                whole = file.read().rpartition(b"\n")
            for text in whole[0].splitlines():
                try:
                    line = json.loads(text)
                    values = [{"tag": tag, "simple_value": value} for tag, value in _scalars(line).items()]
                    event = self._event(wall_time=time.time(), step=line["step"], summary={"value": values})
                except (ValueError, KeyError, AttributeError):
                    continue  # A run keeps the lines that a crash has damaged.
                writer.add_event(event)
            writer.flush()
            self._followed[log] = writer, done + len(whole[0]) + len(whole[1])
        self._updated = time.monotonic()

    def stepped(self, record: StepRecord, total_steps: int) -> None:
        """Updates now and then."""
        if time.monotonic() - self._updated > _SECONDS_APART:
            self.update()

    def finished(self) -> None:
        """Updates, and closes the files."""
        self.update()
        while self._followed:
            self._followed.popitem()[1][0].close()


def write_tensorboard(run: str | os.PathLike[str], follow: bool = False) -> None:
    """Writes the curves of any run or study for `tensorboard --logdir RUN`. With `follow`, it goes on until Ctrl-C."""
    board = TensorBoard(run)
    if not board.logs():
        raise InputError(f"{os.fspath(run)} is not the folder of a run or a study")
    try:
        while follow:
            board.update()
            time.sleep(_SECONDS_APART)
    finally:
        board.finished()
