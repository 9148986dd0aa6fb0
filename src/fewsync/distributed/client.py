"""One rank's side of a round: its model, its local steps and its update."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NoReturn
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from fewsync.algorithms.interface import Algorithm, Round, Worker
from fewsync.core.buffers import set_buffers, shared_buffers
from fewsync.core.errors import InputError
from fewsync.core.layout import Layout
from fewsync.core.state import State, cloned, prefixed, under
from fewsync.distributed import overlap
from fewsync.distributed.facts import RankFacts
from fewsync.distributed.inner import InnerOptimizer, InnerTensors
from fewsync.distributed.sharded import Sharded
from fewsync.distributed.site import Site
from fewsync.rounds.aggregate import Update, is_finite, without_buffers
from fewsync.rounds.client import Client
from fewsync.rounds.facts import with_facts
from fewsync.rounds.gradient import Closure, ModuleGradient
from fewsync.rounds.personal import starting_weights
from fewsync.rounds.server import Broadcast, Server
from fewsync.rounds.weights import FlatWeights


def copied(state: Mapping[str, Tensor]) -> State:
    return {n: value.clone(memory_format=torch.contiguous_format) for n, value in state.items()}


def storage_of(tensor: Tensor) -> int:
    return id(tensor.spread) if isinstance(tensor, Sharded) else tensor.untyped_storage().data_ptr()


@dataclass
class LocalResult:
    """The result of a rank's round, which is empty if the rank took no step or diverged."""

    update: Update
    """The sync may overwrite this. It may share memory with the model, which is then reset."""
    inner_tensors: InnerTensors
    memory: State | None
    """The algorithm's memory, or None if there is no update."""


@dataclass
class LocalClient:
    """Takes one rank's local steps, and turns them into an update at the end of each round."""

    algorithm: Algorithm
    layout: Layout
    model: nn.Module
    weights: FlatWeights
    inner: InnerOptimizer | None
    site: Site
    facts: RankFacts
    personal: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        self.steps = 0
        # This is the algorithm's memory after the last round whose update the server used.
        self._memory: State | None = None
        # The round's working copy of that memory, and the tensors that the next copy may reuse.
        self._working, self._spare = WeakValueDictionary[str, Tensor](), dict[str, Tensor]()
        self._own_buffers: State = {}
        self._round_facts: State = {}

    def start_round(self, server: Server, round: Round) -> None:
        """Starts a round from the server's model, with the memory that `remember` last kept."""
        x, y = server.x, self.weights.y
        vars(self).pop("_client", None)  # Free the last round's state before making the next.
        memory = self.algorithm.init_memory(x) if self._memory is None else self._working_copy()
        if "full_loss" in self.algorithm.asks_for:
            self.set_model(starting_weights(self.algorithm, x, memory), server.buffers)
        self._round_facts = self.facts.of_round(self.model, x)
        round = with_facts(round, self._round_facts)
        self._client = Client.start(self.algorithm, server.broadcast(round), y, memory, round)
        self.steps = 0
        self.set_model(y, server.buffers)
        self._own_buffers = cloned(self._personal_buffers())

    def _working_copy(self) -> State:
        # On a CPU, filling a new tensor costs several times as much as overwriting an old one.
        memory, spare = self._memory or {}, self._spare
        copy = copied({name: value for name, value in memory.items() if name not in spare})
        copy = {n: spare.pop(n).copy_(v) if n in spare else copy[n] for n, v in memory.items()}
        self._working = WeakValueDictionary(copy)
        return copy

    def shared_weights(self, server: Server) -> Tensor:
        """Returns the weights of the last sync, with this rank's personal weights of that time."""
        return self._client.worker.x if self.personal else server.x

    def model_unless_shared(self, server: Server) -> tuple[Tensor, State] | None:
        """Returns a copy of the weights and buffers, or None if the weights are the last sync's."""
        self.weights.pull()
        if self.weights.y.equal(self.shared_weights(server)):
            return None
        return self.weights.y.clone(), cloned(shared_buffers(self.model))

    def _personal_buffers(self) -> State:
        buffers = shared_buffers(self.model) if self.personal else {}
        return {name: buffer for name, buffer in buffers.items() if name in self.personal}

    def step(self, round: Round, closure: Closure | None, scale: Tensor | None) -> None:
        """Takes a step on the parameters' gradients, divided by a GradScaler's `scale`."""
        self._client.worker.round = round = with_facts(round, self._round_facts)
        if self.inner is not None:
            self.inner.step(round, closure, scale)
        else:
            self.weights.pull()
            backward = closure.repeat if closure else _refuse_second_gradient
            gradient = ModuleGradient(
                self.model,
                self.weights,
                backward,
                taken=True,
                scale=scale,
                loss=closure.loss if closure else None,
                site_mean=None if self.site.size == 1 else self.facts.site_mean,
            )
            self._client.step(gradient)
            self.weights.add_up_aliased_steps()
            self.weights.push()
        self.steps += 1

    def end_round(self, round: Round) -> LocalResult:
        client, inner = self._client, self.inner
        del self._client  # Free the client and the scratch space, to make room for the sum.
        self.weights.free_scratch()
        self.weights.pull()
        buffers = shared_buffers(self.model)
        # A site has its first rank's buffers, as under DistributedDataParallel.
        self.site.transport.copy_from_first(list(buffers.values()))
        if not self.steps:
            return LocalResult({}, {}, None)
        update, worker = without_buffers(client.finish(buffers), self.personal), client.worker
        averaged = inner.averaged_state(round.number) if inner else {}
        if is_finite([*update.values(), *(value.to_dense() for value in averaged.values())]):
            lasting = worker.x, *worker.received.values(), *worker.memory.values()
            _make_overwritable(update, [self.weights.y, *worker.state.values()], lasting)
            return LocalResult(update, averaged, worker.memory)
        if inner is not None:
            inner.clear_non_finite_state()
        set_buffers(self.model, self._own_buffers)
        return LocalResult({}, {}, None)

    def remember(self, memory: State) -> None:
        """Keeps `memory`. A working copy that was changed in place swaps with the old memory."""
        old, self._memory = self._memory or {}, None
        own = {name: value for name, value in memory.items() if value is self._working.get(name)}
        forms = {name: (value.shape, value.dtype) for name, value in own.items()}
        self._spare = {n: v for n, v in old.items() if forms.get(n) == (v.shape, v.dtype)}
        del old  # Free the rest of the old copy before making the new one.
        self._memory = {n: own[n] if n in own else copied({n: v})[n] for n, v in memory.items()}

    def end_round_and_continue(
        self, server: Server, round: Round, following: Round
    ) -> tuple[LocalResult, overlap.Snapshot]:
        """Ends the round, and begins the next from this rank's own model, for `overlap`.

        The returned tensors share no memory with the training that continues.
        """
        self.weights.pull()
        y, x = self.weights.y, self.weights.y.clone()
        local = self.end_round(round)
        if local.memory is None:
            self.start_round(server, round)
        else:
            memory, local.memory = local.memory, copied(local.memory)
            sent = Broadcast(x, server.buffers, under("upload/worker", local.update))
            local.update = cloned(local.update)
            memory = {
                n: v.clone() if storage_of(v) == storage_of(y) else v for n, v in memory.items()
            }
            following = with_facts(following, self._round_facts)
            self._client = Client.start(self.algorithm, sent, y, memory, following)
            # `begin` may move y away from x. Put that offset off until `apply_sync`, which sets
            # y to the server's model plus y − x.
            offset = y - x
            y.copy_(x)
            x.sub_(offset)
            self.steps = 0
        held = self.inner.averaged_state(round.number) if self.inner else {}
        averaged = {slot: value.to_dense().clone() for slot, value in held.items()}
        if self.inner is not None:
            self.inner.decays(averaged)  # It refuses an unknown decay, before anything is sent.
        local.inner_tensors = {} if local.memory is None else averaged
        return local, overlap.Snapshot(cloned(shared_buffers(self.model)), averaged)

    def apply_sync(
        self, server: Server, round: Round, sent: overlap.Snapshot, means: InnerTensors
    ) -> None:
        """Moves to the server's new model, keeping the steps taken since the sync started."""
        worker, broadcast = self._client.worker, server.broadcast(round)
        self.weights.pull()
        overlap.move_worker(self.algorithm, worker, broadcast, self.steps)
        self._client = Client(self.algorithm, broadcast, worker)
        buffers = overlap.moved_buffers(shared_buffers(self.model), sent.buffers, server.buffers)
        self.set_model(worker.y, buffers)
        if self.inner is not None:
            self.inner.correct(means, sent.inner_tensors, self.steps)

    @torch.no_grad()
    def set_model(self, y: Tensor, buffers: Mapping[str, Tensor]) -> None:
        self.weights.y.copy_(y)
        self.weights.push()
        set_buffers(self.model, buffers)

    def tensors(self, pending: bool) -> State:
        """Returns the tensors that a checkpoint needs besides the model's state dict.

        `pending` says whether an overlapped sync has yet to be applied.
        """
        worker, weights = self._client.worker, self.weights
        has_own_x = pending or bool(self.personal)  # Its round did not begin at the server's x.
        weights.pull()
        tensors = prefixed("worker/memory", worker.memory) | prefixed("worker/state", worker.state)
        if self.steps or has_own_x:  # Keep the old memory, in case the server drops this round.
            tensors |= prefixed("memory", self._memory or {})
        if has_own_x:
            tensors |= {"worker/x": worker.x} | prefixed("worker/received", worker.received)
        tensors |= prefixed("personal", self._own_buffers) | prefixed("facts", self._round_facts)
        # Save the precision that `y` has beyond half-precision parameters, which a model's state
        # dict lacks.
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
        if has_own_x := "worker/x" in tensors:
            sent = sent._replace(x=tensors["worker/x"], received=under("worker/received", tensors))
        memory, state = under("worker/memory", tensors), under("worker/state", tensors)
        self._round_facts = under("facts", tensors)
        round = with_facts(round, self._round_facts)
        worker = Worker(sent.x, y, sent.received, memory, round, state)
        self._client = Client(algorithm, sent, worker)
        kept = under("memory", tensors) if steps or has_own_x else memory
        self._memory = copied(kept) or None
        self._own_buffers = under("personal", tensors)


def _make_overwritable(update: Update, spent: Iterable[Tensor], lasting: Iterable[Tensor]) -> None:
    """Clones the entries of `update` that the sum must not overwrite.

    An entry needs no clone if it is contiguous, and is the only entry in a storage that belongs to
    a `spent` tensor and to no `lasting` one.
    """
    free = set(map(storage_of, spent)) - set(map(storage_of, lasting))
    for name, value in update.items():
        if value.is_contiguous() and storage_of(value) in free:
            free.remove(storage_of(value))
        else:
            update[name] = value.clone(memory_format=torch.contiguous_format)


def _refuse_second_gradient() -> NoReturn:
    raise InputError(
        "This algorithm takes a second gradient on each batch, or one at other weights. Call "
        "optimizer.step(closure), with a closure that computes the loss and calls backward."
    )
