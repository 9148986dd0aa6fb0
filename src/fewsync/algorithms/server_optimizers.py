"""Algorithms with SGD on the workers and an optimizer on the server (Hou et al., CVPR 2026)."""

from dataclasses import dataclass

from fewsync import rules
from fewsync.algorithms.local_steps import LocalSteps
from fewsync.core.settings import Decay, Fraction, NonNegative, Positive


@dataclass(frozen=True, kw_only=True)
class FedAvg(LocalSteps):
    """Averages the workers' models after local SGD (McMahan et al.). It is also called Local SGD.

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    y −= lr·g
        each round   D = mean(y − x)
                     x += η·D

    Args:
        lr: The workers take their local steps at this learning rate.
        server_lr: η is the server's learning rate.
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: After clipping, this multiple of the weights is added to the gradient.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.FedAvg(lr=0.1)
        >>> result = fewsync.simulate(torch.nn.Linear(3, 3), clients, algorithm, rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        McMahan et al.
    """


@dataclass(frozen=True, kw_only=True)
class FedAvgM(LocalSteps):
    """Runs FedAvg with heavy-ball momentum on the server (Hsu, Qi and Brown).

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    y −= lr·g
        each round   D = mean(y − x)
                     m = β·m + D
                     x += η·m

    D is not multiplied by 1−β, so for a constant D the step grows to 1/(1−β) times FedAvg's.

    Args:
        lr: The workers take their local steps at this learning rate.
        server_lr: η is the server's learning rate.
        momentum: β is the share of the last step that the server keeps.
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: After clipping, this multiple of the weights is added to the gradient.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.FedAvgM(lr=0.1, server_lr=0.3)
        >>> result = fewsync.simulate(torch.nn.Linear(3, 3), clients, algorithm, rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Hsu, Qi and Brown, in the form of Hou et al., *FedAdamom: Adaptive Momentum for Improved
        Generalization in Federated Optimization*, CVPR 2026.
    """

    momentum: Decay = 0.9

    def server_rule(self) -> rules.Rule:
        return rules.HeavyBall(momentum=self.momentum)

    def search_space(self) -> dict[str, tuple[float, float]]:
        # Momentum of 0.9 makes a steady step ten times as long.
        return super().search_space() | {"server_lr": (0.1, 1)}


@dataclass(frozen=True, kw_only=True)
class FedAdamom(LocalSteps):
    """Runs FedAvg with a server momentum that adapts to each coordinate (Hou et al.).

    A coordinate whose updates are small compared with the model's average gets strong momentum, and
    one whose updates are large gets none. Unlike FedAdam, FedAdamom does not divide by √v.

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    y −= lr·g
        each round   D = mean(y − x)
                     v = β2·v + (1−β2)·D²
                     b = clamp(1 − v / mean(v), 0, 1−ε)
                     m = b·m + (1−b)·D
                     x += η·m

    mean(v) is one number for the whole model. If it is zero, the authors' code gives NaN, whereas
    fewsync leaves x unchanged.

    When a coordinate's updates drop to zero, its momentum stays near 1 − `eps`, so the coordinate
    keeps moving. Without weight decay, the weights therefore grow to several times FedAvg's norm,
    mostly in units that no longer fire. Either `weight_decay=0.001` or `eps=0.1` stops this growth.

    Args:
        lr: The workers take their local steps at this learning rate.
        server_lr: η is the server's learning rate.
        beta2: β2 is the decay of v, the running mean of D² that sets each coordinate's momentum.
            The default really is 0.05, and not 0.95. The newest round has 95% of the weight, so the
            momentum follows the latest update.
        eps: No coordinate's momentum exceeds 1 − ε. Unlike Adam's ε, this one is not part of a
            denominator.
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: After clipping, this multiple of the weights is added to the gradient.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.FedAdamom(lr=0.1, weight_decay=0.001)
        >>> result = fewsync.simulate(torch.nn.Linear(3, 3), clients, algorithm, rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Hou et al., *FedAdamom: Adaptive Momentum for Improved Generalization in Federated
        Optimization*, CVPR 2026.
    """

    beta2: Decay = 0.05
    eps: Fraction = 1e-3

    def server_rule(self) -> rules.Rule:
        return rules.Adamom(beta2=self.beta2, eps=self.eps)


@dataclass(frozen=True, kw_only=True)
class FedAdagrad(LocalSteps):
    """Runs FedAvg with Adagrad on the server (Reddi et al.).

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    y −= lr·g
        each round   D = mean(y − x)
                     m = β1·m + (1−β1)·D
                     v += D²
                     x += η·m / (√v + ε)

    Args:
        lr: The workers take their local steps at this learning rate.
        server_lr: η is the server's learning rate.
        beta1: β1 is the decay of m, the running mean of D.
        eps: The larger ε is, the less the step adapts.
        initial_v: The second moment v starts from this value. Reddi et al. use ε².
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: After clipping, this multiple of the weights is added to the gradient.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.FedAdagrad(lr=0.1, server_lr=0.03)
        >>> result = fewsync.simulate(torch.nn.Linear(3, 3), clients, algorithm, rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Reddi et al., in the form of Hou et al., *FedAdamom: Adaptive Momentum for Improved
        Generalization in Federated Optimization*, CVPR 2026.
    """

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
    """Runs FedAvg with Adam on the server, by default without bias correction (Reddi et al.).

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    y −= lr·g
        each round   D = mean(y − x)
                     m = β1·m + (1−β1)·D
                     v = β2·v + (1−β2)·D²
                     x += η·m / (√v + ε)

    With `bias_correction`, the server's step equals that of `torch.optim.Adam` on the gradient −D.
    Flower's own FedAdam applies the bias correction of the following step, so it matches neither
    setting of `bias_correction`.

    Args:
        lr: The workers take their local steps at this learning rate.
        server_lr: η is the server's learning rate.
        beta1: β1 is the decay of m, the running mean of D.
        beta2: β2 is the decay of v, the running mean of D².
        eps: The larger ε is, the less the step adapts.
        bias_correction: If true, m is divided by 1 − β1^t and v by 1 − β2^t in round t.
        initial_v: The second moment v starts from this value. Reddi et al. use ε².
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: After clipping, this multiple of the weights is added to the gradient.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.FedAdam(lr=0.1, server_lr=0.01)
        >>> result = fewsync.simulate(torch.nn.Linear(3, 3), clients, algorithm, rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Reddi et al., in the form of Hou et al., *FedAdamom: Adaptive Momentum for Improved
        Generalization in Federated Optimization*, CVPR 2026.
    """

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
    """Runs FedAvg with Yogi on the server (Reddi et al.).

    FedYogi is FedAdam with a second moment v that falls slowly when the updates shrink.

    Below, x is the server's model, y is a worker's copy of x, and g is the worker's gradient:

        each step    y −= lr·g
        each round   D = mean(y − x)
                     m = β1·m + (1−β1)·D
                     v −= (1−β2)·D²·sign(v − D²)
                     x += η·m / (√v + ε)

    Args:
        lr: The workers take their local steps at this learning rate.
        server_lr: η is the server's learning rate.
        beta1: β1 is the decay of m, the running mean of D.
        beta2: β2 sets how fast v moves towards D², which is by (1−β2)·D² in each round.
        eps: The larger ε is, the less the step adapts.
        bias_correction: If true, m is divided by 1 − β1^t and v by 1 − β2^t in round t.
        initial_v: The second moment v starts from this value. Reddi et al. use ε².
        clip_value: Each coordinate of a gradient is clamped to ± this value.
        clip_norm: After clamping, a gradient is scaled down to at most this norm, taken over the
            whole model.
        weight_decay: After clipping, this multiple of the weights is added to the gradient.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> algorithm = fewsync.FedYogi(lr=0.1, server_lr=0.01)
        >>> result = fewsync.simulate(torch.nn.Linear(3, 3), clients, algorithm, rounds=5)
        >>> result.history[-1]["train_loss"] < result.history[0]["train_loss"]
        True

    References:
        Reddi et al., in the form of Hou et al., *FedAdamom: Adaptive Momentum for Improved
        Generalization in Federated Optimization*, CVPR 2026.
    """

    def server_rule(self) -> rules.Rule:
        return self._configured(rules.Yogi)
