"""Runs PyTorch's own OpInfo samples through the translator, and counts those that agree in values and gradients.

    python tests/python/pytorch/op_info.py [--samples N] [--dtype float64] [NAME ...]

A sample agrees, is refused with an error that names what is missing, or is wrong. The status is 1 if any is wrong.
"""

import argparse
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from tapeline.torch import UnsupportedError
from tapeline.torch.compiler import CompiledFunction

# Random or uninitialised results, and ops for other devices or for PyTorch's own tests.
INCOMPARABLE = re.compile(
    r"(.*empty.*|rand.*|.*dropout.*|bernoulli|normal.*|uniform|cauchy|exponential|geometric|log_normal|multinomial"
    r"|.*rrelu|.*fractional_max_pool.*|jiterator.*|torch\.ops\..*|.*_lowrank)"
)
TOLERANCES = {torch.float64: 1e-7, torch.float32: 2e-4}


@dataclass
class Tally:
    """What came of one op's samples."""

    agreed: int = 0
    with_gradients: int = 0
    refused: Counter[str] = field(default_factory=Counter)
    wrong: Counter[str] = field(default_factory=Counter)


def outcome(run: Callable[..., Any], op: Any, sample: Any) -> tuple[list[Any], list[Any]]:
    """The op's results, and the gradients of a weighted sum of them."""
    leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [index for index, each in enumerate(leaves) if isinstance(each, torch.Tensor)]

    def call(*tensors: torch.Tensor) -> Any:
        given = dict(zip(places, tensors, strict=True))
        first, args, kwargs = pytree.tree_unflatten([given.get(*each) for each in enumerate(leaves)], structure)
        return pytree.tree_leaves(sample.output_process_fn_grad(op(first, *args, **kwargs)))

    inputs = [leaves[index] if leaves[index].requires_grad else deepcopy(leaves[index]) for index in places]
    results = run(call)(*inputs)
    taped = [each for each in results if isinstance(each, torch.Tensor) and each.requires_grad]
    learning = [each for each in inputs if each.requires_grad]
    if not taped or not learning:
        return results, [torch.zeros_like(each) for each in learning]
    weights = [(torch.arange(x.numel()) * 7 % 17 - 6.5).div(8).reshape(x.shape).to(x.dtype) for x in taped]
    return results, list(torch.autograd.grad(taped, learning, weights, allow_unused=True, materialize_grads=True))


def compare(op: Any, dtype: torch.dtype, most: int | None) -> Tally:
    """Tries an op's first samples."""
    tally, tolerance = Tally(), TOLERANCES.get(dtype, 1e-5)
    torch.manual_seed(0)
    differentiates = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu") and dtype.is_floating_point
    for sample in islice(op.sample_inputs("cpu", dtype, requires_grad=differentiates), most):
        if sample.kwargs.get("dropout_p") or ("multi_head_attention" in op.name and sample.args[9]):  # Its dropout.
            continue
        expected = outcome(lambda call: call, op, sample)
        try:
            found = outcome(CompiledFunction, op, sample)
            for part, ours, theirs in zip(("values", "gradients"), found, expected, strict=True):
                torch.testing.assert_close(
                    ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True, msg=f"{part}: {{}}".format
                )
        except UnsupportedError as error:
            tally.refused[str(error)] += 1
        except Exception as error:
            tally.wrong[f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"] += 1
        else:
            tally.agreed += 1
            tally.with_gradients += differentiates
    return tally


def tallies(names: list[str], dtype: torch.dtype, most: int | None) -> Iterator[tuple[str, Tally]]:
    """For the ops of these names, or for all."""
    for op in op_db:
        name = f"{op.name}.{op.variant_test_name}".rstrip(".")
        if (
            (not names or op.name in names)
            and dtype in op.supported_dtypes("cpu")
            and not INCOMPARABLE.fullmatch(op.name)
        ):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tally = compare(op, dtype, most)
            yield name, tally


def main() -> int:
    """Prints each op that does not agree throughout, and then the counts."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="OpInfo names, such as nn.functional.conv2d")
    parser.add_argument("--samples", type=int, help="at most so many of each op")
    parser.add_argument("--dtype", default="float32")
    given = parser.parse_args()
    torch.set_num_threads(1)
    counts: Counter[str] = Counter()
    for name, tally in tallies(given.names, getattr(torch, given.dtype), given.samples):
        for kind, reasons in (("refused", tally.refused), ("WRONG", tally.wrong)):
            if reasons:
                print(f"{kind} {name}: {reasons.total()}, and {tally.agreed} agree. {next(iter(reasons))}", flush=True)
        kind = (
            "wrong" if tally.wrong else "agree" if not tally.refused else "agree in part" if tally.agreed else "refused"
        )
        counts[f"ops that {kind}" if kind.startswith("agree") else f"ops that are {kind}"] += 1
        counts["samples that agree"] += tally.agreed
        counts["samples that agree, with gradients"] += tally.with_gradients
        counts["samples that are refused"] += tally.refused.total()
        counts["samples that are wrong"] += tally.wrong.total()
    print(*(f"{count:6} {name}" for name, count in sorted(counts.items())), sep="\n")
    return 1 if counts["samples that are wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
