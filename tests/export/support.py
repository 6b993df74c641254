"""Trains tiny models with the built command, and compares ONNX Runtime's answers with those of `predict`."""

import json
import os
import subprocess
import sys
import tempfile
import unittest
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import onnxruntime
import tifffile

COMMAND = Path(os.environ["TAPELINE_COMMAND"])
PLUGINS = [f"{os.environ['PLUGIN_FOLDER']}/libexport_{name}.so" for name in ["plugin", "example"]]
WITH_PLUGINS = [f"--plugin={plugin}" for plugin in PLUGINS]
SOURCE = Path(__file__).parents[2]

if not (COMMAND.parent / "libtapeline_onnx.so").exists():
    sys.exit("This build has no ONNX module")

Array = Any
Session = Any
PICTURES: list[tuple[int, ...]] = [(16, 16), (13, 37)]
VOLUMES: list[tuple[int, ...]] = [(8, 8, 8), (5, 11, 14)]


def noise(channels: int, size: Sequence[int], seed: int = 0, dtype: str = "uint8") -> Array:
    """Like every image here, it is [C, ...]."""
    return np.random.default_rng(seed).integers(0, 256, (channels, *size)).astype(dtype)


def write(stem: Path, image: Array, affine: Array = None) -> Path:
    """A TIFF for a picture, and a NIfTI file for a volume."""
    stem.parent.mkdir(exist_ok=True)
    if image.ndim == 4:
        values = image[0].T if len(image) == 1 else image.T
        nibabel.save(nibabel.Nifti1Image(values, np.eye(4) if affine is None else affine), stem.with_suffix(".nii"))
        return stem.with_suffix(".nii")
    if len(image) == 3 and image.dtype == np.uint8:
        tifffile.imwrite(stem.with_suffix(".tif"), np.moveaxis(image, 0, -1), photometric="rgb")
    else:
        tifffile.imwrite(stem.with_suffix(".tif"), image, photometric="minisblack", metadata={"axes": "CYX"})
    return stem.with_suffix(".tif")


def read(file: Path) -> Array:
    if ".nii" in file.name:
        values = np.asarray(nibabel.load(file).dataobj)
        return values.reshape(*values.shape[:3], -1).T
    with tifffile.TiffFile(file) as tiff:
        values, axes = tiff.asarray(), tiff.series[0].axes
    return values[None] if values.ndim == 2 else np.moveaxis(values, -1, 0) if axes.startswith("YX") else values


class ExportTest(unittest.TestCase):
    def setUp(self) -> None:
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.root = Path(scratch.name)

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.root))

    def call(self, *arguments: object, status: int = 0) -> str:
        """Gives the output, or after a failure the error."""
        done = subprocess.run([COMMAND, *map(str, arguments), "--threads", "1"], capture_output=True, text=True)
        self.assertEqual(done.returncode, status, done.stderr)
        return done.stderr if status else done.stdout

    def train(
        self,
        images: Sequence[Array],
        *settings: str,
        targets: Sequence[Array] = (),
        affines: Sequence[Array] = (),
        model: dict[str, object] | None = None,
    ) -> Path:
        """Without `targets`, it learns three classes that follow the first channel."""
        folder = self.folder()
        for index, image in enumerate(images):
            affine = affines[index] if affines else None
            target = targets[index] if targets else (np.nan_to_num(image[:1]) % 3).astype(np.uint8)
            write(folder / "images" / f"case{index}", image, affine)
            write(folder / "targets" / f"case{index}", target, affine)
        config = {
            "plugins": PLUGINS,
            "model": {"dims": images[0].ndim - 1, **(model or {"channels": [4, 8]})},
            "data": {"train": {"images": "images", "targets": "targets"}, "val": 0},
            "optimizer": {"lr": 0.02},
            "train": {"steps": 3, "batch_size": 2},
        }
        (folder / "config.yaml").write_text(json.dumps(config))
        self.call("train", folder / "config.yaml", *settings, "--out", folder / "run")
        return folder / "run"

    def export(self, model: Path, *options: str) -> Session:
        file = self.folder() / "model.onnx"
        self.call("export", model, "--out", file, *WITH_PLUGINS, *options)
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = 1
        return onnxruntime.InferenceSession(file, settings, providers=["CPUExecutionProvider"])

    def refusal(self, model: Path) -> str:
        file = self.root / "refused.onnx"
        message = self.call("export", model, "--out", file, *WITH_PLUGINS, status=2)
        self.assertFalse(file.exists())
        return message

    def predict(self, model: Path, files: Sequence[Path], probabilities: bool = True) -> list[Array]:
        out = self.folder()
        options = ["--accept-unlike", *WITH_PLUGINS, *["--probabilities"] * probabilities]
        self.call("predict", model, *files, "--out", out, *options)
        results = out / "probabilities" if probabilities else out
        return [read(next(results.glob(file.name.split(".")[0] + ".*"))) for file in files]

    def assert_agrees(self, model: Path, images: Sequence[Array], *options: str, tolerance: float = 2e-5) -> Session:
        """Each image runs in a batch beside another, which must not move its answer."""
        session, inputs = self.export(model, *options), self.folder()
        files = [write(inputs / f"image{index}", image) for index, image in enumerate(images)]
        expected = self.predict(model, files, session.get_outputs()[0].name == "probabilities")
        for image, ours in zip(images, expected, strict=True):
            batch = np.stack([noise(len(image), image.shape[1:], 99), image]).astype(np.float32)
            (theirs,) = session.run(None, {"image": batch})
            self.assertEqual(theirs.shape, (2, *ours.shape))
            np.testing.assert_allclose(theirs[1], ours, rtol=tolerance, atol=tolerance, equal_nan=True)
        self.assertGreater(np.nanstd(expected[0][0]), 1e-3, "a flat answer would show nothing")
        return session


def metadata(session: Session) -> dict[str, Any]:
    return {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
