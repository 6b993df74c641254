"""Writes upsample.safetensors beside this file: PyTorch's interpolate, forward and backward.

Run it with a Python that has torch and safetensors. Each case is a line of the metadata's `cases`:
mode, align_corners, antialias, then for each dimension the input size, the result's size and the factor (0 for none).
`results` and `gradients` hold the cases' values, one after another.
"""

import itertools
from pathlib import Path

import torch
from safetensors.torch import save_file

LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}
# An input's sizes, and the result's sizes or the factors.
RESIZINGS: list[tuple[list[int], list[int] | list[float]]] = [
    ([5], [13]),
    ([11], [4]),
    ([7], [1.7]),
    ([5], [1.1]),
    ([3, 5], [7, 8]),
    ([9, 7], [4, 3]),
    ([1, 4], [3, 1]),
    ([4, 3], [4, 3]),
    ([3, 4], [2.0, 2.0]),
    ([5, 7], [1.5, 0.6]),
    ([9, 2], [0.37, 2.6]),
    ([2, 3, 5], [3, 5, 2]),
    ([3, 1, 4], [1.4, 2.5, 0.8]),
]


def pattern(shape: list[int], step: int) -> torch.Tensor:
    """Values without order, which the test makes in the same way."""
    index = torch.arange(torch.Size(shape).numel())
    return ((index * index * step + index) % 31 / 16 - 1).double().reshape(1, 1, *shape)


def main() -> None:
    lines, results, gradients = [], [], []
    modes = ["nearest", "nearest-exact", "linear", "bicubic"]
    for (shape, target), mode, aligned, antialias in itertools.product(RESIZINGS, modes, [False, True], [False, True]):
        nearest = mode.startswith("nearest")
        if (nearest and (aligned or antialias)) or (len(shape) != 2 and (antialias or mode == "bicubic")):
            continue
        if nearest and target == [1.1]:
            continue  # There PyTorch's gradient is not that of its own result.
        by_factor = isinstance(target[0], float)
        x = pattern(shape, 7).requires_grad_()
        y = torch.nn.functional.interpolate(
            x,
            size=None if by_factor else target,
            scale_factor=target if by_factor else None,
            mode=LINEAR[len(shape)] if mode == "linear" else mode,
            align_corners=None if nearest else aligned,
            antialias=antialias,
        )
        sizes = list(y.shape[2:])
        gradients.append(torch.autograd.grad(y, x, pattern(sizes, 11))[0].flatten())
        results.append(y.detach().flatten())
        axes = [f"{shape[dim]} {sizes[dim]} {target[dim] if by_factor else 0}" for dim in range(len(shape))]
        lines.append(" ".join([f"{modes.index(mode)} {aligned:d} {antialias:d}", *axes]))
    save_file(
        {"results": torch.cat(results).float(), "gradients": torch.cat(gradients).float()},
        Path(__file__).with_name("upsample.safetensors"),
        {"cases": "\n".join(lines), "torch": str(torch.__version__)},
    )


if __name__ == "__main__":
    main()
