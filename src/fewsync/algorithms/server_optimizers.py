"""Plain SGD on the workers, and an optimizer on the server (Hou et al., CVPR 2026)."""

from dataclasses import dataclass

from fewsync import rules
from fewsync.algorithms.local_steps import LocalSteps
from fewsync.core.settings import Decay, Fraction, NonNegative, Positive


@dataclass(frozen=True, kw_only=True)
class FedAvg(LocalSteps):
    """The server adds the workers' mean change (McMahan et al.). Also known as Local SGD."""


@dataclass(frozen=True, kw_only=True)
class FedAvgM(LocalSteps):
    """Heavy-ball momentum on the server (Hsu, Qi and Brown)."""

    momentum: Decay = 0.9

    def server_rule(self) -> rules.Rule:
        return rules.HeavyBall(momentum=self.momentum)

    def search_space(self) -> dict[str, tuple[float, float]]:
        # Momentum of 0.9 makes a steady step ten times as long.
        return super().search_space() | {"server_lr": (0.1, 1)}


@dataclass(frozen=True, kw_only=True)
class FedAdamom(LocalSteps):
    """Momentum on the server that adapts to each coordinate (Hou et al.)."""

    beta2: Decay = 0.05
    eps: Fraction = 1e-3

    def server_rule(self) -> rules.Rule:
        return rules.Adamom(beta2=self.beta2, eps=self.eps)


@dataclass(frozen=True, kw_only=True)
class FedAdagrad(LocalSteps):
    """Adagrad on the server (Reddi et al.)."""

    server_lr: NonNegative = 0.01
    beta1: Decay = 0.9
    eps: Positive = 1e-3
    initial_v: NonNegative = 0.0

    def server_rule(self) -> rules.Rule:
        return rules.Adagrad(beta1=self.beta1, eps=self.eps, initial_v=self.initial_v)

    def search_space(self) -> dict[str, tuple[float, float]]:
        # Its steps shrink as the squares add up, so it starts from higher rates than FedAdam.
        return super().search_space() | {"server_lr": (0.01, 0.1)}


@dataclass(frozen=True, kw_only=True)
class FedAdam(LocalSteps):
    """Adam on the server (Reddi et al.), by default without bias correction."""

    server_lr: NonNegative = 0.01
    beta1: Decay = 0.9
    beta2: Decay = 0.99
    eps: Positive = 1e-3
    bias_correction: bool = False
    initial_v: NonNegative = 0.0

    def server_rule(self) -> rules.Rule:
        return self._configured(rules.Adam)

    def _configured(self, rule: type[rules.Adam]) -> rules.Rule:
        return rule(
            beta1=self.beta1,
            beta2=self.beta2,
            eps=self.eps,
            bias_correction=self.bias_correction,
            initial_v=self.initial_v,
        )


@dataclass(frozen=True, kw_only=True)
class FedYogi(FedAdam):
    """Yogi on the server (Reddi et al.)."""

    def server_rule(self) -> rules.Rule:
        return self._configured(rules.Yogi)
