"""FAFED (Wu et al., AAAI 2023)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fewsync.algorithms.interface import Algorithm, Gradient, Round, Worker, add_scaled
from fewsync.core.settings import Decay, Fraction, NonNegative, Positive
from fewsync.core.state import State, cloned
from fewsync.rules.adam import average_square


@dataclass(frozen=True, kw_only=True)
class FAFED(Algorithm):
    """Uses variance-reduced momentum and a shared adaptive rate (Wu et al.).

    Each step computes two gradients: one at y, and one at the worker's previous point p.

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    m = g + (1−α)·(m − the gradient at p), on the same batch
                     v = β·v + (1−β)·g²
                     p = y
                     y −= lr·m / (√(v as the round began) + ρ)
        each round   p = mean(p),  m = mean(m),  v = mean(v)
                     x = p − lr·m / (√v + ρ)

    Round 1 only initialises the state. Each worker computes g on one batch, m and v become the
    means of g and g², p becomes x, and then x −= lr·m.

    In the paper, every client takes part in every round and keeps its own p. Here a client starts
    from the previous cohort's mean p, so that clients can be sampled.

    Args:
        lr: The workers and the server both step at this learning rate.
        alpha: α sets how fast m forgets earlier gradients. With 1, m is the plain gradient.
        beta: β is the decay of v, the running mean of g².
        rho: ρ keeps the denominator away from zero.
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: After clipping, this multiple of the weights is added to the gradient.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.FAFED(lr=0.01)
        >>> result = fewsync.simulate(torch.nn.Linear(3, 3), clients, algorithm, rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Wu et al., AAAI 2023. The formulas follow an unofficial copy of their code.
    """

    lr: NonNegative = 0.01
    alpha: Fraction = 0.1
    beta: Decay = 0.9
    rho: Positive = 0.1

    def search_space(self) -> dict[str, tuple[float, float]]:
        return super().search_space() | {"alpha": (0.01, 1)}

    def init_server(self, x: Tensor) -> State:
        return {"before": x.clone(), "m": torch.zeros_like(x), "v": torch.zeros_like(x)}

    def broadcast(self, state: State, round: Round) -> State:
        return dict(state) if round.number > 1 else {}

    def step_limit(self, round: Round) -> int | None:
        return 1 if round.number == 1 else None

    def begin(self, worker: Worker) -> None:
        if worker.round.number > 1:
            worker.state = cloned(worker.received)
            worker.state["scale"] = worker.state["v"].sqrt().add_(self.rho)

    def step(self, worker: Worker, gradient: Gradient) -> None:
        y, round = worker.y, worker.round
        g = self.prepare(gradient(y), y, round)
        if round.number == 1:
            worker.state = {"m": g.clone(), "v": g.square()}
            return
        m, before = worker.state["m"], worker.state["before"]
        average_square(worker.state["v"], g, self.beta)
        torch.add(g, m, alpha=1 - self.alpha, out=m)
        g = self.prepare(gradient(before), before, round)
        m.sub_(g, alpha=1 - self.alpha)
        before.copy_(y)
        add_scaled(y, torch.div(m, worker.state["scale"], out=g), round.lr, -1)

    def finish(self, worker: Worker) -> State:
        upload = {"m": worker.state["m"], "v": worker.state["v"]}
        if worker.round.number > 1:
            upload["delta"] = worker.state["before"].sub_(worker.x)
        return upload

    def apply(self, x: Tensor, state: State, mean: State, round: Round) -> None:
        direction = mean["m"]
        if round.number > 1:
            x.add_(mean["delta"])
            direction = direction / mean["v"].sqrt().add_(self.rho)
        state.update(before=x.clone(), m=mean["m"], v=mean["v"])
        add_scaled(x, direction, round.lr, -1)
