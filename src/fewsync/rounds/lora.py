"""The rules by which a server combines LoRA's factors, and the steps of a client of lower rank."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

from fewsync.algorithms.interface import Algorithm, Gradient, Round, Worker
from fewsync.core.errors import InputError
from fewsync.core.layout import Layout
from fewsync.core.settings import Count, Settings, checked
from fewsync.core.state import State, prefixed

_RANK = "rank"
"""The entry of a client's memory that holds its rank."""
_NOISE_ULPS = 100
"""A singular value counts as zero if it is within this many rounding errors of the largest."""


@dataclass(frozen=True)
class LoRA(Settings):
    """Chooses how the server combines the LoRA factors of a `peft` model.

    A LoRA layer has the weight W₀ + s·B·A. Client i ends its round with the factors Bᵢ and Aᵢ, and
    has the share pᵢ of the cohort's weight. Without a rule, the server takes the means B̄ and Ā.
    Their product is not the mean of the clients' products, since it misses this term:

        E = Σᵢ pᵢ·(Bᵢ − B̄)(Aᵢ − Ā)

    The rules are:

        ffa     A stays frozen, and B is averaged.
        fedsa   A is averaged, and each client keeps its own B.
        fedex   A and B are averaged, and W₀ += s·E.
        flex    UΣVᵀ = Σᵢ pᵢ·sᵢ·BᵢAᵢ. Client i gets the first rᵢ columns of UΣ / sᵢ as its B, and
                the first rᵢ rows of Vᵀ as its A.

    Any other parameter that trains, such as a classifier in `modules_to_save`, is averaged as
    usual. The algorithm still chooses the workers' optimizer. Under "flex", that optimizer starts
    afresh in each round, because the factors that it has stepped are replaced.

    Args:
        rule: The rule is "ffa", "fedsa", "fedex" or "flex".
        ranks: Under "flex", this lists the rank rᵢ of each client. A client trains as if the
            model's `LoraConfig` had its rank, so sᵢ = alpha / rᵢ, or alpha / √rᵢ with rsLoRA. No
            rank may exceed the model's. By default, every client has the model's rank.

    Examples:
        >>> import peft, torch, fewsync
        >>> base = torch.nn.Sequential(torch.nn.Linear(8, 6))
        >>> model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["0"]))
        >>> clients = [(torch.randn(20, 8), torch.randint(6, (20,))) for _ in range(3)]
        >>> lora = fewsync.LoRA("flex", ranks=[1, 2, 4])
        >>> result = fewsync.simulate(model, clients, fewsync.FedAvg(), rounds=2, lora=lora)
        >>> result.history[-1]["bytes_up"] == (1 + 2 + 4) * (8 + 6) * 4
        True

    References:
        Sun et al., *Improving LoRA in Privacy-preserving Federated Learning*, ICLR 2024 (ffa).

        Guo et al., *Selective Aggregation for Low-Rank Adaptation in Federated Learning*, ICLR 2025
        (fedsa).

        Singhal et al., arXiv 2410.09432 (fedex).

        Bai et al., arXiv 2402.11505 (flex).
    """

    rule: Literal["ffa", "fedsa", "fedex", "flex"]
    _: KW_ONLY
    ranks: Sequence[int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ranks is None:
            return
        if self.rule != "flex":
            raise InputError(f'Only the rule "flex" takes ranks, and this is "{self.rule}".')
        ranks = self.ranks.tolist() if isinstance(self.ranks, Tensor) else self.ranks
        if not isinstance(ranks, Iterable) or isinstance(ranks, str | dict):
            raise InputError(f"ranks must list a rank for each client, not {self.ranks!r}.")
        vars(self)["ranks"] = tuple(checked("A client's rank", rank, Count) for rank in ranks)

    @property
    def multiplies(self) -> bool:
        """Whether the server multiplies each client's factors, and so needs every upload."""
        return self.rule in ("fedex", "flex")


def mean_product(shares: Tensor, b: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    """Returns two thin matrices whose product is Σᵢ shares[i]·b[i]·a[i].

    `b` is ``[clients, outputs, rank]``, and `a` is ``[clients, rank, inputs]``.
    """
    return (b * shares.view(-1, 1, 1)).transpose(0, 1).flatten(1), a.flatten(0, 1)


def best_factors(left: Tensor, right: Tensor, last_a: Tensor) -> tuple[Tensor, Tensor]:
    """Returns B = UΣ and A = Vᵀ from the SVD of ``left @ right``, cut to the rank of `last_a`.

    The product is never formed. With left = QR, it has the same Σ and V as ``R @ right``.

    An SVD leaves two things to rounding, which are decided here so that all engines agree. Each row
    of A has its largest entry positive. If the product has too low a rank to fill A, the remaining
    rows are those of `last_a`, made orthogonal to the others. A row of zeros would never train.
    """
    rank, noise = len(last_a), _NOISE_ULPS * torch.finfo(left.dtype).eps
    left, right = left.double(), right.double()
    small = torch.linalg.qr(left, mode="r").R @ right
    _, values, rows = torch.linalg.svd(small, full_matrices=False)
    found = int((values[:rank] > noise * values[0]).sum())
    rows = torch.linalg.qr(torch.cat([rows[:found], last_a[found:].double()]).T).Q.T
    a = right.new_zeros(last_a.shape)  # It may have more rows than there are dimensions.
    a[: len(rows)] = rows * rows.gather(1, rows.abs().argmax(1, keepdim=True)).sign()
    return (left @ (right @ a.T)).to(last_a), a.to(last_a)


@dataclass(frozen=True, kw_only=True, repr=False)
class RankLimited(Algorithm):
    """Wraps the algorithm `inner` so that each client trains LoRA factors of its own rank.

    All clients share one model, whose rank is the largest. A client's factors are padded with
    zeros, which get no gradient. Its scale sᵢ is larger than the model's s, so the model runs on
    B·sᵢ/s. The client thus takes exactly the steps that it would take on a model of its own rank.
    """

    inner: Algorithm
    components: Tensor
    """For each weight, its row in an A or its column in a B. It is −1 for any other weight."""
    ranks_of_b: Tensor
    """For each weight in a B, the rank of its layer. It is 0 for any other weight."""
    rank_power: float

    def __post_init__(self) -> None:
        for hook in ("step_limit", "packings", "describe", "asks_for"):
            vars(self)[hook] = getattr(self.inner, hook)

    def __repr__(self) -> str:
        return repr(self.inner)

    def with_layout(self, layout: Layout) -> Self:
        return replace(self, inner=self.inner.with_layout(layout))

    def mask_and_scale(self, rank: Tensor) -> tuple[Tensor, Tensor]:
        """Returns which weights a client of this `rank` has, and sᵢ/s for those in a B, else 1."""
        components, ranks = self.components.to(rank.device), self.ranks_of_b.to(rank.device)
        return components < rank, (ranks / rank).clamp(min=1) ** self.rank_power

    def init_memory(self, x: Tensor) -> State:
        """Returns the memory of a client of full rank. `first_state` gives a client its own."""
        return {_RANK: x.new_full([1], len(x))}

    def start(self, y: Tensor, x: Tensor, received: State, memory: State, round: Round) -> Worker:
        mask, scale = self.mask_and_scale(rank := memory.pop(_RANK))
        worker = self.inner.start(y, x * mask / scale, received, memory, round)
        worker.memory[_RANK] = rank
        return worker

    def step(self, worker: Worker, gradient: Gradient) -> None:
        mask, scale = self.mask_and_scale(worker.memory[_RANK])
        self.inner.step(worker, _ScaledGradient(gradient, mask * scale))

    def finish(self, worker: Worker) -> State:
        return self.inner.finish(worker)

    def apply(self, x: Tensor, state: State, mean: State, round: Round) -> None:
        self.inner.apply(x, state, mean, round)

    def client_weights(self, x: Tensor, memory: State) -> Tensor:
        return x * self.mask_and_scale(memory[_RANK])[0]


class _ScaledGradient(Gradient):
    """The gradient of y ↦ loss(factor·y), by the chain rule."""

    def __init__(self, gradient: Gradient, factor: Tensor) -> None:
        self._gradient, self._factor = gradient, factor

    def __call__(self, at: Tensor) -> Tensor:
        return self._gradient(at * self._factor).mul_(self._factor)

    @property
    def loss(self) -> Tensor:
        return self._gradient.loss


def first_state(algorithm: Algorithm, x: Tensor, rank: int) -> State:
    """Returns the state of a client of this `rank` that has not trained yet."""
    return prefixed("memory", algorithm.init_memory(x) | {_RANK: x.new_tensor([rank])})
