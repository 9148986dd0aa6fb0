"""A trial of an engine on a few of the user's own examples, against the plain one."""

import warnings
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from fewsync.core.seeding import GeneratorStates, seed_globals
from fewsync.core.state import State
from fewsync.simulation.batches import Step, stack
from fewsync.simulation.engines.engine import Engine
from fewsync.simulation.engines.loop import LoopEngine
from fewsync.simulation.engines.randomness import DropoutMasks, Randomness
from fewsync.simulation.examples import Batch
from fewsync.simulation.replica import Replica


class Trial:
    """Two workers, each with its own weights and batch."""

    def __init__(
        self, replica: Replica, x: Tensor, buffers: State, batches: Sequence[Batch], coarse: bool
    ) -> None:
        self._replica, self._buffers = replica, buffers
        self._batches = [
            batch.holding([leaf.nan_to_num(0, 0, 0) for leaf in batch.leaves]) for batch in batches
        ]
        # The noise opens the paths that a zero initialisation would hide.
        noise = torch.randn(2, min(len(x), 9973), generator=torch.Generator().manual_seed(0))
        self._weights = noise.to(x).mul_(0.01).repeat(1, -(-len(x) // 9973))[:, : len(x)].add_(x)
        self._tolerance = 0.1 if coarse else 5e-4 if x.dtype == torch.float32 else 1e-8

    @cached_property
    def randomness(self) -> Randomness:
        device = self._replica.device
        seed_globals(0, device)
        generators = GeneratorStates(device)
        self._replica.bind(self._weights[0])
        self._replica.load_buffers(self._buffers)
        with DropoutMasks([0]) as masks, torch.no_grad(), self._replica.precision():
            inputs, targets = self._batches[0].pair()
            self._replica.loss(self._replica(inputs), self._replica.widen(targets))
        if generators.have_moved():
            return Randomness.GLOBAL
        if not masks.drawn:
            return Randomness.NONE
        # Activation checkpointing draws its masks again in `backward`, out of our reach.
        outcomes = []
        for seed in (1, 2):
            seed_globals(seed, device)
            outcomes.append(
                self._outcome(LoopEngine(self._replica, Randomness.DROPOUT), [0], self._batches)
            )
        return Randomness.DROPOUT if self._close(*outcomes) else Randomness.GLOBAL

    @cached_property
    def activation_bytes(self) -> int:
        """What the backward pass keeps for each example."""
        weights = self._weights.untyped_storage().data_ptr()
        frozen = {p.untyped_storage().data_ptr() for p in self._replica.module.parameters()}
        kept: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            if not tensor.is_sparse:
                kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        self._replica.bind(self._weights[0])
        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x), self._replica.precision():
            self._replica(self._batches[0].pair()[0])
        total = sum(size for place, size in kept.items() if place not in frozen | {weights})
        return total // len(self._batches[0])

    def objection(self, engine: Engine, padded: bool = False) -> str | None:
        """Why `engine` cannot stand in for the plain one, or None if it can."""
        batches = list(self._batches)
        if padded:
            batches[1] = batches[1].holding([leaf[:-1] for leaf in batches[1].leaves])
        workers = [0, 1] if engine.stacks else [0]
        plain = LoopEngine(self._replica, self.randomness)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "There is a performance drop")
                found = self._outcome(engine, workers, batches)
            for worker in workers:
                expected = self._outcome(plain, [worker], batches)
                if not self._close([part[worker] for part in found], [x[0] for x in expected]):
                    return "its gradient differs from the plain one"
        except Exception as error:
            return str(error).strip().split("\n")[0].split(". ")[0] or type(error).__name__
        return None

    def _outcome(
        self, engine: Engine, workers: list[int], batches: Sequence[Batch]
    ) -> list[Tensor]:
        """The gradient, the loss and the buffers, each with a row for a worker."""
        chosen = [batches[worker] for worker in workers]
        batch = stack(chosen) if engine.stacks else chosen[0]
        engine.begin(self._buffers, len(workers))
        engine.advance(Step(batch, [len(one) for one in chosen], workers, 0))
        gradient = engine(self._weights if engine.stacks else self._weights[workers[0]])
        parts = [gradient, engine.loss, *engine.buffers().values()]
        return [part.reshape(len(workers), part.numel() // len(workers)) for part in parts]

    def _close(self, found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
        for a, b in zip(found, expected, strict=True):
            dtype = torch.promote_types(b.dtype, self._weights.dtype)  # A buffer may be complex.
            a, b = (t.to(dtype).nan_to_num_(0, 0, 0) for t in (a, b))
            if not torch.dist(a, b) <= self._tolerance * (torch.linalg.vector_norm(b) + 1e-6):
                return False
        return True
