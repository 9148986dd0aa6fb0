"""Lets a torch optimizer take a worker's local steps, and averages its state at syncs."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor
from torch.optim import Optimizer

from fewsync.algorithms.interface import Round, changes_gradients
from fewsync.algorithms.local_steps import LocalSteps
from fewsync.core.errors import InputError
from fewsync.core.state import State
from fewsync.distributed import fsdp
from fewsync.distributed.sharded import Sharded
from fewsync.distributed.spread import Shards
from fewsync.rounds.gradient import Closure
from fewsync.rounds.weights import FlatWeights

InnerState: TypeAlias = Literal["keep", "average"]
Slot: TypeAlias = tuple[str, int]
"""Identifies an entry of the optimizer's state, by its name and its parameter's index."""
InnerTensors: TypeAlias = dict[Slot, Tensor]

_SECOND_MOMENTS = {"exp_avg_sq", "max_exp_avg_sq", "square_avg"}
"""torch's names for what `LocalSteps.averages` calls v. Any other state counts as u."""
_NEED_WHOLE_TENSORS = tuple(
    getattr(torch.optim, name)
    for name in ("Muon", "Adafactor", "LBFGS")
    if hasattr(torch.optim, name)
)
"""On DTensors, these fail or round otherwise, so they step `Sharded` tensors instead."""


def _assign(target: Tensor, values: Tensor) -> None:
    """Copies dense `values` into `target`, which may be sparse, as an embedding's gradient is."""
    target.copy_(values.to_sparse(target.sparse_dim()) if target.is_sparse else values)


class InnerOptimizer:
    """Runs the user's `inner` optimizer on `FlatWeights`, and gives syncs access to its state."""

    def __init__(
        self,
        algorithm: LocalSteps,
        weights: FlatWeights,
        inner: Optimizer,
        policy: InnerState | None,
        shards: Shards,
    ) -> None:
        self._algorithm, self._weights, self._shards = algorithm, weights, shards
        self._inner, self._policy = inner, policy
        self._changes_gradients = changes_gradients(algorithm)
        self._steps_sharded = isinstance(weights.y, Sharded) and isinstance(
            inner, _NEED_WHOLE_TENSORS
        )
        views = weights.layout.split(weights.y) if self._steps_sharded else weights.views
        # For a parameter in another dtype or memory format, the optimizer steps a master copy in
        # `y`.
        self._masters: dict[Tensor, Tensor] = {}
        for position, (parameter, view) in enumerate(zip(weights.parameters, views, strict=True)):
            alike = parameter.dtype == view.dtype and parameter.is_contiguous()
            if (alike and not self._steps_sharded) or position in weights.aliased:
                continue
            self._masters[parameter] = master = view.detach().requires_grad_()
            if not self._steps_sharded:
                master.__dict__ = parameter.__dict__  # such as Opacus's gradients of each example
            for name, value in inner.state.pop(parameter, {}).items():
                widen = isinstance(value, Tensor) and value.dim() and value.is_floating_point()
                inner.state[master][name] = value.to(master.dtype).contiguous() if widen else value
        self._stepped = [self._masters.get(p, p) for p in weights.parameters]

    @contextmanager
    def on_masters(self) -> Iterator[None]:
        """Puts the master copies in the optimizer's parameter groups, within a `with` block."""
        # In place, since an optimizer may hold on to a list, as L-BFGS does.
        lists = [group["params"] for group in self._inner.param_groups]
        originals = [list(parameters) for parameters in lists]
        for parameters in lists:
            parameters[:] = [self._masters.get(p, p) for p in parameters]
        try:
            yield
        finally:
            for parameters, original in zip(lists, originals, strict=True):
                parameters[:] = original

    def step(self, round: Round, closure: Closure | None, scale: Tensor | None) -> None:
        """Takes a step of the optimizer. Afterwards `y` is only up to date once it is pulled."""
        if self._steps_sharded:  # State that was loaded from another layout holds DTensors.
            for state in self._inner.state.values():
                state.update(
                    {n: fsdp.as_sharded(value, self._shards) for n, value in state.items()}
                )
        prepared = self._set_gradients(round, scale)
        losses = [closure.loss] if closure else []

        def evaluate() -> Any:
            # An optimizer such as L-BFGS evaluates several points. The first loss is already known.
            if closure and not losses:
                self._push_masters()
                for parameter in self._masters:  # The closure's `zero_grad` now sees the masters.
                    parameter.grad = None
                losses.append(closure.function())
                with torch.no_grad():
                    prepared[:] = self._set_gradients(round, scale)
            return losses.pop()

        with self.on_masters():
            self._inner.step(evaluate) if closure else self._inner.step()
        self._push_masters()
        if any(p.grad is not None and p.grad is not grad for p, grad in prepared):
            raise InputError(
                f"{type(self._inner).__name__} makes its own gradients, so "
                f"{type(self._algorithm).__name__}'s clip_norm, clip_value, prepare or clip would "
                "be ignored. Leave the clipping to the inner optimizer."
            )
        for master in self._masters.values():
            master.grad = None  # It is scratch space, which a sync frees.

    def _set_gradients(
        self, round: Round, scale: Tensor | None
    ) -> list[tuple[Tensor, Tensor | None]]:
        """Unscales and clips the gradients, and puts them where the optimizer will read them.

        Returns each stepped tensor with its gradient if the algorithm changes gradients, and
        otherwise an empty list.
        """
        weights = self._weights
        if not (self._masters or self._changes_gradients or scale is not None):
            return []
        weights.pull()
        flat, views = weights.gradient(scale)
        views = weights.layout.split(flat) if self._steps_sharded else views
        if self._changes_gradients:  # The weight decay is the optimizer's to apply.
            flat.copy_(self._algorithm.prepare(flat, weights.y, replace(round, weight_decay=0.0)))
        for parameter, stepped, view in zip(weights.parameters, self._stepped, views, strict=True):
            if stepped is not parameter:
                stepped.grad = None if parameter.grad is None else view
            elif parameter.grad is not None:
                _assign(parameter.grad, view)
        return [(stepped, stepped.grad) for stepped in self._stepped if self._changes_gradients]

    def _push_masters(self) -> None:
        if self._steps_sharded:
            self._weights.push()
            return
        for parameter, master in self._masters.items():
            parameter.data.copy_(master.detach())

    def assign(self, means: InnerTensors) -> None:
        for slot, value in self._floating_state().items():
            if slot in means:
                _assign(value, means[slot])

    def correct(self, means: InnerTensors, sent: InnerTensors, steps: int) -> None:
        """Corrects the state for a sync that started `steps` ago, when the state was `sent`.

        Each entry gains decay^steps · (mean − sent), as if it had been averaged at that time.
        """
        own = self._floating_state()
        for slot, decay in self.decays(slot for slot in means if slot in own).items():
            gap = (means[slot] - sent[slot].to(means[slot])) if slot in sent else means[slot]
            _assign(
                own[slot], own[slot].to_dense().add(gap.to(own[slot].device), alpha=decay**steps)
            )

    def decays(self, slots: Iterable[Slot]) -> dict[Slot, float]:
        """Returns the factor by which each entry of the state decays in a step, such as β2."""
        groups = {p: group for group in self._inner.param_groups for p in group["params"]}
        decays = {}
        for name, position in slots:
            group = groups[self._weights.parameters[position]]
            known = dict(zip(("exp_avg", "exp_avg_sq"), group.get("betas", ()), strict=False))
            known |= {"momentum_buffer": group.get("momentum"), "square_avg": group.get("alpha")}
            if (decay := (known | {"step": 1, "sum": 1}).get(name)) is None:
                raise InputError(
                    f"overlap= cannot average {type(self._inner).__name__}'s {name}, whose decay "
                    'is unknown. Pass inner_state="keep".'
                )
            decays[name, position] = float(decay)
        return decays

    def averaged_state(self, round_number: int) -> InnerTensors:
        """Returns the entries of the state that are averaged at the end of this round."""
        averaged = {
            slot: value
            for slot, value in self._floating_state().items()
            if self._averages("v" if slot[0] in _SECOND_MOMENTS else "u", round_number)
        }
        for name, position in averaged:
            held = self._inner.state[stepped := self._stepped[position]][name]
            if held.dim() and fsdp.mesh_of(stepped) and not fsdp.mesh_of(held):
                raise InputError(
                    f"{type(self._inner).__name__} keeps its {name} as a plain tensor, so on a "
                    'sharded model that state cannot be averaged. Pass inner_state="keep".'
                )
        return averaged

    def forget_unless_averaged(self, round_number: int) -> None:
        """Clears the state, unless all of it was averaged at the end of this round."""
        if len(self.averaged_state(round_number)) < len(self._floating_state()):
            self._inner.state.clear()

    def clear_non_finite_state(self) -> None:
        for tensor in self._floating_state().values():
            _assign(tensor, tensor.to_dense().nan_to_num(0, 0, 0))

    def _averages(self, symbol: str, round_number: int) -> bool:
        if self._policy is not None:
            return self._policy == "average"
        return self._algorithm.averages(symbol, round_number)

    def _floating_state(self) -> InnerTensors:
        found = {}
        for position, parameter in enumerate(self._stepped):
            state = self._inner.state.get(parameter, {})
            for name, value in state.items():
                if isinstance(value, Tensor) and value.is_floating_point():
                    state[name] = fsdp.settled(value)
                    found[name, position] = fsdp.as_sharded(state[name], self._shards)
        return found


def flattened(own: InnerTensors, shapes: Mapping[Slot, torch.Size], like: Tensor) -> State:
    """Returns the optimizer's state as vectors to sum, with one for each name, such as exp_avg.

    The vectors hold zeros for the entries of `shapes` that only other ranks have.
    """
    if not shapes:
        return {}
    vectors = {"holders": like.new_tensor([slot in own for slot in sorted(shapes)])}
    for name, slots in _by_vector(shapes).items():
        sizes = [shapes[slot].numel() for slot in slots]
        cuts = [like.span.cuts[i] for _, i in slots] if isinstance(like, Sharded) else []
        if isinstance(like, Sharded) and sizes == [cut.size for cut in cuts]:
            vectors[name] = like.zeros(cuts)
        else:
            vectors[name] = like.new_zeros(sum(sizes))
    for slot, view in _views(vectors, shapes).items():
        if slot in own:
            view.copy_(own[slot].to_dense())
    return vectors


def mean_state(sums: State, shapes: Mapping[Slot, torch.Size]) -> InnerTensors:
    """Returns each entry's mean over the ranks that hold it, overwriting `sums`."""
    views = _views(sums, shapes)
    holders = sums["holders"].tolist() if shapes else []
    return {slot: views[slot].div_(n) for slot, n in zip(sorted(shapes), holders, strict=True)}


def _by_vector(shapes: Mapping[Slot, torch.Size]) -> dict[str, list[Slot]]:
    # Scalars, such as step counts, get their own vector, since compression must not round them.
    vectors: dict[str, list[Slot]] = {}
    for slot in sorted(shapes):
        vectors.setdefault(f"inner/{slot[0]}" if shapes[slot] else "scalars", []).append(slot)
    return vectors


def _views(vectors: State, shapes: Mapping[Slot, torch.Size]) -> InnerTensors:
    views: InnerTensors = {}
    for name, slots in _by_vector(shapes).items():
        pieces = vectors[name].split([shapes[slot].numel() for slot in slots])
        views |= {slot: piece.view(shapes[slot]) for slot, piece in zip(slots, pieces, strict=True)}
    return views
