"""What a long call tells of its progress, and how that is shown in a terminal, a log or a notebook."""

import html
import inspect
import json
import os
import shutil
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any

from . import _core
from .errors import TapelineWarning
from .settings import long_call

PlainScores = tuple[str, float, bool, list[tuple[str, float]], str]


@dataclass(frozen=True)
class StepRecord:
    """One step, as a line of a run's metrics.jsonl has it. `terms` are the parts of the loss."""

    step: int
    loss: float
    lr: float
    loss_scale: float
    skipped: bool
    fingerprint: str
    terms: dict[str, float]


@dataclass(frozen=True)
class Scores:
    """A validation. `score` decides which weights are the best, `metric` names it, and `others` has the rest."""

    metric: str
    score: float
    lower_is_better: bool
    others: dict[str, Any]
    step: int | None = None

    def __str__(self) -> str:
        return _core.describe_score(self.metric, self.score)


def scores_of(plain: PlainScores, step: int | None = None) -> Scores:
    """From the form in which the engine gives them."""
    metric, score, lower_is_better, others, details = plain
    return Scores(metric, score, lower_is_better, dict(others) | json.loads(details or "{}"), step)


class Monitor:
    """Hears what a long call is doing, on the calling thread. Subclass it, and pass it as `monitor`."""

    def note(self, text: str) -> None:
        """A line for the log."""

    def stepped(self, record: StepRecord, total_steps: int) -> None:
        """After each training step."""

    def validated(self, scores: Scores, is_best: bool) -> None:
        """After each validation."""

    def progressed(self, cases_done: float, total_cases: int) -> None:
        """During a validation, or a prediction of many files."""

    def downloaded(self, bytes_done: int, total_bytes: int) -> None:
        """While pretrained weights are fetched."""

    def finished(self) -> None:
        """When the call ends, also by an error."""


def _notebook_display() -> Any:
    """IPython's `display` inside a notebook, and else None."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return sys.modules["IPython.display"].display if hasattr(shell, "kernel") else None


class Progress(Monitor):
    """A bar in a terminal or a notebook, and in a log a plain line now and then."""

    def __init__(self) -> None:
        self._display, self._bar = _notebook_display(), None
        self._on_terminal = (
            not self._display and bool(sys.stderr and sys.stderr.isatty()) and os.environ.get("TERM") != "dumb"
        )
        self._shown = -float("inf")
        self._first: tuple[float, int] | None = None
        self._losses: list[float] = []

    def _write(self, text: str) -> None:
        # A closed or full log is no reason to stop training. A notebook shows standard error as an alarm.
        with suppress(OSError, ValueError, AttributeError):
            stream = sys.stdout if self._display else sys.stderr
            stream.write(("\r\x1b[K" if self._on_terminal else "") + text)
            stream.flush()

    def _is_due(self) -> bool:
        return time.monotonic() - self._shown >= (0.2 if self._display or self._on_terminal else 5)

    def _show(self, share: float, text: str) -> None:
        self._shown = time.monotonic()
        if self._display:
            bar = {"text/html": f'<progress value="{share:.3f}"></progress> {html.escape(text)}', "text/plain": text}
            if self._bar is None:
                self._bar = self._display(bar, raw=True, display_id=True)
            else:
                self._bar.update(bar, raw=True)
        elif self._on_terminal and share < 1:
            self._write(f"[{'=' * int(24 * share):24}] {text}"[: shutil.get_terminal_size().columns - 1])
        else:
            self.note(text)

    def note(self, text: str) -> None:
        """Prints a line."""
        self._write(text + "\n")

    def stepped(self, record: StepRecord, total_steps: int) -> None:
        """Shows the mean loss since it last showed one, and the time that is left."""
        now, step = time.monotonic(), record.step
        if self._first is None or step <= self._first[1]:
            self._first = now, step
        self._losses.append(record.loss)
        if self._is_due() or step == total_steps:
            text = f"step {step}/{total_steps}  loss {sum(self._losses) / len(self._losses):.4f}"
            if step > self._first[1]:
                rate = (step - self._first[1]) / max(now - self._first[0], 1e-9)
                minutes, seconds = divmod(round((total_steps - step) / rate), 60)
                text += f"  {rate:.3g} steps/s" + (f"  {minutes}:{seconds:02} left" if step < total_steps else "")
            self._show(step / total_steps, text)
            self._losses.clear()

    def validated(self, scores: Scores, is_best: bool) -> None:
        """Prints the score."""
        self.note(f"step {scores.step}  validation {scores}{'  (best)' if is_best else ''}")

    def progressed(self, cases_done: float, total_cases: int) -> None:
        """Shows how many cases are done, unless they are a validation's."""
        if self._first is None and (self._is_due() or cases_done >= total_cases):
            self._show(cases_done / max(total_cases, 1), f"{int(cases_done)}/{total_cases} cases")

    def downloaded(self, bytes_done: int, total_bytes: int) -> None:
        """Shows how much has come."""
        if self._is_due() or bytes_done == total_bytes:
            self._show(
                bytes_done / max(total_bytes, 1), f"downloaded {bytes_done / 1e6:.1f} of {total_bytes / 1e6:.1f} MB"
            )

    def finished(self) -> None:
        """Clears a terminal's bar."""
        self._write("")


def warn(text: str) -> None:
    """Warns at the line that called into the package."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__package__") == __package__:
        level, frame = level + 1, frame.f_back
    warnings.warn(text, TapelineWarning, stacklevel=level)


class Listener:
    """What the engine calls. It passes events on to the monitors, and keeps the warnings and a signal."""

    def __init__(self, monitors: Sequence[Monitor]) -> None:
        self.monitors = monitors
        self.warnings: list[str] = []
        self.signal = 0
        self.has_stepped = False

    def tell(self, event: str, *arguments: object) -> None:
        for monitor in self.monitors:
            getattr(monitor, event)(*arguments)

    def note(self, text: str) -> None:
        self.tell("note", text)

    def warning(self, text: str) -> None:
        self.warnings.append(text)
        warn(text)

    def stepped(self, *fields: Any) -> None:
        step, loss, lr, loss_scale, skipped, fingerprint, terms, total = fields
        self.has_stepped = True
        self.tell("stepped", StepRecord(step, loss, lr, loss_scale, skipped, fingerprint, dict(terms)), total)

    def validated(self, step: int, scores: PlainScores, is_best: bool) -> None:
        self.tell("validated", scores_of(scores, step), is_best)

    def progressed(self, done: float, total: int) -> None:
        self.tell("progressed", done, total)

    def downloaded(self, done: int, total: int) -> None:
        self.tell("downloaded", done, total)

    def stop_signal(self) -> int:
        return self.signal


@contextmanager
def listening(progress: bool, *monitors: Monitor | None) -> Iterator[Listener]:
    """Around a long call."""
    listener = Listener([each for each in (Progress() if progress else None, *monitors) if each is not None])
    try:
        with long_call():
            yield listener
    finally:
        listener.tell("finished")


@contextmanager
def saving_on_signals(listener: Listener) -> Iterator[None]:
    """Holds a signal back until the run has saved. Before the first step, or repeated, Ctrl-C does not wait."""
    outer: dict[int, Any] = {}

    def hold(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and callable(outer[number]) and (listener.signal or not listener.has_stepped):
            listener.signal = 0
            outer[number](number, frame)
        listener.signal = listener.signal or number

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU):
            handler = signal.getsignal(number)
            if handler == signal.SIG_DFL or (callable(handler) and number in (signal.SIGINT, signal.SIGTERM)):
                outer[number] = handler
                signal.signal(number, hold)
    try:
        yield
    finally:
        for held, handler in outer.items():
            signal.signal(held, handler)
        if listener.signal:
            signal.raise_signal(listener.signal)
