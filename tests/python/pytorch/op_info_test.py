"""The first of PyTorch's own samples for each op. `op_info.py` runs them all."""

import torch
from op_info import tallies

# What the UNet family stands on.
NEEDED = (
    "conv3d conv_transpose2d batch_norm group_norm instance_norm layer_norm grid_sample cross_entropy "
    "interpolate.trilinear max_pool2d avg_pool3d scaled_dot_product_attention pad.reflect"
)


def test_no_sample_is_wrong() -> None:
    found = dict(tallies([], torch.float32, most=3))
    assert {name: list(tally.wrong) for name, tally in found.items() if tally.wrong} == {}
    complete = {name for name, tally in found.items() if tally.agreed and not tally.refused}
    assert complete >= {f"nn.functional.{name}" for name in NEEDED.split()}
    assert len(complete) >= 470


def test_ops_that_compute_integers_in_floating_point_are_exact() -> None:
    names = "arange linspace logspace pow __rpow__ remainder fmod floor_divide bitwise_left_shift bitwise_right_shift"
    found = dict(tallies(names.split(), torch.int64, most=150))
    assert {name for name, tally in found.items() if tally.wrong or not tally.agreed} == set()
    assert found.keys() >= set(names.split())
