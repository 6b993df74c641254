"""What the tests of the Python package share."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

import tapeline as tl

Array = NDArray[Any]
ROOT = Path(__file__).parents[2]
CONFIG: dict[str, Any] = {
    "model": {"channels": [4, 8]},
    "optimizer": {"lr": 0.01},
    "train": {"steps": 4, "batch_size": 2},
}
WITHOUT_MODEL = {name: section for name, section in CONFIG.items() if name != "model"}


def values(*shape: int, seed: int = 0) -> Array:
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def close(ours: tl.Tensor | None, right: Any, tolerance: float = 1e-5) -> None:
    assert ours is not None
    assert ours.shape == np.shape(right)
    np.testing.assert_allclose(ours.numpy(), right, rtol=tolerance, atol=tolerance)


def scene(seed: int, size: tuple[int, ...] = (32, 32)) -> tuple[Array, Array]:
    """A bright ball on noise, and its mask."""
    random = np.random.default_rng(seed)
    squares = sum(
        (axis - random.uniform(0.2, 0.8) * side) ** 2 for axis, side in zip(np.indices(size), size, strict=True)
    )
    mask = np.asarray(squares < 36, np.uint8)
    return random.normal(80 + 60 * mask, 10).clip(0, 255).astype(np.uint8), mask


def cases(count: int = 6) -> dict[str, tuple[Array, Array]]:
    return {f"s{seed}": scene(seed) for seed in range(count)}


def project(folder: Path, pairs: dict[str, tuple[Array, Array]] | None = None, **sections: Any) -> Path:
    """Writes cases as PNG files, with a config."""
    for part, kind in enumerate(("images", "masks")):
        (folder / kind).mkdir(parents=True)
        for name, pair in (pairs or cases()).items():
            Image.fromarray(pair[part]).save(folder / kind / f"{name}.png")
    data = {"train": {"images": "images", "targets": "masks"}} | sections.pop("data", {})
    (folder / "config.yaml").write_text(json.dumps(CONFIG | {"data": data} | sections))
    return folder


def per_step(run: os.PathLike[str], key: str = "fingerprint") -> list[Any]:
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [line[key] for line in lines if "loss" in line]


def run(*words: object, status: int = 0) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=300)
    assert done.returncode == status, f"status {done.returncode}: {done.stderr}"
    return done


def command(*words: object, status: int = 0) -> subprocess.CompletedProcess[str]:
    """The command as the wheel has it."""
    return run(sys.executable, "-B", "-m", "tapeline", *words, status=status)


def script(text: str, status: int = 0) -> subprocess.CompletedProcess[str]:
    """Runs code in an interpreter of its own."""
    start = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); import numpy as np, tapeline as tl\n"
    return run(sys.executable, "-B", "-c", start + textwrap.dedent(text), status=status)
