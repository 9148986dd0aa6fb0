"""Runs a graph on a stack of clients, each with its own weights, under `torch.vmap`."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fewsync.core.layout import Layout
from fewsync.engines.graphs import Graph
from fewsync.engines.trace import NumberSlot, Unsupported, Value, aten, first_line


def _embedding(weight: Tensor, indices: Tensor, *_: Any) -> Tensor:
    """Looks up an embedding.

    For an index out of range, vmap's own would read another client's rows.
    """
    return weight.index_select(0, indices.flatten()).reshape(*indices.shape, weight.shape[1])


def _is_batchable(target: Any) -> bool:
    """Returns whether vmap can batch the operation, instead of looping with a warning."""
    keys = "FuncTorchBatched", "FuncTorchBatchedDecomposition", "CompositeImplicitAutograd"
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(target.name(), key) for key in keys)


def _decoded(tensors: dict[Value, Tensor], numbers: list[float], item: Any) -> Any:
    if type(item) is Value:
        return tensors[item]
    if type(item) is tuple:
        return [_decoded(tensors, numbers, each) for each in item]
    return numbers[item.index] if type(item) is NumberSlot else item


class Replay:
    """Runs the operations of `graph` again, on other weights and batches."""

    def __init__(self, graph: Graph, layout: Layout) -> None:
        self._graph, self._layout, self._operations = graph, layout, []
        torch.vmap(torch.neg)(torch.zeros(1))  # vmap registers some of its rules on first use.
        operations = graph.trace.operations
        changed = {value.memory for operation in operations for value in operation.written}
        for operation in operations:
            target = operation.target
            if "as_strided" in str(target):
                raise Unsupported(f"{target} depends on a layout, which a stack does not keep")
            if operation.operands and not _is_batchable(target):
                raise Unsupported(f"{target} has no form for a stack")
            is_reshape = target in (aten.view.default, aten._unsafe_view.default)
            if is_reshape and operation.args[0].memory not in changed:
                target = torch.reshape
            elif target is aten.embedding.default:
                target = _embedding
            self._operations.append(operation._replace(target=target))
        last_uses = {v: n for n, op in enumerate(operations) for v in (*op.results, *op.operands)}
        self._freed: list[list[Value]] = [[] for _ in operations]
        for value in last_uses.keys() - {graph.loss, *graph.gradients}:
            if value is not None:
                self._freed[last_uses[value]].append(value)

    def __call__(self, at: Tensor, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Returns the losses ``[C]`` and the gradients ``[C, D]`` at the weights `at`.

        `inputs` are the stacked buffers, batch and masks. The buffers are changed in place.
        """
        try:
            if len(at) > 1:
                loss, gradient = torch.vmap(self._run)(at, *inputs)
                return loss.contiguous(), gradient.contiguous()
            loss, gradient = self._run(at[0], *(x[0] for x in inputs))
            return loss[None], gradient[None]
        except KeyError as error:
            raise Unsupported("the model holds a view of a parameter or a buffer") from error
        # If the model is at fault, the loop engine will report the error.
        except Exception as error:
            raise Unsupported(first_line(error)) from error

    def _run(self, at: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        graph, numbers, weights = self._graph, self._graph.trace.numbers, self._layout.split(at)
        masks = (mask.value for mask in graph.masks)
        given = *graph.parameters, *graph.buffers.values(), *graph.batch, *masks
        tensors = graph.trace.constants | dict(zip(given, (*weights, *inputs), strict=True))

        decoded = partial(_decoded, tensors, numbers)
        for operation, freed in zip(self._operations, self._freed, strict=True):
            target, args, kwargs, values, _ = operation
            result = target(*map(decoded, args), **{name: decoded(item) for name, item in kwargs})
            results = result if isinstance(result, list | tuple) else (result,)
            tensors.update((v, r) for v, r in zip(values, results, strict=True) if v is not None)
            for value in freed:
                del tensors[value]
        gradients = (
            torch.zeros_like(weight) if value is None else tensors[value]
            for weight, value in zip(weights, graph.gradients, strict=True)
        )
        return tensors[graph.loss].to(at.dtype), torch.cat([g.reshape(-1) for g in gradients])
