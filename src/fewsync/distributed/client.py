"""This rank as a client: its model and memory, from the opening of a round to its close."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fewsync.algorithms.interface import Algorithm, Round, Worker
from fewsync.core.buffers import set_buffers, shared_buffers
from fewsync.core.state import State, cloned, prefixed, under
from fewsync.distributed import overlap
from fewsync.distributed.closure import Closure, refuse_second_gradient
from fewsync.distributed.inner import InnerOptimizer
from fewsync.distributed.link import Link
from fewsync.distributed.moments import Moments
from fewsync.rounds.aggregate import Update, is_finite, without_buffers
from fewsync.rounds.client import Client
from fewsync.rounds.gradient import ModuleGradient
from fewsync.rounds.server import Broadcast, Server
from fewsync.rounds.weights import FlatWeights

logger = logging.getLogger("fewsync")


def copied(state: Mapping[str, Tensor], device: torch.device | str) -> State:
    dense = torch.contiguous_format
    return {n: value.to(device, copy=True, memory_format=dense) for n, value in state.items()}


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


@dataclass
class Closed:
    """What a round ends with. A rank that does not count has no update, and no `memory`."""

    update: Update
    """It shares no tensor with anything that lasts, but the local model."""
    moments: Moments
    memory: State | None


@dataclass
class LocalClient:
    algorithm: Algorithm
    model: nn.Module
    weights: FlatWeights
    inner: InnerOptimizer | None
    site: Link | None
    personal: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        self.steps = 0
        # As the last round that counted left it. It waits on the host.
        self._memory: State | None = None
        self._warned_of: set[str] = set()
        self._own_buffers: State = {}

    def open(self, server: Server, round: Round) -> None:
        """Begin at the server's model, with the memory of the last round that counted."""
        x, y = server.x, self.weights.y
        vars(self).pop("_client", None)
        if self._memory is None:
            memory = self.algorithm.init_memory(x)
        else:
            memory = copied(self._memory, x.device)
        self._client = Client.start(self.algorithm, server.broadcast(round), y, memory, round)
        self.steps = 0
        self.show(y, server.buffers)
        self._own_buffers = cloned(self._personal_buffers())

    def shared_weights(self, server: Server) -> Tensor:
        """Those of the last sync, with this rank's personal ones as they then were."""
        return self._client.worker.x if self.personal else server.x

    def _personal_buffers(self) -> State:
        buffers = shared_buffers(self.model) if self.personal else {}
        return {name: buffer for name, buffer in buffers.items() if name in self.personal}

    def step(self, round: Round, closure: Closure | None, scale: Tensor | None) -> None:
        """Step on the gradients that the parameters hold, which are too large by `scale`."""
        self._client.worker.round = round
        if self.inner is not None:
            self.inner.step(round, closure, scale)
        else:
            self.weights.pull()
            backward = closure.repeat if closure else refuse_second_gradient
            gradient = ModuleGradient(self.model, self.weights, backward, taken=True, scale=scale)
            self._client.step(gradient)
            self.weights.add_up_aliased_steps()
            self.weights.push()
        self.steps += 1

    def close(self, round: Round) -> Closed:
        client, inner = self._client, self.inner
        del self._client  # This and the scratch space make room for the sum.
        self.weights.free_scratch()
        self.weights.pull()
        buffers = shared_buffers(self.model)
        if self.site is not None:  # DistributedDataParallel goes by its first rank's buffers.
            self.site.copy_from_first(list(buffers.values()))
        if not self.steps:
            return Closed({}, {}, None)
        self._warn_of_new_parameters()
        update, worker = without_buffers(client.finish(buffers), self.personal), client.worker
        moments = inner.averaged_state(round.number) if inner else {}
        if is_finite([*update.values(), *(value.to_dense() for value in moments.values())]):
            lasting = worker.x, *worker.received.values(), *worker.memory.values()
            _own(update, [self.weights.y, *worker.state.values()], lasting)
            return Closed(update, moments, worker.memory)
        if inner is not None:
            inner.clear_non_finite_state()
        set_buffers(self.model, self._own_buffers)
        return Closed({}, {}, None)

    def remember(self, memory: State) -> None:
        self._memory = None  # The old one makes room.
        self._memory = copied(memory, "cpu")

    def close_and_go_on(
        self, server: Server, round: Round, following: Round
    ) -> tuple[Closed, overlap.Sent]:
        """Close the round, and begin the next from this rank's own model. All that is returned
        is apart from what training goes on to change."""
        self.weights.pull()
        y, x = self.weights.y, self.weights.y.clone()
        closed = self.close(round)
        if closed.memory is None:
            self.open(server, round)
        else:
            memory, closed.memory = closed.memory, copied(closed.memory, "cpu")
            sent = Broadcast(x, server.buffers, under("upload/worker", closed.update))
            closed.update = cloned(closed.update)
            memory = {
                n: v.clone() if storage_of(v) == storage_of(y) else v for n, v in memory.items()
            }
            self._client = Client.start(self.algorithm, sent, y, memory, following)
            # Where `begin` sets the worker off from the server's model, it will be so on landing.
            offset = y - x
            y.copy_(x)
            x.sub_(offset)
            self.steps = 0
        held = self.inner.averaged_state(round.number) if self.inner else {}
        moments = {slot: value.to_dense().clone() for slot, value in held.items()}
        if self.inner is not None:
            self.inner.decays(moments)  # Any refusal comes before anything is sent.
        closed.moments = {} if closed.memory is None else moments
        return closed, overlap.Sent(cloned(shared_buffers(self.model)), moments)

    def land(self, server: Server, round: Round, sent: overlap.Sent, means: Moments) -> None:
        """Move to the server's new model, with all that has been gained since the sending."""
        worker, broadcast = self._client.worker, server.broadcast(round)
        self.weights.pull()
        overlap.move(self.algorithm, worker, broadcast, self.steps)
        self._client = Client(self.algorithm, broadcast, worker)
        buffers = overlap.moved_buffers(shared_buffers(self.model), sent.buffers, server.buffers)
        self.show(worker.y, buffers)
        if self.inner is not None:
            self.inner.correct(means, sent.moments, self.steps)

    @torch.no_grad()
    def show(self, y: Tensor, buffers: Mapping[str, Tensor]) -> None:
        """Put these weights into the model."""
        self.weights.y.copy_(y)
        self.weights.push()
        set_buffers(self.model, buffers)

    def _warn_of_new_parameters(self) -> None:
        known = set(self.weights.parameters)
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad and parameter not in known and name not in self._warned_of:
                self._warned_of.add(name)
                logger.warning(
                    "fewsync: %s was replaced or unfrozen after the optimizer was made, so it is "
                    "not synchronised. To change a parameter's values, assign to its data.",
                    name,
                )

    def tensors(self, in_flight: bool) -> State:
        """For a checkpoint, beside the model's own state dict."""
        worker, weights = self._client.worker, self.weights
        in_flight |= bool(self.personal)  # Either way, its round did not begin at the server's x.
        weights.pull()
        tensors = prefixed("worker/memory", worker.memory) | prefixed("worker/state", worker.state)
        if self.steps or in_flight:  # What the rank falls back on, should this round not count.
            tensors |= prefixed("memory", self._memory or {})
        if in_flight:
            tensors |= {"worker/x": worker.x} | prefixed("worker/received", worker.received)
        tensors |= prefixed("personal", self._own_buffers)
        # What `y` holds beyond half-precision parameters, which a model's state dict lacks.
        for position in weights.separate:
            view, parameter = weights.views[position], weights.parameters[position]
            if parameter.dtype != view.dtype:
                tensors[f"remainders/{position}"] = view - parameter.detach()
        return tensors

    def load(self, tensors: State, steps: int, server: Server, round: Round) -> None:
        algorithm, y, self.steps = self.algorithm, self.weights.y, steps
        self.weights.pull()
        for position, remainder in under("remainders", tensors).items():
            self.weights.views[int(position)].add_(remainder)
        sent = server.broadcast(round)
        if in_flight := "worker/x" in tensors:
            sent = sent._replace(x=tensors["worker/x"], received=under("worker/received", tensors))
        memory, state = under("worker/memory", tensors), under("worker/state", tensors)
        if self.inner is not None and not memory | state:  # Version 0.1 ran no hooks with one.
            blank = algorithm.init_memory(server.x)
            fresh = Client.start(algorithm, sent, y.clone(), blank, round).worker
            memory, state = fresh.memory, fresh.state
        worker = Worker(sent.x, y, sent.received, memory, round, state)
        self._client = Client(algorithm, sent, worker)
        kept = under("memory", tensors) if steps or in_flight else memory
        self._memory = copied(kept, "cpu") or None
        self._own_buffers = under("personal", tensors)


def _own(update: Update, spent: Iterable[Tensor], lasting: Iterable[Tensor]) -> None:
    """Copy each entry that the sum may not overwrite."""
    free = set(map(storage_of, spent)) - set(map(storage_of, lasting))
    for name, value in update.items():
        if value.is_contiguous() and storage_of(value) in free:
            free.remove(storage_of(value))
        else:
            update[name] = value.clone(memory_format=torch.contiguous_format)
