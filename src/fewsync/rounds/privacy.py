"""The settings of differential privacy, its random draws, and the server's noise for clients."""

import math
import ssl
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Literal, TypeAlias

import torch
from torch import Tensor

from fewsync.algorithms.interface import Round
from fewsync.algorithms.local_steps import LocalSteps
from fewsync.core.buffers import buffer_of
from fewsync.core.errors import InputError
from fewsync.core.settings import NonNegative, Positive, Range, Settings
from fewsync.core.state import under
from fewsync.rounds.accounting import Accountant, accountant, multiplier_for
from fewsync.rounds.aggregate import Update
from fewsync.rounds.client import stand_in_update
from fewsync.rounds.personal import as_given
from fewsync.rounds.server import Server

Noise: TypeAlias = Callable[[Tensor], Tensor]
"""A function that returns standard normal noise with a tensor's shape, dtype and device."""

NOT_PRIVATE = "not private"
"""The label beside every ε of a run with `Privacy(repeatable=True)`."""

PER_EXAMPLE = 'Privacy(unit="example")'
"""How messages name DP-SGD."""

REPEATABLE_WARNING = (
    f"fewsync: this run is {NOT_PRIVATE}: with repeatable=True, whoever knows the seed can "
    "subtract its noise."
)

_CHUNK = 1 << 16
"""Noise is drawn this many values at a time, so that its float64 temporaries stay in the cache."""
_QUANTILE, _CLIP_RATE, _COHORT_PER_DEVIATION = 0.5, 0.2, 20


@dataclass(frozen=True)
class Privacy(Settings):
    """The settings of differential privacy, which protects each client or each example.

    Pass this as `privacy=`. With ``unit="client"``, the server's models of all rounds, taken
    together, are (ε, δ)-differentially private for adding or removing one client with all its data.
    The server is trusted, and the number of clients is public. With m for `clients_per_round`, a
    round works like this:

        each client joins independently, with probability m / clients
        its whole upload, as one vector and after any compression, is scaled down to norm C
        the server steps on (the sum + N(0, z²C²)) / m

    Clients count equally. A client that drops out, or whose update is not finite, counts as zero. A
    round that no client joins still adds noise.

    With ``unit="example"``, each client runs DP-SGD, and all its updates, taken together, are (ε,
    δ)-differentially private for adding or removing one of its examples. The server need not be
    trusted. Each client's number of examples n is public. With B for `batch_size`, every gradient
    that the algorithm asks for is computed like this:

        each example joins a new batch independently, with probability B / n
        each example's own gradient is scaled down to norm C
        the algorithm gets (the sum + N(0, z²C²)) / B

    Clients count equally, and report no loss. Each has its own ε, and the history has the largest.

    The history's `epsilon` is the total spent so far, including rounds before a resume. It comes
    from the privacy loss distribution (PLD) accountant of Google's `dp-accounting`, which the
    `privacy` extra installs. The accountant computes the last round's ε directly. Earlier rounds'
    values are interpolated, and are accurate to about four digits.

    The noise, and the cohorts or the batches that it protects, come from the system's entropy and
    are never stored, so two runs with the same `seed` give different models.

    With ``unit="client"``, a round in which no client's update is finite still adds noise and
    steps. After five such rounds in a row, not counting rounds that nobody joined, the run stops
    with an error. The decision to stop uses no noise, and no model depends on it. It reveals only
    that every client of those rounds diverged, so a few clients among many can almost never cause
    it.

    Args:
        clip: C is the largest norm that an upload, or one example's gradient, may have. With
            `adaptive`, this is the initial value of C.
        noise_multiplier: z is the standard deviation of the noise divided by C. If z is under 0.01,
            ε is reported as infinity.
        epsilon: Give this instead of `noise_multiplier` to have z chosen so that the last round
            reaches this ε. z then stays fixed, so extending the run past this ε is refused, and a
            comparison's shorter trials use the same z. With ``unit="example"``, each client gets
            the z with which it would reach this ε if it trained in every round.
        delta: δ should be well below 1 / the number of clients, or of examples, that ε protects.
        adaptive: If true, C follows the median norm of the uploads, at no extra cost in ε, and the
            history records C as `clip`. This needs more than 10·z clients a round, and
            ``unit="client"``.
        repeatable: If true, the run draws its noise, cohorts and batches from `seed`, so that
            others can repeat a study. Whoever knows the seed can subtract the noise, so the run's ε
            is labelled "not private". On Flower, the seed is 0.
        unit: ε protects each "client" with all its data, or each "example", such as one patient's
            row in a hospital's table.

    Raises:
        InputError: Unless exactly one of `noise_multiplier` and `epsilon` is given.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.eye(3), torch.arange(3))] * 4
        >>> privacy = fewsync.Privacy(clip=1.0, noise_multiplier=5.0, delta=1e-5)
        >>> model = torch.nn.Linear(3, 3)
        >>> result = fewsync.simulate(model, clients, fewsync.FedAvg(), rounds=25, privacy=privacy)
        >>> round(result.history[-1]["epsilon"], 2)
        4.38

    References:
        McMahan et al., arXiv 1710.06963.

        Andrew et al., arXiv 1905.03871, for adaptive clipping.

        Abadi et al., arXiv 1607.00133, for DP-SGD.
    """

    clip: Positive = 1.0
    noise_multiplier: NonNegative | None = None
    epsilon: Positive | None = None
    delta: Annotated[float, Range(1e-12, 1, "[)")] = 1e-5
    adaptive: bool = False
    repeatable: bool = False
    unit: Literal["client", "example"] = "client"

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.noise_multiplier is None) == (self.epsilon is None):
            raise InputError("Privacy needs either a noise_multiplier or an epsilon, and not both.")
        if self.adaptive and self.unit == "example":
            raise InputError(f"{PER_EXAMPLE} has a fixed clip, so leave out adaptive.")

    def multiplier(self, rate: float, releases: int) -> float:
        """Returns z for this many noised sums, which a unit joins with probability `rate`."""
        if self.noise_multiplier is not None:
            return self.noise_multiplier
        return multiplier_for(self.epsilon, rate, releases, self.delta)


@dataclass(frozen=True)
class Mechanism:
    """The server's side of privacy, which adds noise to sums from `Total.add_clipped`."""

    privacy: Privacy
    multiplier: float
    rate: float
    cohort: float
    """The expected size of a cohort. Dividing by the true size would reveal who took part."""

    def __post_init__(self) -> None:
        least = _COHORT_PER_DEVIATION / 2 * self.multiplier
        if self.privacy.adaptive and self.cohort <= least:
            raise InputError(
                f"Adaptive clipping at a noise multiplier of {self.multiplier:g} needs more than "
                f"{least:g} clients a round, not {self.cohort:g}. Take more, or a fixed clip."
            )
        self.accountant.epsilon(1)  # Fail before the run starts if `dp-accounting` is missing.

    @property
    def accountant(self) -> Accountant:
        return accountant(self.rate, self.multiplier, self.privacy.delta)

    def check_budget(self, rounds: int, done: int, repeated: int = 0) -> None:
        """Raises an `InputError` if a total of `rounds` rounds would exceed the target ε.

        `done` of those rounds are complete. A further `repeated` rounds spent privacy and were then
        undone by a crash, so they count too.
        """
        target, epsilon = self.privacy.epsilon, self.accountant.epsilon
        if repeated and target is not None and epsilon(rounds + repeated) > target:
            last = bisect_right(range(1, rounds + repeated), target, key=epsilon) - repeated
            raise InputError(
                f"A crash undid {repeated} of this run's rounds after their noise was drawn, so "
                f"they count towards epsilon, and {rounds} rounds would pass its target of "
                f"{target:g}. Resume it with rounds={max(last, done, 1)}, or start a new run. In a "
                "comparison, delete the unfinished runs without sharing them, and they start anew."
            )
        if target is not None and epsilon(rounds) > target:
            left = bisect_right(range(done + 1, rounds), target, key=epsilon)
            raise InputError(
                f"The noise was fixed when the run began, so {rounds} rounds would take epsilon to "
                f"{epsilon(rounds):.4g}, past its target of {target:g}. It has had {done}, and can "
                f"have {left} more. For a longer run, start a new one."
            )

    def release(
        self, sums: Update, within: Tensor | None, clip: float, noise: Noise
    ) -> tuple[Update, float]:
        """Returns the uploads' noised mean, computed in `sums`, and the next round's clip.

        `sums` and `within` are those of the round's `Total`.
        """
        for name, change in under("buffer", sums).items():
            if change.any():
                raise leaking_buffer(buffer_of(name))
        multiplier, next_clip = self.multiplier, clip
        if self.privacy.adaptive:
            deviation = self.cohort / _COHORT_PER_DEVIATION
            multiplier /= math.sqrt(1 - (multiplier / (2 * deviation)) ** 2)
            if within is None:  # An empty round has no count.
                within = next(iter(sums.values()), torch.empty(0)).new_zeros(1)
            count = within + deviation * noise(within)
            next_clip *= math.exp(-_CLIP_RATE * (count.item() / self.cohort + 0.5 - _QUANTILE))
        uploads = sorted(name for name in sums if name.startswith("upload/"))
        return {
            name: sums[name].add_(noise(sums[name]), alpha=multiplier * clip).div_(self.cohort)
            for name in uploads
        }, next_clip


def seeded_noise(seed: int) -> Noise:
    generator = torch.Generator().manual_seed(seed)
    return lambda like: torch.randn(like.shape, generator=generator, dtype=like.dtype).to(like)


def _system_uniform(count: int, device: torch.device | None = None) -> Tensor:
    """Draws float64 values in (0, 1), symmetric about ½, that nobody can predict or repeat.

    OpenSSL's cryptographic generator is seeded by the operating system. Unlike torch's and NumPy's
    generators, it does not reveal its state through its output. It is also far faster than
    `os.urandom`.
    """
    bits = torch.frombuffer(bytearray(ssl.RAND_bytes(8 * count)), dtype=torch.int64).to(device)
    return bits.bitwise_and_(2**52 - 1).double().add_(0.5).mul_(2.0**-52)


def system_noise(like: Tensor) -> Tensor:
    """Draws standard normal noise from the system's entropy."""
    noise = like.new_empty(like.shape)
    for part in noise.view(-1).split(_CHUNK) if noise.numel() else ():
        uniform = _system_uniform(len(part), like.device)
        part.copy_(uniform.mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2)))
    return noise


def poisson_sample(count: int, rate: float) -> list[int]:
    """Picks each index below `count` with probability `rate`, using the system's entropy."""
    if rate >= 1:
        return list(range(count))
    # Draw the geometric gaps between picks, so that the cost grows with the sample, not `count`.
    picked, last = list[int](), -1
    while last < count:
        skipped = _system_uniform(math.ceil(rate * count) + 1).log_().div_(math.log1p(-rate))
        places = last + (skipped.clamp_(max=count).long() + 1).cumsum(0)
        picked += places[places < count].tolist()
        last = int(places[-1])
    return picked


def leaking_buffer(name: str) -> InputError:
    """Returns the error for a buffer whose changes would reach the model without noise."""
    layer = name.rpartition(".")[0]
    return InputError(
        f"Training changes {name}, which would reach the model with no noise and void the privacy. "
        f'Keep it on the clients, with personal=["{f"{layer}.*" if layer else name}"], or use a '
        "layer with no running statistics, such as GroupNorm."
    )


def checked_privacy(privacy: object) -> Privacy | None:
    if privacy is None or isinstance(privacy, Privacy):
        return privacy
    raise InputError(f"privacy must be such as fewsync.Privacy(epsilon=2), not {privacy!r}.")


def check_private(server: Server, aggregator: object) -> None:
    """Refuses a setup that would void the privacy guarantee, or that the noise would break."""
    if aggregator is not None:
        raise InputError(
            "privacy and aggregator do not combine: the noise is sized for a sum, and one user "
            "can move a robust aggregator further than that."
        )
    asynchrony = server.algorithm.asynchrony
    if asynchrony is not None and asynchrony.concurrency is not None:
        raise InputError(
            "privacy needs synchronous rounds, since an asynchronous cohort is no independent "
            "sample. Leave concurrency out."
        )
    if "client" in server.algorithm.asks_for:
        raise InputError(
            f"{type(as_given(server.algorithm)).__name__} asks for worker.client, which privacy "
            "does not allow: removing one client would change the others' indices, and so could "
            "move the sum by more than the clip."
        )
    for name in _magnitudes(server):
        raise InputError(
            f"{type(as_given(server.algorithm)).__name__} averages {name!r}, a second moment or "
            "a count, which privacy's noise would drown, and could make negative. Use an algorithm "
            "that adapts on the server, such as FedAdam."
        )


def _magnitudes(server: Server) -> Iterable[str]:
    """Yields the names of upload entries that are positive whatever the gradient's sign."""
    algorithm = server.algorithm
    # Every period divides 0, so in round 0 a `LocalSteps` averages every entry that it ever does.
    averages = isinstance(as_given(algorithm), LocalSteps) and under("worker", server.state)
    for number in (1, 2, 0) if averages else (1, 2):
        round = Round(number, lr=1.0, layout=server.layout)
        broadcast = server.broadcast(round)
        up, down = (
            under("upload", stand_in_update(algorithm, broadcast, round, g)) for g in (1, -1)
        )
        # Largest first, so that a second moment is named before a count of steps.
        for name in sorted(up, key=lambda name: -up[name].numel()):
            if up[name].numel() and (up[name] > 0).all() and (down[name] > 0).all():
                yield name
