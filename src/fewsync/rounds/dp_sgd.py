"""One client's DP-SGD: its noise, its ε, and what it allows an algorithm to read.

Nothing here depends on any other client, so a real site and a simulated one spend the same.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from fewsync.algorithms.interface import Algorithm, Gradient, Round, adds_to_loss
from fewsync.core.errors import InputError
from fewsync.core.seeding import Purpose, derive, generator, preserved_generators
from fewsync.core.state import cloned
from fewsync.rounds.accounting import Accountant, accountant
from fewsync.rounds.client import Client
from fewsync.rounds.facts import facts_for, with_facts
from fewsync.rounds.personal import as_given
from fewsync.rounds.privacy import PER_EXAMPLE, Privacy, poisson_sample, seeded_noise, system_noise
from fewsync.rounds.server import Server

_DRY_ROUNDS = 12
"""The number of rounds in which `GradientCount` watches an algorithm."""


@dataclass(frozen=True)
class DPSGD:
    """One client's DP-SGD, and what the client has spent on it.

    Every gradient has a Poisson batch and noise of its own, even if a step takes several. The
    client's ε therefore depends only on the rate, the multiplier and the number of gradients.

    Make it with `planned`, and give it to the engine as `Task.dp_sgd`. After each round, pass the
    round's `Stat.GRADIENTS` to `after`, and store the result before the update leaves the client.
    The fields other than `privacy` are plain numbers, which are all that needs storing.
    """

    privacy: Privacy
    examples: int
    batch_size: int
    """The expected size of a batch, which is at most `examples`."""
    multiplier: float
    limit: int | None
    """The number of gradients that reaches the target ε, or None if there is no target."""
    taken: int = 0
    """The number of gradients so far, including those of rounds that a crash undid."""

    @classmethod
    def planned(cls, privacy: Privacy, examples: int, batch_size: int, gradients: int) -> Self:
        """Returns the DP-SGD of a client that takes at most this many `gradients` in the run."""
        batch_size = min(batch_size, examples)
        multiplier = privacy.multiplier(batch_size / examples, max(1, gradients))
        limit = None if privacy.epsilon is None else gradients
        return cls(privacy, examples, batch_size, multiplier, limit)

    @property
    def rate(self) -> float:
        """The probability that an example is in a batch."""
        return self.batch_size / self.examples

    @property
    def accountant(self) -> Accountant:
        return accountant(self.rate, self.multiplier, self.privacy.delta)

    def epsilon(self) -> float:
        """Returns the ε that the client has spent."""
        return self.accountant.epsilon(self.taken)

    def after(self, gradients: int) -> Self:
        """Returns this DP-SGD once the client has taken that many more `gradients`."""
        return replace(self, taken=self.taken + gradients)

    def affords(self, gradients: int) -> bool:
        """Returns whether that many more `gradients` keep the client within its target ε."""
        return self.limit is None or self.taken + gradients <= self.limit

    def batch(self, seed: int) -> list[int]:
        """Draws the indices of a Poisson batch. Only a repeatable run uses `seed`."""
        if not self.privacy.repeatable:
            return poisson_sample(self.examples, self.rate)
        rng = generator(seed, Purpose.SHUFFLE)
        size = rng.binomial(self.examples, self.rate)
        return sorted(rng.choice(self.examples, size, replace=False).tolist())

    def release(self, clipped_sum: Tensor, seed: int) -> Tensor:
        """Turns a batch's sum of clipped gradients into the private gradient, in place.

        It divides by the expected size of a batch, since the true size is a secret. Only a
        repeatable run uses `seed`.
        """
        is_seeded = self.privacy.repeatable
        noise = seeded_noise(derive(seed, Purpose.NOISE)) if is_seeded else system_noise
        deviation = self.multiplier * self.privacy.clip
        return clipped_sum.add_(noise(clipped_sum), alpha=deviation).div_(self.batch_size)


def reads_data(algorithm: Algorithm, how: str) -> InputError:
    """Returns the error for an algorithm that reads a client's data other than by gradients."""
    return InputError(
        f"{type(as_given(algorithm)).__name__} {how}, which no noise would cover. Under "
        f"{PER_EXAMPLE}, an algorithm may read a client's data only through its gradients."
    )


def check_reads_only_gradients(algorithm: Algorithm) -> None:
    """Refuses an algorithm that declares any other way of reading a client's data."""
    if adds_to_loss(algorithm):
        raise reads_data(algorithm, "runs the model on the batch in added_loss")
    for fact in algorithm.asks_for:
        if fact != "client":
            raise reads_data(algorithm, f"asks for worker.{fact}")


class _Counting(Gradient):
    """A dummy gradient that counts its calls."""

    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm, self.calls = algorithm, 0

    def __call__(self, at: Tensor) -> Tensor:
        self.calls += 1
        return torch.ones_like(at)

    @property
    def loss(self) -> Tensor:
        raise reads_data(self._algorithm, "reads gradient.loss")


class GradientCount:
    """Predicts how many gradients a client takes, by running the algorithm on dummy gradients.

    The prediction only sets the noise. ε counts the gradients that the client really takes, and a
    client stops with an error rather than pass its target.

    Raises:
        InputError: If the algorithm reads the data other than through its gradients.
    """

    def __init__(self, server: Server) -> None:
        check_reads_only_gradients(server.algorithm)
        self._server, self._known = server, dict[int, list[int]]()

    def __call__(self, steps: int, rounds: int, done: int = 0) -> int:
        """Returns the gradients of a client that takes `steps` steps in each round after `done`.

        Each round after the first few is assumed to take as many as the costliest of those.
        """
        if steps not in self._known:
            with preserved_generators(self._server.x.device):
                self._known[steps] = list(self._dry_run(steps))
        first = self._known[steps]
        return sum(first[done:rounds]) + max(first) * max(0, rounds - max(done, len(first)))

    def _dry_run(self, steps: int) -> Iterable[int]:
        server, algorithm, x = self._server, self._server.algorithm, self._server.x
        memory, y = cloned(algorithm.init_memory(x)), torch.empty_like(x)
        for number in range(1, _DRY_ROUNDS + 1):
            round = Round(number, algorithm.lr, algorithm.weight_decay, layout=server.layout)
            broadcast, gradient = server.broadcast(round), _Counting(algorithm)
            round = with_facts(round, facts_for(algorithm, x))
            client = Client.start(algorithm, broadcast, y, memory, round)
            for _ in range(min(steps, algorithm.step_limit(round) or steps)):
                client.step(gradient)
            client.finish(broadcast.buffers)
            memory = cloned(client.worker.memory)
            yield gradient.calls
