"""Traces a model's forward and backward pass into a graph, and checks that it stays valid."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fewsync.adapters.batch import Batch
from fewsync.adapters.randomness import Dropout, Randomness
from fewsync.adapters.replica import Replica, Template
from fewsync.core.state import State
from fewsync.core.torch_internals import announced_tracing
from fewsync.engines.heap import return_freed_memory
from fewsync.engines.trace import NoGraph, Recorder, Trace, Unsupported, Value, first_line

Context: TypeAlias = AbstractContextManager[Any]

_MAX_SHAPES = 1024
_WITNESS_BYTES = 1 << 20
_CAUSAL_HINTS: dict[Any, tuple[int, str]] = {
    nn.TransformerEncoder.forward: (3, "is_causal"),
    nn.TransformerDecoder.forward: (6, "tgt_is_causal"),
}


class Mask(NamedTuple):
    """A dropout mask that a graph takes as an input, and the probability of keeping an element."""

    value: Value
    keep: float


@dataclass(frozen=True, eq=False)
class Graph:
    """The trace of one forward and backward pass, with its inputs and outputs.

    Running it changes `buffers` in place, and may change `batch`.
    """

    trace: Trace
    parameters: list[Value]
    buffers: dict[str, Value]
    batch: list[Value]
    masks: list[Mask]
    loss: Value
    gradients: list[Value | None]

    def is_same_as(self, other: "Graph") -> bool:
        ends = (self.masks, self.loss, self.gradients) == (other.masks, other.loss, other.gradients)
        return ends and self.trace.is_same_as(other.trace)


def check_traceable(template: Template) -> None:
    """Raises `Unsupported` if the probe found that the model does something a trace would miss."""
    if template.randomness is Randomness.GLOBAL:
        raise NoGraph("the model makes random draws other than plain dropout")
    if template.is_stateful:
        raise Unsupported("a forward pass changes Python values, such as an attribute or a list")
    if template.written:
        raise Unsupported(f"a forward pass changes the frozen {min(template.written)}")


@contextmanager
def _masks_as_given(model: nn.Module) -> Iterator[None]:
    """Stops torch's Transformers from reading a mask's values to see whether it is causal.

    They then apply the mask itself, which gives the same result.
    """

    def hook(part: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        position, name = _CAUSAL_HINTS[type(part).forward]
        return args, kwargs if len(args) > position else kwargs | {name: bool(kwargs.get(name))}

    with ExitStack() as hooks:
        for part in model.modules():
            if type(part).forward in _CAUSAL_HINTS:
                hooks.enter_context(part.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def _first(batch: Batch, rows: int) -> Batch:
    return batch.map(lambda x: x[:rows] if x.dim() and len(x) == batch.rows else x)


class Graphs:
    """Traces and caches a model's graph for each form of batch. Any thread may ask for a graph.

    Each shape has its own trace, so no batch is padded, and the model's code may depend on the size
    of a batch. Once the graphs have more than `max_operations` operations in all, it raises
    `Unsupported`.
    """

    def __init__(self, template: Template, device: torch.device, max_operations: float) -> None:
        check_traceable(template)
        self._room = max_operations
        self.replica = Replica(template, device)
        if self.replica.weights.aliased:
            raise Unsupported("two parameters share their memory")
        for parameter in self.replica.weights.parameters:
            # Every engine holds them as they lie in the flat vector.
            if not parameter.is_contiguous():
                parameter.data = parameter.data.contiguous()
        self._buffers: State = {n: b.clone() for n, b in self.replica.buffers().items()}
        self._graphs: dict[Hashable, Graph] = {}
        self._witness: tuple[Batch, Graph] | None = None
        """A few examples and their graph.

        Tracing them again shows whether the graphs are still valid.
        """
        self._announces = False
        """Whether the model must be told that it is being traced, or else would read tensors'
        values."""
        self._lock = threading.Lock()

    def of(self, batch: Batch) -> Graph:
        """Returns the graph for batches of this form, and traces it on first use."""
        with self._lock:
            if (graph := self._graphs.get(batch.form)) is None:
                if len(self._graphs) == _MAX_SHAPES:
                    raise Unsupported(f"batches come in more than {_MAX_SHAPES:,} forms")
                graph = self._graphs[batch.form] = self._trace(batch)
                self._room -= len(graph.trace.operations)
                if self._room < 0:
                    raise Unsupported("its batches have too many shapes for that to pay")
                if self.replica.has_changed():
                    raise Unsupported("a forward pass changes Python values")
                if self._witness is None:
                    self._witness = few, first = self._of_a_few(batch.map(torch.clone))
                    if not first.is_same_as(self._trace(few)):
                        raise Unsupported("two passes on one batch run different operations")
                return_freed_memory(self.replica.weights.y.nbytes)
            return graph

    def trace_alike(self, batch: Batch, other: Batch) -> bool:
        """Returns whether two batches give the same operations and constants.

        Batches of different forms cannot be compared, so for them it returns True.
        """
        if batch.form != other.form:
            return True
        self.of(batch)
        with self._lock:
            few, graph = self._of_a_few(batch)
            return graph.is_same_as(self._trace(_first(other, few.rows)))

    def _of_a_few(self, batch: Batch) -> tuple[Batch, Graph]:
        """Returns a part of a traced batch that is quick to trace again, and the part's graph."""
        rows = max(2, _WITNESS_BYTES // max(1, self.replica.template.activation_bytes))
        with suppress(Unsupported):  # The model may count on the size of a batch.
            if rows < batch.rows:
                return (few := _first(batch, rows)), self._trace(few)
        return batch, self._graphs[batch.form]

    def are_current(self) -> bool:
        """Returns whether a new trace of the model matches its old graph. Call it between rounds.

        No trace is needed for a model in which any change would show in a `PythonState`.
        """
        state = self.replica.python_state
        if state.is_stock or state.is_closed or self._witness is None:
            return True
        few, graph = self._witness
        return self._trace(few).is_same_as(graph)

    def _trace(self, batch: Batch) -> Graph:
        return self._record(batch, Recorder, lambda draws: draws)

    def _record(
        self, batch: Batch, recorder: Callable[[], Recorder], around: Callable[[Context], Context]
    ) -> Graph:
        with suppress(NoGraph):
            if not self._announces:
                return self._recorded(batch, recorder(), around)
        self._announces = True
        with announced_tracing(), _masks_as_given(self.replica.module):
            return self._recorded(batch, recorder(), around)

    def _recorded(
        self, batch: Batch, recorder: Recorder, around: Callable[[Context], Context]
    ) -> Graph:
        if batch.form != batch.form:
            raise Unsupported("a batch holds something other than tensors and numbers")
        replica = self.replica
        replica.weights.clear_gradients()
        replica.load_buffers(self._buffers)
        buffers = dict(replica.module.named_buffers())
        batch = batch.map(lambda tensor: tensor.clone(memory_format=torch.contiguous_format))
        parameters = list(map(recorder.input, replica.weights.parameters))
        held = {name: recorder.input(buffer) for name, buffer in buffers.items()}
        inputs = list(map(recorder.input, batch.tensors))
        masks: list[Mask] = []

        def mask(_: int, shape: Sequence[int], keep: float, like: Tensor) -> Tensor:
            with recorder.paused():
                ones = like.new_ones(shape)
            masks.append(Mask(recorder.input(ones), keep))
            return ones

        try:
            # The compiler has no kernel for fused attention, and vmap cannot batch it.
            with sdpa_kernel(SDPBackend.MATH), recorder.recording():
                loss = replica.backward(batch, around(Dropout(mask)))
                for name, buffer in replica.module.named_buffers():
                    if buffer.shape != held[name].shape or buffer.dtype != held[name].dtype:
                        raise Unsupported(f"the buffer {name} changes its shape or dtype")
                    if buffer is not buffers[name]:
                        buffers[name].copy_(buffer.detach())
        except Unsupported:
            raise
        # If the model is at fault, the loop engine will report the error.
        except Exception as error:
            raise Unsupported(first_line(error)) from error

        trace, grads = recorder.trace, (p.grad for p in replica.weights.parameters)
        gradients = [None if grad is None else recorder.value(grad) for grad in grads]
        replica.weights.clear_gradients()
        changed = {value.memory for operation in trace.operations for value in operation.written}
        for name, value in zip(replica.weights.layout.names, parameters, strict=True):
            if value.memory in changed:
                raise Unsupported(f"a forward pass changes {name}")
        return Graph(trace, parameters, held, inputs, masks, recorder.value(loss), gradients)
