"""A task of the user's own: any data set and any loss, as the trainer calls them."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeAlias

import numpy as np

from . import _core
from ._core import DType
from .autograd import on_tape
from .dtypes import Array, as_array, memory_of
from .errors import Error, InputError
from .modules import Module, module_of, outermost_call
from .monitors import PlainScores
from .registry import Reads
from .settings import autocast, in_dry_run, random_scope, seeded_globals
from .tensors import Tensor, tensor


class Dataset(Protocol):
    """A list, or anything else with a length and items by index, such as a PyTorch data set."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


Loss: TypeAlias = Callable[[Any, Any, int], Tensor | Mapping[str, Tensor]]
Validate: TypeAlias = Callable[[Any, Sequence[Any]], Mapping[str, Any]]


@dataclass(frozen=True)
class Task:
    """What to train on, and what to minimise.

    Attributes:
        dataset: Its items are dicts or tuples of arrays, which have one shape in all items. float64 becomes float32.
        loss: `loss(model, batch, step)` gets the items stacked, and gives a tensor or a dict of terms to add up.
        val_dataset: Items for validation. Without it, there are those of `dataset` that `data.val` holds out, if set.
        validate: `validate(model, items)` gives a dict of scores, whose first decides which weights are the best.
            By default the score is the mean loss.
        lower_is_better: Whether that holds for the first score of `validate`.
    """

    dataset: Dataset
    loss: Loss
    val_dataset: Dataset | None = None
    validate: Validate | None = None
    lower_is_better: bool = False


class _Items(Sequence[Any]):
    """Some items of a data set, which are read when they are asked for."""

    def __init__(self, dataset: Dataset, indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        chosen: Any = self.indices[index]
        return _Items(self.dataset, chosen) if isinstance(index, slice) else self.dataset[chosen]


class TaskCode:
    """A task as the trainer calls it."""

    def __init__(self, task: Task) -> None:
        if not isinstance(task, Task):
            raise TypeError(f"a task must be a `tl.Task`, not {type(task).__name__}")
        self._task, self._form = task, ""

    def _arrays(self, items: _Items, index: int) -> dict[str, Array]:
        with seeded_globals():
            item = items[index]
        fields = (
            item if isinstance(item, Mapping) else dict(enumerate(item if isinstance(item, tuple | list) else [item]))
        )
        arrays = {}
        for name, values in sorted(fields.items(), key=lambda field: str(field[0])):
            try:
                array = as_array(values)
            except InputError as error:
                raise InputError(f"'{name}' of item {items.indices[index]}: {error}") from None
            arrays[str(name)] = array.astype(np.float32) if array.dtype == np.float64 else array
        return arrays

    def _batch(self, fields: dict[str, Tensor]) -> Any:
        if isinstance(self._first, Mapping):
            return fields
        return (
            tuple(fields[str(index)] for index in range(len(fields)))
            if isinstance(self._first, tuple | list)
            else fields["0"]
        )

    def _digest(self, items: _Items, index: int) -> bytes:
        digest = hashlib.sha256()
        with random_scope(0, "digest", index):
            arrays = self._arrays(items, index)
        form = ", ".join(f"'{name}' {array.dtype.name} {list(array.shape)}" for name, array in arrays.items())
        self._form = self._form or form
        if form != self._form and self._batch_size > 1:
            raise InputError(
                f"items cannot be stacked: item {items.indices[index]} has {form}, and another {self._form}"
            )
        digest.update(form.encode())
        for array in arrays.values():
            digest.update(memory_of(array))
        return digest.digest()

    def names(self) -> list[str]:
        return [str(index) for index in range(len(self._task.dataset))]

    def open(
        self, held_out: list[bool], batch_size: int, repeats: bool, device: str
    ) -> tuple[str, int, list[str], str]:
        task, self._batch_size, self._device = self._task, batch_size, device
        self._train = _Items(task.dataset, [index for index, held in enumerate(held_out) if not held])
        self._val = _Items(task.dataset, [index for index, held in enumerate(held_out) if held])
        if task.val_dataset is not None:
            if self._val:
                raise InputError("give a data set for validation, or data.val or folds, but not both")
            self._val = _Items(task.val_dataset, range(len(task.val_dataset)))
        if not self._train:
            raise InputError("the data set has no item to train on")
        if task.validate and not self._val:
            raise InputError("`validate` needs items: give `val_dataset`, or hold some out with data.val")
        with random_scope(0, "digest"), seeded_globals():
            self._first = self._train[0]
        digest = hashlib.sha256(repr(held_out).encode())
        for items in (self._train, self._val):
            for index in range(len(items)):
                own = self._digest(items, index)
                if repeats and index < 8 and own != self._digest(items, index):
                    raise InputError(
                        f"item {items.indices[index]} differs each time it is read, so the run could not repeat. "
                        "Draw its chance from `tl.rand` or from the global generator of `random`, `np.random` or "
                        "`torch`, which are seeded for each sample; or set deterministic=false"
                    )
                digest.update(own if repeats else b"")
        description = f"{len(self._train)} items" + (f" ({len(self._val)} for validation)" if self._val else "")
        return digest.hexdigest()[:16], len(self._train), [str(each) for each in self._val.indices], description

    def sample(self, index: int, add: Callable[[str, DType, Sequence[int]], memoryview]) -> None:
        for name, array in self._arrays(self._train, index).items():
            add(name, DType[array.dtype.name], array.shape)[:] = memory_of(array)

    def _terms(self, module: Module, fields: dict[str, Tensor], step: int) -> list[tuple[str, Tensor]]:
        with seeded_globals():
            loss = self._task.loss(module, self._batch(fields), step)
        terms = loss if isinstance(loss, Mapping) else {"loss": loss}
        if not terms or not all(isinstance(term, Tensor) for term in terms.values()):
            raise TypeError(f"the loss must give a tensor, or a dict of tensors, not {loss!r}")
        return [(str(name), term) for name, term in terms.items()]

    def loss(
        self, model: _core.Model, fields: list[tuple[str, Tensor]], step: int, *precision: Any
    ) -> list[tuple[str, Tensor]]:
        device_type, enabled, dtype, policies = precision
        module, check = module_of(model)
        reads = Reads.count
        try:
            with outermost_call.under(partial(autocast, device_type, dtype, True, policies) if enabled else None):
                terms = self._terms(module, dict(fields), step)
        except Exception:
            if not in_dry_run() or Reads.count == reads:
                raise
            # It may have failed on the zeros that a planning pass reads. The first step will tell.
            terms = [("loss", parameter.sum()) for parameter in module.parameters()]
        check()
        return terms

    def _mean_losses(self, module: Module, step: int) -> dict[str, float]:
        means, count = {"loss": 0.0}, len(self._val)
        for start in range(0, count, self._batch_size):
            indices = range(start, min(start + self._batch_size, count))
            items = []
            for index in indices:
                with random_scope(0, "validation", index):
                    items.append(self._arrays(self._val, index))
            fields = {name: tensor(np.stack([item[name] for item in items]), device=self._device) for name in items[0]}
            for name, term in self._terms(module, fields, step):
                for key in {"loss", name}:
                    means[key] = means.get(key, 0) + float(term) * len(items) / count
        return means

    def _default_scores(self, module: Module, step: int) -> dict[str, float]:
        with suppress(Error):
            return self._mean_losses(module, step)
        # A loss that takes gradients needs the tape. Any other error comes again.
        return on_tape(partial(self._mean_losses, module, step))

    def validate(self, model: _core.Model, step: int) -> PlainScores:
        module, check = module_of(model)
        with seeded_globals():
            own = self._task.validate
            found = self._default_scores(module, step) if own is None else own(module, self._val)
        check()
        if not isinstance(found, Mapping) or not found:
            raise TypeError(f"`validate` must give a dict of scores, not {found!r}")
        (metric, score), *others = [(str(name), float(value)) for name, value in found.items()]
        return metric, score, own is None or self._task.lower_is_better, others, ""


def training_step() -> int:
    """The step that this thread is training or validating, from 1, or else 0. It is right after a resume too."""
    return _core.training_step()
