"""Training, cross-validating and verifying runs, on files, on arrays, or with the user's own model, data and loss."""

import html
import json
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypedDict, Unpack

import numpy as np

from . import _core
from .curves import TensorBoard
from .errors import InputError
from .images import CaseForm, Cases, CaseSource
from .modules import Module
from .monitors import Monitor, Scores, listening, saving_on_signals, scores_of
from .plugins import passing
from .registry import Op
from .settings import enable_grad
from .tasks import Dataset, Loss, Task, Validate

PathLike: TypeAlias = str | os.PathLike[str]
Config: TypeAlias = PathLike | Mapping[str, Any]
Settings: TypeAlias = Mapping[str, Any]
ModelFactory: TypeAlias = Callable[..., Any]


class Objects(TypedDict, total=False):
    """What a run takes from Python in place of its config's model and data. `train` describes each."""

    model: ModelFactory | None
    cases: Cases | None
    val_cases: Cases | None
    dataset: Dataset | None
    loss: Loss | None
    val_dataset: Dataset | None
    validate: Validate | None
    lower_is_better: bool


def _as_yaml(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_as_yaml(key)}: {_as_yaml(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_as_yaml, value)) + "]"
    if isinstance(value, Op | _core.DType):
        value = value.name
    if isinstance(value, str) and value.isidentifier() and value.lower() not in ("true", "false", "null"):
        return value  # In quotes, `auto` would be a name.
    if isinstance(value, float) and not np.isfinite(value):
        return str(value).replace("inf", ".inf").replace("nan", ".nan")
    if not isinstance(value, str | os.PathLike | int | float | None):
        raise InputError(f"a config holds numbers, text, lists and dicts, not {value!r}")
    return json.dumps(os.fspath(value) if isinstance(value, os.PathLike) else value, ensure_ascii=False)


def assignments(settings: Settings | None) -> list[str]:
    """As the `key.path=value` words of a command line."""
    return [f"{key}={_as_yaml(value)}" for key, value in (settings or {}).items()]


def _read_config(config: Config, overrides: Settings | None) -> _core.Config:
    if isinstance(config, Mapping):
        return _core.parse_config(_as_yaml(config), "config", assignments(overrides))
    return _core.load_config(os.fspath(config), assignments(overrides))


def _plain(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _plain(each) for key, each in tree.items()}
    if isinstance(tree, list):
        return [_plain(each) for each in tree]
    text, is_quoted = tree or ("null", False)
    with suppress(ValueError):
        return text if is_quoted else json.loads({".nan": "NaN", ".inf": "Infinity"}.get(text, text))
    return text


def load_config(config: Config, overrides: Settings | None = None) -> dict[str, Any]:
    """Checks a config, and gives all its settings with their defaults, and with absolute paths."""
    return dict(_plain(_read_config(config, overrides).tree()))


def _naming(objects: Objects) -> dict[str, Any]:
    """The settings by which a config names the objects."""
    if unknown := objects.keys() - Objects.__annotations__.keys():
        raise TypeError(f"there is no argument '{min(unknown)}'")
    given = {name for name, each in objects.items() if each is not None}
    if given & {"dataset", "loss", "val_dataset", "validate"} and (
        not given >= {"dataset", "loss"} or given & {"cases", "val_cases"}
    ):
        raise InputError("`dataset` and `loss` go together, and not with `cases`, whose loss the config names")
    if (
        isinstance(objects.get("model"), Module)
        or hasattr(objects.get("model"), "state_dict")
        and not isinstance(objects["model"], type)
    ):
        raise InputError("`model` is a function that makes the module, so that the run's seed decides its weights")
    keys = {"model": "model.type", "dataset": "data.task", "cases": "data.train.source", "val_cases": "data.val.source"}
    return {key: "python_val" if name == "val_cases" else "python" for name, key in keys.items() if name in given}


def _passing(objects: Objects, config: Callable[[], _core.Config]) -> AbstractContextManager[None]:
    passed: dict[str, Any] = {"model": objects.get("model")}
    if (dataset := objects.get("dataset")) is not None and (loss := objects.get("loss")) is not None:
        validation = objects.get("val_dataset"), objects.get("validate"), objects.get("lower_is_better", False)
        passed["dataset"] = Task(dataset, loss, *validation)
    for name, cases in (("cases", objects.get("cases")), ("val_cases", objects.get("val_cases"))):
        if cases is not None:
            settings = _plain(config().tree())
            form = CaseForm(settings["model"]["dims"], settings["data"].get("slices") is True, settings["data"]["task"])
            passed[name] = CaseSource(cases, form)
    return passing(**passed)


def _report_of(folder: Path) -> str | None:
    """The report in a frame of its own, so that its styles leave the notebook alone."""
    with suppress(OSError):
        page = html.escape((folder / "report.html").read_text("utf-8", "replace"))
        return f'<iframe srcdoc="{page}" sandbox style="width: 100%; height: 720px; border: 0"></iframe>'
    return None


@dataclass(frozen=True)
class TrainResult:
    """A run. It serves as the path of its folder, and a notebook displays its report.

    Attributes:
        folder: Where it is.
        status: "finished", or "stopped" by `stop_after` or a signal.
        step: Its last step.
        fingerprint: Of all its state after that step.
        best: The best validation, if there was any.
        last: The last one.
        warnings: What a reader of its scores should know.
    """

    folder: Path
    status: str
    step: int
    fingerprint: str
    best: Scores | None
    last: Scores | None
    warnings: list[str]

    def metrics(self) -> list[dict[str, Any]]:
        """The lines of its metrics.jsonl: one for each step, and one for each validation."""
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_bytes().splitlines()]

    def __fspath__(self) -> str:
        return str(self.folder)

    def _repr_html_(self) -> str | None:
        return _report_of(self.folder)


def _result(plain: Any) -> TrainResult:
    folder, status, step, fingerprint, best, last, warnings = plain
    return TrainResult(
        Path(folder).absolute(),
        status,
        step,
        fingerprint,
        best and scores_of(*best),
        last and scores_of(*last),
        warnings,
    )


def _board(out: PathLike | None, wanted: bool) -> Monitor | None:
    if wanted and out is None:
        raise InputError("`tensorboard=True` needs the folder `out`")
    return TensorBoard(out) if wanted and out is not None else None


def train(
    config: Config,
    out: PathLike | None = None,
    *,
    resume: bool = False,
    stop_after: int | None = None,
    overrides: Settings | None = None,
    accept_plugins: bool = False,
    progress: bool = True,
    tensorboard: bool = False,
    monitor: Monitor | None = None,
    **objects: Unpack[Objects],
) -> TrainResult:
    """Trains as `tapeline train` does, and with its very bits. Ctrl-C saves, and then raises `KeyboardInterrupt`.

    Args:
        config: A YAML file, a folder with a config.yaml, or a dict, whose paths start at the current folder.
        out: The run's folder. By default it is a new one under runs/.
        resume: Continues the run in `out`, or in the config's folder, from its checkpoint. Pass the same objects.
        stop_after: Ends with a checkpoint after this step. The schedule stays that of the whole run.
        overrides: Settings on top of the config, such as `{"train.steps": 500}`.
        accept_plugins: Resumes although the plugins have changed.
        progress: Whether to show progress.
        tensorboard: Also writes the curves for `tensorboard --logdir OUT`.
        monitor: Hears of each step and validation.
        model: A function that makes the module, and is called under the run's seed. It gets `dims`, `in_channels` and
            `out_channels` if it requires them.
        cases: For the imaging tasks, `{name: (image, target)}` in place of files, laid out as Pillow and tifffile give
            them. A third array may say which pixels are scored.
        val_cases: Such cases for validation, in place of a share of the others.
        dataset: With `loss`, any other task. `Task` describes these two, `val_dataset`, `validate` and
            `lower_is_better`.
    """
    read = _read_config(config, {**(overrides or {}), **_naming(objects)})
    if resume and out is None and not isinstance(config, Mapping):
        beside = Path(config) if Path(config).is_dir() else Path(config).parent
        out = beside if (beside / "run.json").exists() else None
    with (
        listening(progress, _board(out, tensorboard), monitor) as listener,
        saving_on_signals(listener),
        _passing(objects, lambda: read),
        enable_grad(),
    ):
        return _result(_core.train(read, os.fspath(out or ""), resume, stop_after, accept_plugins, listener))


@dataclass(frozen=True)
class StudyResult:
    """A cross-validation. It serves as the path of its folder, and a notebook displays its report.

    `scores` are over all folds, and None until all are finished.
    """

    folder: Path
    folds: list[TrainResult]
    scores: Scores | None

    def __fspath__(self) -> str:
        return str(self.folder)

    def _repr_html_(self) -> str | None:
        return _report_of(self.folder)


def train_folds(
    config: Config,
    folds: int,
    out: PathLike | None = None,
    *,
    stop_after: int | None = None,
    overrides: Settings | None = None,
    accept_plugins: bool = False,
    progress: bool = True,
    tensorboard: bool = False,
    monitor: Monitor | None = None,
    **objects: Unpack[Objects],
) -> StudyResult:
    """Cross-validates as `tapeline train --folds` does, with the arguments of `train`. It resumes by itself."""
    read = _read_config(config, {**(overrides or {}), **_naming(objects)})
    with (
        listening(progress, _board(out, tensorboard), monitor) as listener,
        saving_on_signals(listener),
        _passing(objects, lambda: read),
        enable_grad(),
    ):
        folder, runs, scores = _core.train_folds(
            read, folds, os.fspath(out or ""), stop_after, accept_plugins, listener
        )
    return StudyResult(Path(folder).absolute(), [_result(run) for run in runs], scores and scores_of(scores))


@dataclass(frozen=True)
class Verification:
    """What `verify` found. `difference` is the first thing that did not repeat, in words, and empty if all did."""

    difference: str
    equal_steps: int
    first_differing_step: int | None

    def __bool__(self) -> bool:
        return not self.difference


def verify(
    run: PathLike,
    *,
    steps: int | None = None,
    overrides: Settings | None = None,
    progress: bool = True,
    **objects: Unpack[Objects],
) -> Verification:
    """Trains a run or a study again with the objects that it had, writes nothing, and compares all that it recorded.

    `steps` repeats only the first ones, and `overrides` can say where data has moved. Where it cannot judge, as with
    other data, it raises an `InputError`.
    """
    _naming(objects)
    config = (
        next(iter(sorted(Path(run).glob("*/config.yaml"))), run) if not (Path(run) / "config.yaml").exists() else run
    )
    with listening(progress) as listener, _passing(objects, lambda: _read_config(config, overrides)), enable_grad():
        return Verification(*_core.verify(os.fspath(run), steps, assignments(overrides), listener))
