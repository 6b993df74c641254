"""Applies a trained model to arrays and files."""

import json
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import _core, commands
from .dtypes import Array
from .errors import InputError
from .functional import Sizes, as_list
from .images import CaseForm, Cases, array_of, as_image, axes_for_model, engine_image
from .monitors import warn
from .plugins import passing
from .settings import long_call
from .training import ModelFactory, PathLike


@dataclass(frozen=True)
class Prediction:
    """What a model makes of one image. The arrays have the input's size and order of axes, with any channels last.

    Attributes:
        result: A mask with the training masks' values or colours, objects' ids, or an image in the targets' units.
        probabilities: If they were asked for, float32 with a channel for each class.
        warnings: How the input is unlike the training images.
    """

    result: Array
    probabilities: Array | None
    warnings: list[str]


def _input_form(path: Path) -> tuple[CaseForm, int]:
    """An input's form and channels, from a model file, or any that a run or a study holds."""
    names = "model.safetensors", "best.safetensors", "*/model.safetensors"
    with (path if path.is_file() else next(file for name in names for file in path.glob(name))).open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    data = json.loads(header["__metadata__"]["tapeline.data"])
    form = CaseForm(data["dims"], data.get("steps", {}).get("slices", False), data["task"])
    return form, data.get("file_channels") or data["in_channels"]


class Predictor:
    """Applies a model of an imaging task to images of any size, as `tapeline predict` does and with its very bits.

    Args:
        path: A model file; a run, whose best weights are preferred; or a study, whose folds are averaged.
        model: The function that made the module, if the run was given one. A model file never loads code.
        device: Where to compute.
        precision: float32, bfloat16, float16 or mixed.
        tile: A tile's size, for each axis or one for all. By default it is the largest that the memory allows.
        memory_mib: For one image, its results and the work on it.
        average_flips: Averages over the mirror images that training used.
        probabilities: Also gives each class's probability.
        portable_bits: On CUDA, gives the CPU's very results.
        accept_unlike: Warns of an input that is unlike the training images, which is otherwise an `InputError`.
        clean_up: auto for what validation chose, none, or rules such as "largest,holes,tumour:min=50".
    """

    def __init__(
        self,
        path: PathLike,
        model: ModelFactory | None = None,
        *,
        device: str = "cpu",
        precision: str = "float32",
        tile: Sizes | None = None,
        memory_mib: int = 1536,
        average_flips: bool = False,
        probabilities: bool = False,
        portable_bits: bool = False,
        accept_unlike: bool = False,
        clean_up: str = "auto",
    ) -> None:
        self._path, self._model, self._probabilities = Path(path).absolute(), model, probabilities
        self._accept_unlike = accept_unlike
        with passing(model=model):
            self._predictor = _core.make_predictor(
                os.fspath(path),
                device,
                precision,
                as_list(tile),
                memory_mib,
                average_flips,
                probabilities,
                portable_bits,
                accept_unlike,
                clean_up,
            )
        self._form, self._channels = _input_form(self._path)
        self._one_at_a_time = threading.Lock()
        self._options: dict[str, Any] = {
            "device": device,
            "precision": precision,
            "tile": "x".join(map(str, as_list(tile))) or None,
            "memory": memory_mib,
            "average_flips": average_flips,
            "portable_bits": portable_bits,
            "clean_up": clean_up,
        }

    def predict(self, image: Any, *, out: Any = None, probabilities_out: Any = None) -> Prediction:
        """Predicts an array in its file's own units, an `Image`, or a file. A 2-D model takes stacks by frames.

        Args:
            image: An array may be anything with `shape`, `dtype` and slicing. A large one is read by regions.
            out: An array-like of the result's shape, such as a Zarr array, which gets the result tile by tile.
            probabilities_out: The same for the probabilities.
        """
        if probabilities_out is not None and not self._probabilities:
            raise InputError("`probabilities_out` needs a Predictor with `probabilities=True`")
        axes = ""
        with self._one_at_a_time, long_call():
            if isinstance(image, str | os.PathLike):
                result, probabilities, warnings = self._predictor.predict_file(os.fspath(image))
            else:
                given = as_image(image)
                axes = given.axes or axes_for_model(given.values.shape, self._form.dims, self._channels)
                result, probabilities, warnings = self._predictor.predict(
                    engine_image(given, axes, False, self._channels)
                )
        for text in warnings:
            warn(text)
        maps = array_of(probabilities, probabilities_out, axes) if self._probabilities else None
        return Prediction(array_of(result, out, axes), maps, warnings)

    def predict_files(
        self, inputs: PathLike | Sequence[PathLike], out: PathLike, *, progress: bool = True, **options: Any
    ) -> Any:
        """Writes a result for each file, and for each image in each folder, and gives the JSON of `tapeline predict`.

        Further keywords are that command's options, such as `objects="cells.csv"`, `overlays=True` or `outlines="roi"`.
        """
        paths = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
        own = {"out": out, "probabilities": self._probabilities, "accept_unlike": self._accept_unlike}
        options = self._options | own | options
        return commands.run("predict", [self._path, *paths], options, self._model, progress)

    def evaluate(
        self, images: PathLike | Cases, targets: PathLike | None = None, *, progress: bool = True, **options: Any
    ) -> dict[str, Any]:
        """Scores the model on folders of images and targets, or on `{name: (image, target)}`, as `tapeline eval` does.

        Further keywords are that command's options, such as `tolerance=2`. A run knows its cases by their files, so for
        arrays `trained_on` and the other marks of a flattered score are None.
        """
        are_arrays = not isinstance(images, str | os.PathLike)
        if are_arrays and targets is not None:
            raise InputError("arrays go in pairs, as in `evaluate(list(zip(images, targets)))`")
        with commands.folders(images, commands.CASE_PARTS, self._form) as folders:
            options = self._options | {"targets": targets} | folders | options
            scores = dict(commands.run("eval", [self._path], options, self._model, progress))
        if are_arrays:
            for each in scores, *scores["images"]:
                each.update(trained_on=None, chose_checkpoint=None, chose_clean_up=None)
        return scores
