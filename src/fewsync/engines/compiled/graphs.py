"""Traces a model's graphs, using only the operations and layouts that the kernels handle well."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fewsync.adapters.batch import Batch
from fewsync.engines.channels_last import channels_last
from fewsync.engines.compiled.lowering import has_rule
from fewsync.engines.graphs import Context, Graph, Graphs
from fewsync.engines.trace import Recorder, Unsupported, aten


class _PlainForms(TorchFunctionMode):
    """Replaces functions that cannot be traced by equivalents that can.

    torch's own versions read a tensor's values in Python, or derive a shape from those values.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        forms: dict[Any, Any] = {F.one_hot: _one_hot, F.embedding_bag: _embedding_bag}
        plain = forms.get(func)
        result = plain(*args, **kwargs or {}) if plain else None
        return func(*args, **kwargs or {}) if result is None else result


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor | None:
    if num_classes < 1 or input.dtype != torch.int64:
        return None
    return input.new_zeros(*input.shape, num_classes).scatter_(-1, input[..., None], 1)


def _embedding_bag(
    input: Tensor, weight: Tensor, mode: str = "mean", **others: Any
) -> Tensor | None:
    unusual = {name for name, value in others.items() if value is not None and value is not False}
    if input.dim() != 2 or mode == "max" or not unusual <= {"norm_type", "padding_idx"}:
        return None
    rows, padding = F.embedding(input, weight), others.get("padding_idx")
    if padding is None:
        return rows.mean(1) if mode == "mean" else rows.sum(1)
    counts = (input != padding % len(weight))[..., None]
    total = rows.where(counts, 0).sum(1)
    return total / counts.sum(1).clamp(min=1) if mode == "mean" else total


@contextmanager
def plain_forms(within: Context) -> Iterator[None]:
    """Enters the context `within`, and replaces functions that cannot be traced."""
    with within, _PlainForms():
        yield


class _KernelRecorder(Recorder):
    """A recorder that decomposes every operation that has no lowering rule."""

    def __init__(self) -> None:
        super().__init__(has_rule)

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        if func is aten.convolution_backward.default and result[1] is not None:
            # A gradient that has the layout of the filters needs no further copy.
            return result[0], result[1].clone(memory_format=torch.contiguous_format), result[2]
        return result


class KernelGraphs(Graphs):
    """Graphs for the compiler. Convolutions are traced channels-last if the model allows that."""

    def _trace(self, batch: Batch) -> Graph:
        if any(isinstance(part, nn.Conv2d) for part in self.replica.module.modules()):
            with suppress(Unsupported):
                return self._record(
                    batch, _KernelRecorder, lambda draws: channels_last(plain_forms(draws), ())
                )
        return self._record(batch, _KernelRecorder, plain_forms)
