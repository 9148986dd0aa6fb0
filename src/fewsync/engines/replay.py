"""A graph run on a stack of clients, each with its own weights, under `torch.vmap`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fewsync.engines.graphs import Graph
from fewsync.engines.trace import NoShortcut, NumberSlot, Value, aten, first_line


def _embedding(weight: Tensor, indices: Tensor, *_: Any) -> Tensor:
    """vmap's own would read a neighbour's rows for an index out of range."""
    return weight.index_select(0, indices.flatten()).reshape(*indices.shape, weight.shape[1])


def _is_batchable(target: Any) -> bool:
    """For any other, vmap would loop over the stack, with a warning at every call."""
    keys = "FuncTorchBatched", "FuncTorchBatchedDecomposition", "CompositeImplicitAutograd"
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(target.name(), key) for key in keys)


def _decoded(tensors: dict[Value, Tensor], numbers: list[float], item: Any) -> Any:
    if type(item) is Value:
        return tensors[item]
    if type(item) is tuple:
        return [_decoded(tensors, numbers, each) for each in item]
    return numbers[item.index] if type(item) is NumberSlot else item


class Replay:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._operations = graph, []
        torch.vmap(torch.neg)(torch.zeros(1))  # Its first use registers some of its rules.
        operations = graph.trace.operations
        changed = {value.memory for operation in operations for value in operation.written}
        for operation in operations:
            target = operation.target
            if "as_strided" in str(target):
                raise NoShortcut(f"{target} depends on a layout, which a stack does not keep")
            if operation.operands and not _is_batchable(target):
                raise NoShortcut(f"{target} has no form for a stack")
            is_reshape = target in (aten.view.default, aten._unsafe_view.default)
            if is_reshape and operation.args[0].memory not in changed:
                target = torch.reshape
            elif target is aten.embedding.default:
                target = _embedding
            self._operations.append(operation._replace(target=target))

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """From stacked parameters, buffers, batch and masks: the losses, then the gradients."""
        try:
            outputs: list[Tensor] = torch.vmap(self._run)(*inputs)
        except KeyError as error:
            raise NoShortcut("the model holds a view of a parameter or a buffer") from error
        except Exception as error:  # The loop engine will report it, if it is the model's.
            raise NoShortcut(first_line(error)) from error
        return outputs

    def _run(self, *inputs: Tensor) -> list[Tensor]:
        graph, numbers = self._graph, self._graph.trace.numbers
        masks = (mask.value for mask in graph.masks)
        given = *graph.parameters, *graph.buffers.values(), *graph.batch, *masks
        tensors = graph.trace.constants | dict(zip(given, inputs, strict=True))

        decoded = partial(_decoded, tensors, numbers)
        for target, args, kwargs, values, _ in self._operations:
            result = target(*map(decoded, args), **{name: decoded(item) for name, item in kwargs})
            results = result if isinstance(result, list | tuple) else (result,)
            tensors.update((v, r) for v, r in zip(values, results, strict=True) if v is not None)
        return [tensors[value] for value in (graph.loss, *graph.gradients) if value is not None]
