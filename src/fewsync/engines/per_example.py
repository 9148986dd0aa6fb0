"""Computes each example's own gradient, and sums those gradients after clipping them.

Each example is loaded, augmented and run as a batch by itself. No padding, mixing or statistic can
then let one example change another's gradient, whatever the model and the loss do.
"""

import logging
import math
import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from fewsync.adapters.batch import Batch, moved
from fewsync.adapters.examples import TensorExamples
from fewsync.adapters.randomness import Dropout, Randomness, is_kept
from fewsync.adapters.replica import Replica, Template
from fewsync.core.buffers import set_buffers
from fewsync.core.seeding import derive_each
from fewsync.core.torch_internals import announced_tracing
from fewsync.engines.engine import Augment, Task

logger = logging.getLogger("fewsync")

_CHUNK_BYTES = {"cpu": 32 << 20, "cuda": 1 << 30}
"""The most memory for the gradients and activations of the examples that run together."""
_MAX_CHUNK, _MAX_COPIES = 1024, 2
_NORM_BLOCK = 1 << 20
"""A float32 norm of more values than this can come out too small, and so clip too little."""


class _Example(NamedTuple):
    batch: Batch
    seed: int
    """The seed of the model's random draws on this example."""


class _ClassWeights(TorchFunctionMode):
    """Keeps the class weights of a cross-entropy in force on an example that has one label.

    torch divides by the sum of the batch's weights, which would cancel that example's weight.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (F.cross_entropy, F.nll_loss) and kwargs["weight"] is not None:
            labels = args[1]
            is_one_label = labels.numel() <= _MAX_COPIES and not labels.is_floating_point()
            if is_one_label and kwargs["reduction"] == "mean":
                return func(*args, **kwargs | {"reduction": "sum"}) / labels.numel()
        return func(*args, **kwargs)


class _OwnHiddenStates(TorchFunctionMode):
    """Gives each example under `vmap` its own first hidden state, which a GRU adds to in place."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.gru, torch.gru_cell) and args[1].is_floating_point():
            args = args[0], args[1] + args[0].new_zeros(()), *args[2:]
        return func(*args, **kwargs or {})


class _Loss(nn.Module):
    """A replica's model and loss as one module, so that `functional_call` reaches both."""

    def __init__(self, replica: Replica) -> None:
        super().__init__()
        self.model, self._replica = replica.module, replica

    def forward(self, batch: Batch) -> Tensor:
        return self._replica.forward(batch)[1]


class PerExample:
    """Sums the clipped gradients of a job's examples. One instance serves all its threads.

    Examples of one shape run together under `torch.func.vmap`, once a trial has shown that this
    gives the gradients of `backward`. Otherwise they run one at a time.
    """

    def __init__(self, template: Template, augment: Augment | None) -> None:
        self._template, self._augment = template, augment
        self._copies: int | None = None
        """How many times an example appears in its own batch."""
        self.vectorises = False if template.randomness is Randomness.GLOBAL else None
        """Whether `vmap` runs the model, or None before the trial."""
        self._twins = WeakKeyDictionary[Replica, Replica]()
        """The copy of each replica that `vmap` runs, since it leaves its own tensors in an LSTM."""
        self._has_warned = False

    def clipped_sum(
        self, replica: Replica, task: Task, indices: Sequence[int], clip: float
    ) -> Tensor:
        """Returns the sum of the examples' gradients, each scaled to a norm of at most `clip`.

        The gradients are taken at the replica's weights, and `task.seed` fixes the random draws. A
        gradient that is not finite counts as zero, since a failed update would reveal its example.
        """
        total = torch.zeros_like(replica.weights.y)
        sums = replica.weights.layout.split(total)
        each = total.nbytes + self._template.activation_bytes + self._template.score_bytes
        size = min(max(1, _CHUNK_BYTES[replica.device.type] // each), _MAX_CHUNK)
        for start in range(0, len(indices), size):
            alike: dict[Hashable, list[_Example]] = {}
            for example in self._load(replica, task, indices[start : start + size]):
                alike.setdefault(example.batch.form, []).append(example)
            for examples in alike.values():
                for gradients in self._gradients(replica, examples):
                    if not _add_clipped(sums, gradients, clip):
                        self._warn(task)
        return total

    def _load(self, replica: Replica, task: Task, indices: Sequence[int]) -> list[_Example]:
        if self._copies is None:
            self._copies = self._copies_needed(replica, task, indices[0])
        augment, copies, device = self._augment, self._copies, replica.device
        rows, data = torch.tensor(indices)[:, None].expand(-1, copies), task.examples
        whole = data.whole if isinstance(data, TensorExamples) and augment is None else None
        if whole is not None and all(x.layout == torch.strided for x in whole.tensors):
            whole = whole.map(lambda x: x[moved(rows, x.device)]).to(device)
            batches = list(map(whole.holding, zip(*whole.tensors, strict=True)))
        else:
            batches = [task.load(r, i, augment, device) for i, r in zip(indices, rows, strict=True)]
        return list(map(_Example, batches, derive_each(task.seed, indices)))

    def _copies_needed(self, replica: Replica, task: Task, index: int) -> int:
        """Returns 2 if the model fails on a batch of one, as it does if it calls `squeeze()`.

        The mean loss of two copies of an example is that example's loss.
        """
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", "Using a target size")
                batch = task.load(torch.tensor([index]), index, self._augment, replica.device)
                _by_backward(_copy_of(replica), _Example(batch, 0))
        except Exception:  # If the cause is another, two copies will raise it again.
            return _MAX_COPIES
        return 1

    def _gradients(self, replica: Replica, examples: list[_Example]) -> Iterator[list[Tensor]]:
        """Yields the gradients of some examples at a time, as ``[examples, *shape]`` by weight."""
        # Python values could carry one example into the next, so each pass then has a new copy.
        is_stateful = self._template.is_stateful
        if len(examples) > 1 and self.vectorises is None:
            self.vectorises = _vmap_agrees(replica, examples[:2])
        if len(examples) > 1 and self.vectorises:
            twin = None if is_stateful else self._twins.get(replica)
            self._twins[replica] = twin = _copy_of(replica, twin)
            try:
                gradients = _by_vmap(twin, examples)
            except Exception:  # `backward` either takes these examples, or raises a clearer error.
                self.vectorises = False
            else:
                yield gradients
                return
        for example in examples:
            yield _by_backward(_copy_of(replica) if is_stateful else replica, example)

    def _warn(self, task: Task) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "fewsync: an example of %s has a gradient that is NaN or infinite. Every such "
                "gradient counts as zero. Look for NaN in the data, or lower lr.",
                task.examples.name,
            )


def _copy_of(replica: Replica, into: Replica | None = None) -> Replica:
    copy = into or Replica(replica.template, replica.device)
    copy.load(replica.weights.y, replica.buffers())
    return copy


def _halves(seeds: Sequence[int], device: torch.device) -> Tensor:
    return moved(torch.from_numpy(np.array(seeds, np.uint64).view(np.int32)).view(-1, 2), device)


def _dropout(replica: Replica, halves: Tensor) -> AbstractContextManager[Any]:
    """Returns the context that draws an example's masks from the `halves` of its seed."""

    def mask(number: int, shape: Sequence[int], keep: float, like: Tensor) -> Tensor:
        counters = torch.arange(math.prod(shape), dtype=torch.int32, device=like.device)
        kept: Tensor = is_kept(counters, halves[0], halves[1], number, keep)
        return kept.to(like.dtype).view(*shape) / keep

    return Dropout(mask) if replica.template.randomness is Randomness.DROPOUT else nullcontext()


def _by_backward(replica: Replica, example: _Example) -> list[Tensor]:
    randomness, device = replica.template.randomness, replica.device
    if randomness is Randomness.GLOBAL:
        draws = randomness.of(example.seed, 0, device)
    else:
        draws = _dropout(replica, _halves([example.seed], device)[0])
    replica.weights.clear_gradients()
    with _ClassWeights():
        replica.backward(example.batch.map(torch.clone), draws)
    set_buffers(replica.module, replica.local_buffers)
    return [
        (torch.zeros_like(p) if p.grad is None else p.grad.detach().to_dense())[None]
        for p in replica.weights.parameters
    ]


def _by_vmap(replica: Replica, examples: Sequence[_Example]) -> list[Tensor]:
    module, first, weights = _Loss(replica), examples[0].batch, replica.weights
    names = [f"model.{name}" for name in weights.layout.names]

    def loss(parameters: list[Tensor], tensors: list[Tensor], halves: Tensor) -> Tensor:
        # Naming the buffers makes `functional_call` undo any assignment to them.
        held = dict(module.named_buffers()) | dict(zip(names, parameters, strict=True))
        batch = first.holding(tensors).map(torch.clone)  # A model may change its input in place.
        with _ClassWeights(), _OwnHiddenStates(), _dropout(replica, halves):
            value: Tensor = torch.func.functional_call(module, held, (batch,))
        return value

    stacks = [torch.stack(each) for each in zip(*(e.batch.tensors for e in examples), strict=True)]
    halves = _halves([example.seed for example in examples], replica.device)
    each = torch.func.vmap(torch.func.grad_and_value(loss), (None, 0, 0))
    # `vmap` has no rule for fused attention, and warns whenever it must loop within an operation.
    with (
        replica.acting(),
        announced_tracing(),  # Its lock also keeps threads from mixing up the next two settings.
        sdpa_kernel(SDPBackend.MATH),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "There is a performance drop")
        gradients, losses = each([p.detach() for p in weights.parameters], stacks, halves)
    if losses.requires_grad:
        raise RuntimeError("The model reaches a parameter that functional_call cannot replace.")
    return list(gradients)


def _vmap_agrees(replica: Replica, examples: Sequence[_Example]) -> bool:
    """Returns whether `vmap` runs the model, and gives the gradients that `backward` gives."""
    singles = [_by_backward(_copy_of(replica), example) for example in examples]
    try:
        together = _by_vmap(_copy_of(replica), examples)
    except Exception:
        return False
    expected = [torch.cat(each).nan_to_num_(0, 0, 0) for each in zip(*singles, strict=True)]
    errors = [a.nan_to_num(0, 0, 0) - b for a, b in zip(together, expected, strict=True)]
    tolerance = 5e-2 if replica.template.autocast else 1e-3
    return bool((_norms(errors) <= tolerance * _norms(expected)).all())


def _norms(gradients: Sequence[Tensor]) -> Tensor:
    """Returns the norm of each example's whole gradient."""
    blocks = (b for each in gradients for b in each.reshape(len(each), -1).split(_NORM_BLOCK, 1))
    norms = torch.stack([torch.linalg.vector_norm(block, dim=1) for block in blocks])
    whole: Tensor = torch.linalg.vector_norm(norms, dim=0)
    return whole


def _add_clipped(sums: Sequence[Tensor], gradients: Sequence[Tensor], clip: float) -> bool:
    """Adds the examples' clipped `gradients` to `sums`, and returns whether all were finite."""
    norms = _norms(gradients)
    if not (all_finite := bool((is_finite := norms.isfinite()).all())):
        norms, gradients = norms[is_finite], [each[is_finite] for each in gradients]
    factors = (clip / norms).clamp_(max=1)
    for total, each in zip(sums, gradients, strict=True):
        total.view(-1).addmv_(each.reshape(len(each), total.numel()).T, factors)
    return all_finite
