"""Tensors that stay with each client, under any algorithm."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import groupby
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from fewsync.algorithms.interface import Algorithm, Asynchrony, Gradient, Round, Worker
from fewsync.core.errors import InputError, unknown_name
from fewsync.core.layout import parameter_layout
from fewsync.core.state import State, prefixed, under

_OWN = "personal"
"""In a client's memory: its weights, "x", and under "server/", what it would else be sent."""
PERSONAL_WEIGHTS = f"{_OWN}/x"


class Parts:
    """Cuts flat vectors ``[..., size]`` into a shared and a personal part, and joins them again."""

    def __init__(self, sizes: Sequence[int], are_personal: Sequence[bool]) -> None:
        runs = groupby(zip(are_personal, sizes, strict=True), key=lambda pair: pair[0])
        self._runs = [(personal, sum(size for _, size in run)) for personal, run in runs]
        self.size = sum(sizes)
        self.personal_size = sum(size for personal, size in self._runs if personal)

    def part(self, vector: Tensor, personal: bool) -> Tensor:
        """A copy. What is not a value for each parameter, such as a count, belongs to both."""
        if vector.shape[-1:] != (self.size,):
            return vector.clone()
        pieces, start = [], 0
        for kind, size in self._runs:
            pieces += [vector[..., start : start + size]] if kind == personal else []
            start += size
        return torch.cat(pieces, -1)

    def join(self, shared: Tensor, own: Tensor) -> Tensor:
        pieces, starts = [], [0, 0]
        for kind, size in self._runs:
            pieces.append((own if kind else shared)[..., starts[kind] : starts[kind] + size])
            starts[kind] += size
        return torch.cat(pieces, -1)

    def join_states(self, shared: State, own: State) -> State:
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
    """`inner`, with some parameters kept by each client.

    A client steps its whole model. All else that `inner` does, it does to the shared part alone,
    so the server's personal parameters stay as they began. Where `inner` relies on its server for
    a worker's state, or for the step itself, a client is its own server for the personal part.
    """

    inner: Algorithm
    parts: Parts
    serves_itself: bool

    def __post_init__(self) -> None:
        # These are the inner one's very methods, so that `overrides` tells the truth of them.
        for hook in ("step_limit", "added_loss", "packings", "broadcast", "describe"):
            vars(self)[hook] = getattr(self.inner, hook)
        vars(self)["needs_everyone"] = self.inner.needs_everyone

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
        # A personal part that is not finite spoils the upload, and so is not kept.
        shared.y.add_(torch.linalg.vector_norm(mine.y, dim=-1, keepdim=True).mul_(0))
        upload, x = inner.finish(shared), mine.y.clone()
        if self.serves_itself:
            stepped = mine.x.clone()
            inner.apply(stepped, server, inner.finish(mine), replace(mine.round, on_clip=None))
            x = stepped if inner.steps_on_server else x
        elif mine.memory:  # It is to see no change: there is nothing to correct, or to send later.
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


def estimate_statistics(
    model: nn.Module, passes: Iterable[tuple[int, Callable[[], object]]]
) -> State:
    """Sets BatchNorm's running statistics for the model's present weights, and returns them.

    Those that training keeps belong to the weights that are sent, and not to a client's own model,
    such as Ditto's. Each of `passes` is a batch's size, and a function that runs the model on it.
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
    return algorithm.inner if isinstance(algorithm, Personalised) else algorithm


def _take_own(memory: State) -> State:
    return {name: memory.pop(f"{_OWN}/{name}") for name in under(_OWN, memory)}


class Personal(NamedTuple):
    """What the patterns of `personal=` come to, for one model and algorithm."""

    algorithm: Algorithm
    names: frozenset[str] = frozenset()
    """Of the state dict, with every name of a tied tensor."""
    parameters: int = 0
    """How many of the flat vector's values are among them."""


def checked_patterns(personal: Iterable[str] | str | None) -> tuple[str, ...]:
    patterns = [personal] if isinstance(personal, str) else personal or ()
    if not isinstance(patterns, Iterable) or not all(isinstance(p, str) for p in patterns):
        raise InputError(f'personal must be patterns, such as ["head.*"], not {personal!r}.')
    return tuple(sorted(set(patterns)))


def personalise(algorithm: Algorithm, model: nn.Module, patterns: Sequence[str]) -> Personal:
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
