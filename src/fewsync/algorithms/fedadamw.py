"""FedAdamW, which averages AdamW's second moment and leans each step towards the last round's."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from fewsync import rules
from fewsync.algorithms.interface import Algorithm, Gradient, Round, Worker, add_scaled
from fewsync.core.settings import Decay, Fraction, NonNegative, Positive
from fewsync.core.state import State


@dataclass(frozen=True, kw_only=True)
class FedAdamW(Algorithm):
    """Runs AdamW on the workers, and adds the previous round's mean direction (Liu et al.).

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    u = β1·u + (1−β1)·g
                     v = β2·v + (1−β2)·g²
                     y −= lr·((u / (1−β1^t)) / (√(v / (1−β2^t)) + ε) + weight_decay·y + α·d)
        each round   d = mean(x − y) / mean(the sum of the steps' rates)
                     x += mean(y − x)
                     u = 0,  v = mean(v),  t = mean(t)

    t counts the steps since the run began. The authors' code has ``weight_decay=0.01`` and
    ``clip_norm=10``.

    Args:
        lr: The workers take their local steps at this learning rate.
        alpha: α is the weight of the previous round's direction d.
        beta1: β1 is the decay of u, the running mean of g.
        beta2: β2 is the decay of v, the running mean of g².
        eps: ε keeps the denominator away from zero.
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: The weights decay at this rate as in AdamW, so the decay does not enter the
            moments.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.FedAdamW(lr=0.01, weight_decay=0.01)
        >>> result = fewsync.simulate(torch.nn.Linear(3, 3), clients, algorithm, rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Liu et al., *FedAdamW: A Communication-Efficient Optimizer with Convergence and
        Generalization Guarantees for Federated Large Models*, arXiv 2510.27486. The formulas follow
        the code at github.com/junkangLiu0/FedAdamW.
    """

    lr: NonNegative = 1e-3
    alpha: Fraction = 0.5
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    eps: Positive = 1e-8

    def search_space(self) -> dict[str, tuple[float, float]]:
        return super().search_space() | {"alpha": (0.1, 0.9)}

    def init_server(self, x: Tensor) -> State:
        steps = torch.zeros_like(x[..., :1])
        return {"d": torch.zeros_like(x), "v": torch.zeros_like(x), "steps": steps}

    def broadcast(self, state: State, round: Round) -> State:
        return dict(state)

    def begin(self, worker: Worker) -> None:
        worker.state = self._adam.init(worker.y) | {"rates": torch.zeros_like(worker.y[..., :1])}
        for name in ("v", "steps"):
            worker.state[name].copy_(worker.received[name])

    def step(self, worker: Worker, gradient: Gradient) -> None:
        y, round = worker.y, worker.round
        g = self.prepare(gradient(y), y, replace(round, weight_decay=0.0))
        own = add_scaled(self._adam.update(g, worker.state), y, round.weight_decay)
        add_scaled(y, own.add_(worker.received["d"], alpha=self.alpha), round.lr, -1)
        worker.state["rates"] = worker.state["rates"] + round.lr

    def finish(self, worker: Worker) -> State:
        averaged = {name: worker.state[name] for name in ("v", "steps", "rates")}
        return {"delta": worker.y.sub_(worker.x)} | averaged

    def apply(self, x: Tensor, state: State, mean: State, round: Round) -> None:
        x.add_(mean["delta"])
        state["d"] = (mean["delta"] / -mean["rates"]).masked_fill_(mean["rates"] == 0, 0)
        state["v"], state["steps"] = mean["v"], mean["steps"]

    @cached_property
    def _adam(self) -> rules.Adam:
        return rules.Adam(beta1=self.beta1, beta2=self.beta2, eps=self.eps, bias_correction=True)
