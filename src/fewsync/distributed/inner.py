"""A rank's local steps by any torch optimizer, under an algorithm's server rule."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor
from torch.optim import Optimizer

from fewsync.algorithms.interface import Round
from fewsync.algorithms.local_steps import LocalSteps
from fewsync.core.state import State, prefixed
from fewsync.distributed.link import Link
from fewsync.distributed.live_weights import LiveWeights
from fewsync.distributed.stepping import Backward, Stepper

InnerState: TypeAlias = Literal["keep", "average"]
_Slot: TypeAlias = tuple[str, int]
"""An entry of the optimizer's state: its name, and its parameter's place in the layout."""

# What the papers call torch's states, for algorithms that treat the two moments differently.
_SYMBOLS = {"exp_avg_sq": "v", "max_exp_avg_sq": "v", "square_avg": "v"}


class InnerStepper(Stepper):
    _algorithm: LocalSteps

    def __init__(
        self,
        algorithm: LocalSteps,
        weights: LiveWeights,
        inner: Optimizer,
        policy: InnerState | None,
    ) -> None:
        super().__init__(algorithm, weights)
        self._inner, self._policy = inner, policy
        # The optimizer steps a master copy in place of a half-precision parameter.
        self._stepped: list[Tensor] = list(weights.parameters)
        for position in weights.mastered:
            self._stepped[position] = weights.views[position].detach().requires_grad_()
        self._masters = {weights.parameters[p]: self._stepped[p] for p in weights.mastered}
        for parameter, master in self._masters.items():
            for name, value in inner.state.pop(parameter, {}).items():
                widen = isinstance(value, Tensor) and value.dim() and value.is_floating_point()
                inner.state[master][name] = value.to(master.dtype).contiguous() if widen else value
        self._x: Tensor
        self._round: Round

    @contextmanager
    def on_masters(self) -> Iterator[None]:
        groups = self._inner.param_groups
        originals = [group["params"] for group in groups]
        for group in groups:
            group["params"] = [self._masters.get(p, p) for p in group["params"]]
        try:
            yield
        finally:
            # Loading a state dict replaces the groups, so these may be others than above.
            for group, parameters in zip(self._inner.param_groups, originals, strict=True):
                group["params"] = parameters

    def init_server(self, x: Tensor) -> State:
        return prefixed("server", self._algorithm.server_rule().init(x))

    def begin(self, x: Tensor, server: State, round: Round) -> None:
        self.restore(x, server, round, {})
        self._weights.y.copy_(x)

    def step(self, round: Round, backward: Backward) -> None:
        def prepare() -> None:
            algorithm, weights = self._algorithm, self._weights
            if (
                self._masters
                or backward.scale is not None
                or algorithm.clip_value
                or algorithm.clip_norm
            ):
                flat, views = weights.gradient(backward.scale)
                algorithm.clip(flat, round)
                for parameter, stepped, view in zip(
                    weights.parameters, self._stepped, views, strict=True
                ):
                    if stepped is not parameter:
                        stepped.grad = None if parameter.grad is None else view
                    elif parameter.grad is not None:
                        parameter.grad.copy_(
                            view.to_sparse(1) if parameter.grad.is_sparse else view
                        )

        def closure() -> Any:
            # For an optimizer that evaluates several points, as L-BFGS does. The first is done.
            if not losses:
                self._weights.push()
                assert backward.closure is not None
                losses.append(backward.closure())
                prepare()
            return losses.pop()

        prepare()
        losses = [backward.loss]
        with self.on_masters():
            self._inner.step() if backward.closure is None else self._inner.step(closure)

    def upload(self) -> State:
        return {"delta": self._weights.y.sub_(self._x)}

    def blank(self) -> State:
        return {"delta": torch.zeros_like(self._x)}

    def forget(self) -> None:
        for tensor in self._floating_state().values():
            tensor.nan_to_num_(0, 0, 0)

    def is_finite(self) -> bool:
        return all(tensor.sum().isfinite() for tensor in self._averaged_state().values())

    def share_state(self, link: Link, counts: bool, total: Callable[[State, State], State]) -> None:
        if self._policy == "keep" or not (self._policy or self._algorithm.averages("u", 0)):
            return
        own, x = self._averaged_state(), self._x
        # An optimizer makes its state as gradients come, so ranks may hold different entries.
        shapes: dict[_Slot, torch.Size] = {}
        for known in link.objects({slot: tensor.shape for slot, tensor in own.items()}):
            shapes |= known
        if not shapes:
            return
        slots = sorted(shapes)
        given = own if counts else {}

        # One vector for each name. Counts of steps are kept apart, since they must not be rounded.
        vectors: dict[str, list[_Slot]] = {}
        for slot in slots:
            vectors.setdefault(f"inner/{slot[0]}" if shapes[slot] else "scalars", []).append(slot)
        flat = {
            name: torch.cat(
                [
                    given[s].to(x).flatten() if s in given else x.new_zeros(shapes[s].numel())
                    for s in members
                ]
            )
            for name, members in vectors.items()
        }
        exact = {"holders": x.new_tensor([slot in given for slot in slots])}
        if "scalars" in flat:
            exact["scalars"] = flat.pop("scalars")
        sums = total(flat, exact)

        holders = dict(zip(slots, sums["holders"].tolist(), strict=True))
        for name, members in vectors.items():
            pieces = sums[name].split([shapes[slot].numel() for slot in members])
            for slot, piece in zip(members, pieces, strict=True):
                if slot in own and holders[slot]:
                    own[slot].copy_(piece.view(shapes[slot]) / holders[slot])

    def _floating_state(self) -> dict[_Slot, Tensor]:
        return {
            (name, position): value
            for position, parameter in enumerate(self._stepped)
            for name, value in self._inner.state.get(parameter, {}).items()
            if isinstance(value, Tensor) and value.is_floating_point()
        }

    def _averaged_state(self) -> dict[_Slot, Tensor]:
        def averaged(name: str) -> bool:
            if self._policy is not None:
                return self._policy == "average"
            return self._algorithm.averages(_SYMBOLS.get(name, "u"), self._round.number)

        return {slot: value for slot, value in self._floating_state().items() if averaged(slot[0])}

    def tensors(self) -> State:
        return {}

    def restore(self, x: Tensor, server: State, round: Round, tensors: State) -> None:
        self._x, self._round = x, round
