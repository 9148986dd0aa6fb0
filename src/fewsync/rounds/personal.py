"""Implements `personal=`, which keeps chosen tensors on each client under any algorithm."""

from collections.abc import Callable, Container, Iterable, Sequence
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
from fewsync.core.layers import model_layout
from fewsync.core.layout import Layout, trainable_parameters
from fewsync.core.state import State, prefixed, under

_OWN = "personal"
"""The prefix of the personal entries in a client's memory.

"x" holds the personal weights, and "server/" holds the server state for those weights.
"""
PERSONAL_WEIGHTS = f"{_OWN}/x"


class Parts:
    """Cuts flat vectors ``[..., size]`` into a shared and a personal part, and joins them again."""

    def __init__(self, layout: Layout, personal: Container[str]) -> None:
        self._is_personal = {name: name in personal for name in layout.names}
        pairs = zip(self._is_personal.values(), layout.sizes, strict=True)
        runs = groupby(pairs, key=lambda pair: pair[0])
        self._runs = [(kind, sum(size for _, size in run)) for kind, run in runs]
        self.shared = layout.part({name for name in layout.names if name not in personal})
        self.personal = layout.part(personal)
        self.size, self.personal_size = layout.size, self.personal.size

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

    def part_of_state(self, state: State, personal: bool) -> State:
        """Returns a copy of the personal or the shared part of each of the entries of `state`."""
        return {
            key: self.part(value, personal)
            for key, value in state.items()
            if self._kind(key) in (None, personal)
        }

    def _kind(self, key: str) -> bool | None:
        """Returns whether an entry such as "m/0.weight" is personal, as its parameter is or not.

        Returns None for an entry that is not named after a parameter. A plain word such as "v"
        never counts, since an algorithm and a model may both use it by chance.
        """
        return self._is_personal.get(key.rpartition("/")[2]) if {"/", "."} & set(key) else None

    def join(self, shared: Tensor, own: Tensor) -> Tensor:
        """Returns the whole vector, given its `shared` part and its personal part, `own`."""
        pieces, starts = [], [0, 0]
        for kind, size in self._runs:
            pieces.append((own if kind else shared)[..., starts[kind] : starts[kind] + size])
            starts[kind] += size
        return torch.cat(pieces, -1)

    def join_states(self, shared: State, own: State) -> State:
        """Joins each shared vector to its personal part in `own`, or to zeros if it has none."""
        joined = shared | {key: value for key, value in own.items() if self._kind(key)}
        for name, value in shared.items():
            leading, mine = value.shape[:-1], own.get(name)
            if value.shape[-1:] == (self.shared.size,) and self._kind(name) is None:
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

    `inner` has the layout of the whole model. `on_shared` and `on_personal` are the same algorithm
    with the layout of each part.
    """

    inner: Algorithm
    on_shared: Algorithm
    on_personal: Algorithm
    parts: Parts
    serves_itself: bool

    def __post_init__(self) -> None:
        # Use the inner algorithm's own bound methods, so that `overrides` sees which it overrides.
        for hook in ("step_limit", "added_loss"):
            vars(self)[hook] = getattr(self.inner, hook)
        for hook in ("packings", "describe"):
            vars(self)[hook] = getattr(self.on_shared, hook)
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
        return self.on_shared.init_server(self.parts.part(x, False))

    def broadcast(self, state: State, round: Round) -> State:
        return self.on_shared.broadcast(state, replace(round, layout=self.parts.shared))

    def apply(self, x: Tensor, state: State, mean: State, round: Round) -> None:
        shared = self.parts.part(x, False)
        self.on_shared.apply(shared, state, mean, replace(round, layout=self.parts.shared))
        x.copy_(self.parts.join(shared, self.parts.part(x, True)))

    def _apply_uploads(
        self, x: Tensor, state: State, uploads: Sequence[Upload], round: Round
    ) -> None:
        shared = self.parts.part(x, False)
        self.on_shared.apply_uploads(
            shared, state, uploads, replace(round, layout=self.parts.shared)
        )
        x.copy_(self.parts.join(shared, self.parts.part(x, True)))

    def init_memory(self, x: Tensor) -> State:
        own = {"x": self.parts.part(x, True)}
        if self.serves_itself:
            own |= prefixed("server", self.on_personal.init_server(own["x"]))
        return self.inner.init_memory(x) | prefixed(_OWN, own)

    def start(self, y: Tensor, x: Tensor, received: State, memory: State, round: Round) -> Worker:
        own, parts = _take_own(memory), self.parts
        shared = {"x": parts.part(x, False)} | prefixed("received", received)
        if y.dim() > x.dim():
            shared = {name: value.expand(len(y), *value.shape) for name, value in shared.items()}
        sent: State = {}
        if self.serves_itself:
            own_round = replace(round, layout=parts.personal)
            sent = self.on_personal.broadcast(under("server", own), own_round)
        received = parts.join_states(under("received", shared), sent)
        worker = self.inner.start(y, parts.join(shared["x"], own["x"]), received, memory, round)
        worker.memory.update(prefixed(_OWN, own))
        return worker

    def step(self, worker: Worker, gradient: Gradient) -> None:
        self.inner.step(worker, gradient)

    def finish(self, worker: Worker) -> State:
        inner, server = self.on_personal, under("server", _take_own(worker.memory))
        shared, mine = self._part_of(worker, False), self._part_of(worker, True)
        # Adding 0·norm makes the upload NaN if the personal part is not finite, so both are
        # dropped.
        shared.y.add_(torch.linalg.vector_norm(mine.y, dim=-1, keepdim=True).mul_(0))
        upload, x = self.on_shared.finish(shared), mine.y.clone()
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
            self.parts.part_of_state(tensors, personal)
            for tensors in (worker.received, worker.memory, worker.state)
        )
        layout = self.parts.personal if personal else self.parts.shared
        return Worker(x, y, received, memory, replace(worker.round, layout=layout), state)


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
    layout: Layout
    """The layout of the whole model, which a driver puts in each `Round`."""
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
    """Gives `algorithm` the model's layout, and wraps it if `patterns` match trainable tensors."""
    layout = model_layout(model)
    whole = algorithm.with_layout(layout)
    if not patterns:
        return Personal(whole, layout)
    tensors, chosen = model.state_dict(keep_vars=True), set()
    for pattern in patterns:
        if not (found := {id(t) for name, t in tensors.items() if fnmatchcase(name, pattern)}):
            layers = {f"{name.rpartition('.')[0]}.*" for name in tensors if "." in name}
            raise unknown_name("personal tensor", pattern, {*tensors, *layers})
        chosen |= found
    names = frozenset(name for name, tensor in tensors.items() if id(tensor) in chosen)
    trained = zip(layout.names, trainable_parameters(model).values(), strict=True)
    parts = Parts(layout, {name for name, parameter in trained if id(parameter) in chosen})
    if parts.personal_size == parts.size:
        raise InputError("personal names every trainable parameter, so nothing would be shared.")
    if not parts.personal_size:
        return Personal(whole, layout, names)
    own = algorithm.with_layout(parts.personal)
    state = own.init_server(torch.zeros(parts.personal_size, dtype=layout.dtype))
    sends = any(own.broadcast(state, Round(n, own.lr, layout=parts.personal)) for n in (1, 2))
    wrapped = Personalised(
        lr=algorithm.lr,
        weight_decay=algorithm.weight_decay,
        inner=whole,
        on_shared=algorithm.with_layout(parts.shared),
        on_personal=own,
        parts=parts,
        serves_itself=sends or algorithm.steps_on_server,
    )
    return Personal(wrapped, layout, names, parts.personal_size)
