"""The commands whose results are plain values. Each runs in this process, and gives what its `--json` prints.

Further keywords are the command's options, with `_` for `-`.
"""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from . import _core
from .errors import InputError
from .images import CaseForm, Cases, case_images, named
from .monitors import listening
from .plugins import passing
from .training import ModelFactory, PathLike, Settings, assignments, load_config

CASE_PARTS = ("images", "targets", "scored")


def run(
    command: str,
    paths: Sequence[PathLike],
    options: Mapping[str, Any],
    model: ModelFactory | None = None,
    progress: bool = False,
    settings: Settings | None = None,
) -> Any:
    """Calls a command. A list repeats its option."""
    words = [command, *(os.path.abspath(path) for path in paths), *assignments(settings)]
    for name, given in options.items():
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is not None and value is not False:
                text = os.fspath(value) if isinstance(value, os.PathLike) else value
                words.append(f"--{name.replace('_', '-')}" + ("" if value is True else f"={text}"))
    with listening(progress) as listener, passing(model=model):
        result = json.loads(_core.run_command(words, listener))
    if isinstance(result, dict):
        result["warnings"] = list(dict.fromkeys([*result.get("warnings", []), *listener.warnings]))
    return result


@contextmanager
def folders(cases: PathLike | Cases, parts: Sequence[str], form: CaseForm) -> Iterator[dict[str, Path]]:
    """A folder for each part of the cases. Arrays go through temporary files, and so are judged as files are."""
    if isinstance(cases, str | os.PathLike):
        yield {parts[0]: Path(cases)}
        return
    with tempfile.TemporaryDirectory(prefix="tapeline-") as root:
        made: dict[str, Path] = {}
        for name, key in named(cases).items():
            if "/" in name or name.startswith(".") or not name:
                raise InputError(f"'{name}' cannot name a case: it must be fit for a file's name")
            for part, image in zip(parts, case_images(name, cases[key], form, parts.count("images")), strict=False):
                made.setdefault(part, Path(root, part)).mkdir(exist_ok=True)
                _core.write_image(str(made[part] / f"{name}.tif"), image)
        if not made:
            raise InputError("there are no cases")
        try:
            yield made
        except InputError as error:
            raise InputError(str(error).replace(root + os.sep, "")) from None


def _form_of(settings: Settings | None, dims: int = 2, task: str | None = None) -> CaseForm:
    def setting(section: str, key: str, default: Any) -> Any:
        given = settings or {}
        return given.get(f"{section}.{key}", given.get(section, {}).get(key, default))

    slices = setting("data", "slices", False) is True
    return CaseForm(setting("model", "dims", dims), slices, task or setting("data", "task", "segmentation"))


def score(
    predictions: Any,
    targets: Any,
    *,
    task: str | None = None,
    dims: int = 2,
    settings: Settings | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Scores any tool's results against targets, as `tapeline score` does.

    Args:
        predictions: A folder, one array, a list of arrays, or a dict of them by name.
        targets: The same.
        task: segmentation, which is the default, instances or regression.
        dims: 3 if the arrays are volumes.
        settings: What the masks mean, as in a config: `{"data.classes": [0, 255]}`.
    """
    if isinstance(predictions, str | os.PathLike) != isinstance(targets, str | os.PathLike):
        raise InputError("the predictions and the targets must both be folders, or both be arrays")
    if isinstance(predictions, str | os.PathLike):
        given = {"predictions": predictions, "targets": targets}
        return dict(run("score", [], given | {"task": task} | options, settings=settings))
    sides = [each if isinstance(each, Mapping | list | tuple) else [each] for each in (targets, predictions)]
    keys = [named(side) for side in sides]
    if keys[0].keys() != keys[1].keys():
        raise InputError("the predictions and the targets must have the same names, or be equally many")
    pairs = {name: [side[own[name]] for side, own in zip(sides, keys, strict=True)] for name in keys[0]}
    with folders(pairs, ("targets", "predictions"), _form_of(settings, dims, task)) as made:
        return dict(run("score", [], {**made, "task": task, **options}, settings=settings))


def plan(
    data: PathLike | Cases,
    minutes: float = 10,
    *,
    settings: Settings | None = None,
    out: PathLike | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Gives a config that trains on the data in about so many minutes on this machine, as `tapeline plan` does.

    Args:
        data: A data set's folder, or `{name: (image, target)}`, which `train` then takes as `cases`.
        minutes: How long the training should take.
        settings: Those to keep, such as `{"data.task": "instances"}`. Arrays that are volumes need `{"model.dims": 3}`.
        out: For a folder, also writes the config to this file, with the reasons as comments.
        progress: Whether to show progress.
    """
    is_folder = isinstance(data, str | os.PathLike)
    if out is not None and not is_folder:
        raise InputError("a config file cannot name arrays, so `out` needs a folder of data")
    with (
        folders(data, CASE_PARTS, _form_of(settings)) as made,
        tempfile.TemporaryDirectory(prefix="tapeline-") as scratch,
    ):
        file, root = out or Path(scratch, "config.yaml"), made["images"] if is_folder else made["images"].parent
        places = {} if is_folder else {f"data.train.{part}": folder for part, folder in made.items()}
        run("plan", [root], {"minutes": minutes, "out": file}, None, progress, {**(settings or {}), **places})
        config = load_config(file)
    if not is_folder:
        del config["data"]["train"]
    return config


def export(path: PathLike, out: PathLike, model: ModelFactory | None = None, **options: Any) -> dict[str, Any]:
    """Writes a run, a study or a model file as one ONNX file that takes raw pixels, as `tapeline export` does.

    `model` is the function that made the module, if the run was given one.
    """
    return dict(run("export", [path], {"out": out} | options, model))


def check(config: PathLike, overrides: Settings | None = None, **options: Any) -> dict[str, Any]:
    """Reads a config file and all its data, and gives what training would see, as `tapeline check` does."""
    return dict(run("check", [config], options, settings=overrides))


def compare(*runs: PathLike, **options: Any) -> Any:
    """The scores of runs and studies side by side, and the settings that differ, as `tapeline compare` gives them."""
    return run("compare", runs, options)


def diff(first: PathLike, second: PathLike) -> dict[str, Any]:
    """Whether two runs are `identical`, and if not, where they part, as `tapeline diff` says."""
    return dict(run("diff", [first, second], {}))


def sample(folder: PathLike) -> Path:
    """Writes a small generated data set, and gives the config that trains on it, as `tapeline sample` does."""
    return Path(run("sample", [folder], {})["config"])
