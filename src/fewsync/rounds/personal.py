"""Implements `personal=`, which keeps chosen tensors on each client under any algorithm."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import groupby
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from fewsync.algorithms.interface import (
    Algorithm,
    Asynchrony,
    Gradient,
    Round,
    Upload,
    Worker,
    takes_uploads,
)
from fewsync.core.errors import InputError, unknown_name
from fewsync.core.layout import parameter_layout
from fewsync.core.state import State, prefixed, under

_OWN = "personal"
"""The prefix of the personal entries in a client's memory.

"x" holds the personal weights, and "server/" holds the server state for those weights.
"""
PERSONAL_WEIGHTS = f"{_OWN}/x"


class Parts:
    """Cuts flat vectors ``[..., size]`` into a shared and a personal part, and joins them again."""

    def __init__(self, sizes: Sequence[int], are_personal: Sequence[bool]) -> None:
        runs = groupby(zip(are_personal, sizes, strict=True), key=lambda pair: pair[0])
        self._runs = [(personal, sum(size for _, size in run)) for personal, run in runs]
        self.size = sum(sizes)
        self.personal_size = sum(size for personal, size in self._runs if personal)

    def part(self, vector: Tensor, personal: bool) -> Tensor:
        """Returns a copy of the personal or the shared part of `vector`.

        A tensor that does not have one value for each parameter, such as a count, is copied whole.
        """
        if vector.shape[-1:] != (self.size,):
            return vector.clone()
        pieces, start = [], 0
        for kind, size in self._runs:
            pieces += [vector[..., start : start + size]] if kind == personal else []
            start += size
        return torch.cat(pieces, -1)

    def join(self, shared: Tensor, own: Tensor) -> Tensor:
        """Returns the whole vector, given its `shared` part and its personal part, `own`."""
        pieces, starts = [], [0, 0]
        for kind, size in self._runs:
            pieces.append((own if kind else shared)[..., starts[kind] : starts[kind] + size])
            starts[kind] += size
        return torch.cat(pieces, -1)

    def join_states(self, shared: State, own: State) -> State:
        """Joins each shared vector to its personal part in `own`, or to zeros if it has none."""
        joined = dict(shared)
        for name, value in shared.items():
            leading, mine = value.shape[:-1], own.get(name)
            if value.shape[-1:] == (self.size - self.personal_size,):
                mine = value.new_zeros(*leading, self.personal_size) if mine is None else mine
                if mine.shape[-1:] == (self.personal_size,):
                    joined[name] = self.join(value, mine)
        return joined


@dataclass(frozen=True, kw_only=True, repr=False)
class Personalised(Algorithm):
    """Wraps the algorithm `inner` so that each client keeps some parameters to itself.

    A client's local steps train its whole model. Uploads and the server's step cover only the
    shared part, so the server's copy of the personal parameters never changes. Some algorithms need
    the server to provide a worker's state, as SCAFFOLD does, or to take the step itself, as
    MinibatchSGD does. Then `serves_itself` is true, and each client runs the server's hooks on its
    own personal part.
    """

    inner: Algorithm
    parts: Parts
    serves_itself: bool

    def __post_init__(self) -> None:
        # Use the inner algorithm's own bound methods, so that `overrides` sees which it overrides.
        for hook in ("step_limit", "added_loss", "packings", "broadcast", "describe"):
            vars(self)[hook] = getattr(self.inner, hook)
        for declaration in ("asks_for", "counts_equally", "needs_everyone"):
            vars(self)[declaration] = getattr(self.inner, declaration)
        if takes_uploads(self.inner):
            vars(self)["apply_uploads"] = self._apply_uploads

    def __repr__(self) -> str:
        return repr(self.inner)

    @property
    def asynchrony(self) -> Asynchrony | None:
        return self.inner.asynchrony

    def init_server(self, x: Tensor) -> State:
        return self.inner.init_server(self.parts.part(x, False))

    def apply(self, x: Tensor, state: State, mean: State, round: Round) -> None:
        shared = self.parts.part(x, False)
        self.inner.apply(shared, state, mean, round)
        x.copy_(self.parts.join(shared, self.parts.part(x, True)))

    def _apply_uploads(
        self, x: Tensor, state: State, uploads: Sequence[Upload], round: Round
    ) -> None:
        shared = self.parts.part(x, False)
        self.inner.apply_uploads(shared, state, uploads, round)
        x.copy_(self.parts.join(shared, self.parts.part(x, True)))

    def init_memory(self, x: Tensor) -> State:
        own = {"x": self.parts.part(x, True)}
        if self.serves_itself:
            own |= prefixed("server", self.inner.init_server(own["x"]))
        return self.inner.init_memory(x) | prefixed(_OWN, own)

    def start(self, y: Tensor, x: Tensor, received: State, memory: State, round: Round) -> Worker:
        own, parts = _take_own(memory), self.parts
        shared = {"x": parts.part(x, False)} | prefixed("received", received)
        if y.dim() > x.dim():
            shared = {name: value.expand(len(y), -1) for name, value in shared.items()}
        sent = self.inner.broadcast(under("server", own), round) if self.serves_itself else {}
        received = parts.join_states(under("received", shared), sent)
        worker = self.inner.start(y, parts.join(shared["x"], own["x"]), received, memory, round)
        worker.memory.update(prefixed(_OWN, own))
        return worker

    def step(self, worker: Worker, gradient: Gradient) -> None:
        self.inner.step(worker, gradient)

    def finish(self, worker: Worker) -> State:
        inner, server = self.inner, under("server", _take_own(worker.memory))
        shared, mine = self._part_of(worker, False), self._part_of(worker, True)
        # Adding 0·norm makes the upload NaN if the personal part is not finite, so both are
        # dropped.
        shared.y.add_(torch.linalg.vector_norm(mine.y, dim=-1, keepdim=True).mul_(0))
        upload, x = inner.finish(shared), mine.y.clone()
        if self.serves_itself:
            stepped, alone = mine.x.clone(), replace(mine.round, on_clip=None, clients=1)
            if takes_uploads(inner):
                inner.apply_uploads(stepped, server, [Upload(0, 1.0, inner.finish(mine))], alone)
            else:
                inner.apply(stepped, server, inner.finish(mine), alone)
            x = stepped if inner.steps_on_server else x
        # Finish with a zero delta, since the personal part has nothing to correct or to send later.
        elif mine.memory:
            mine.x = x
            inner.finish(mine)
        own = prefixed(_OWN, {"x": x} | prefixed("server", server))
        worker.memory = self.parts.join_states(shared.memory, mine.memory) | own
        return upload

    def client_weights(self, x: Tensor, memory: State) -> Tensor:
        memory = dict(memory)
        own = _take_own(memory)
        whole = self.parts.join(self.parts.part(x, False), own["x"])
        return self.inner.client_weights(whole, memory)

    def _part_of(self, worker: Worker, personal: bool) -> Worker:
        x, y = (self.parts.part(vector, personal) for vector in (worker.x, worker.y))
        received, memory, state = (
            {name: self.parts.part(value, personal) for name, value in tensors.items()}
            for tensors in (worker.received, worker.memory, worker.state)
        )
        return Worker(x, y, received, memory, worker.round, state)


def with_personal(algorithm: Algorithm, x: Tensor, own: Tensor) -> Tensor:
    """Returns the server's weights `x`, with `own` in the place of the personal ones."""
    assert isinstance(algorithm, Personalised)
    return algorithm.parts.join(algorithm.parts.part(x, False), own)


def starting_weights(algorithm: Algorithm, x: Tensor, memory: State) -> Tensor:
    """Returns `Worker.x` for a client with this `memory`, given the server's weights `x`."""
    if isinstance(algorithm, Personalised) and PERSONAL_WEIGHTS in memory:
        return with_personal(algorithm, x, memory[PERSONAL_WEIGHTS].to(x.device))
    return x


def estimate_statistics(
    model: nn.Module, passes: Iterable[tuple[int, Callable[[], object]]]
) -> State:
    """Sets BatchNorm's running statistics for the model's current weights, and returns them.

    The statistics gathered in training belong to the weights that are sent, and do not fit a
    client's own model, such as Ditto's. Each item of `passes` holds a batch's size, and a function
    that runs the model on that batch.
    """
    norms = {
        name: part
        for name, part in model.named_modules()
        if keeps_statistics(part) and part.training
    }
    momenta, seen = [norm.momentum for norm in norms.values()], 0
    try:
        for rows, run in passes if norms else ():
            seen += rows
            for norm in norms.values():
                norm.momentum = rows / seen  # This makes the running mean a plain mean.
            with torch.no_grad():
                run()
    finally:
        for norm, momentum in zip(norms.values(), momenta, strict=True):
            norm.momentum = momentum
    return {
        name: buffer.clone()
        for path, norm in norms.items()
        for name, buffer in norm.named_buffers(path)
        if buffer.is_floating_point()
    }


def keeps_statistics(module: nn.Module) -> TypeGuard[_NormBase]:
    return isinstance(module, _NormBase) and module.track_running_stats


def as_given(algorithm: Algorithm) -> Algorithm:
    """Returns the user's algorithm, without any `Personalised` wrapper."""
    return algorithm.inner if isinstance(algorithm, Personalised) else algorithm


def _take_own(memory: State) -> State:
    return {name: memory.pop(f"{_OWN}/{name}") for name in under(_OWN, memory)}


class Personal(NamedTuple):
    """The result of applying the patterns of `personal=` to one model and algorithm."""

    algorithm: Algorithm
    names: frozenset[str] = frozenset()
    """The personal tensors' keys in the state dict, including every name of a tied tensor."""
    parameters: int = 0
    """The number of personal values in the flat vector."""


def checked_patterns(personal: Iterable[str] | str | None) -> tuple[str, ...]:
    patterns = [personal] if isinstance(personal, str) else personal or ()
    if not isinstance(patterns, Iterable) or not all(isinstance(p, str) for p in patterns):
        raise InputError(f'personal must be patterns, such as ["head.*"], not {personal!r}.')
    return tuple(sorted(set(patterns)))


def personalise(algorithm: Algorithm, model: nn.Module, patterns: Sequence[str]) -> Personal:
    """Finds the tensors that match `patterns`, and wraps `algorithm` if any are trainable."""
    if not patterns:
        return Personal(algorithm)
    tensors, chosen = model.state_dict(keep_vars=True), set()
    for pattern in patterns:
        if not (found := {id(t) for name, t in tensors.items() if fnmatchcase(name, pattern)}):
            layers = {f"{name.rpartition('.')[0]}.*" for name in tensors if "." in name}
            raise unknown_name("personal tensor", pattern, {*tensors, *layers})
        chosen |= found
    names = frozenset(name for name, tensor in tensors.items() if id(tensor) in chosen)
    layout = parameter_layout(model)
    parts = Parts(layout.sizes, [name in names for name in layout.names])
    if parts.personal_size == parts.size:
        raise InputError("personal names every trainable parameter, so nothing would be shared.")
    if not parts.personal_size:
        return Personal(algorithm, names)
    state = algorithm.init_server(torch.zeros(parts.personal_size, dtype=layout.dtype))
    sends = any(algorithm.broadcast(state, Round(number, algorithm.lr)) for number in (1, 2))
    wrapped = Personalised(
        lr=algorithm.lr,
        weight_decay=algorithm.weight_decay,
        inner=algorithm,
        parts=parts,
        serves_itself=sends or algorithm.steps_on_server,
    )
    return Personal(wrapped, names, parts.personal_size)
