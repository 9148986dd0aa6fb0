"""The gradient that an algorithm gets under DP-SGD, and the models that DP-SGD refuses."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fewsync.adapters.batch import Batch
from fewsync.adapters.examples import Examples, TensorExamples
from fewsync.adapters.replica import Replica, Template
from fewsync.algorithms.interface import Algorithm
from fewsync.core.buffers import buffer_changes, buffer_of
from fewsync.core.errors import FewsyncError, InputError
from fewsync.core.seeding import derive
from fewsync.core.state import cloned
from fewsync.engines.engine import Augment, Task
from fewsync.engines.per_example import PerExample
from fewsync.rounds.dp_sgd import check_reads_only_gradients, reads_data
from fewsync.rounds.gradient import ModuleGradient
from fewsync.rounds.personal import as_given
from fewsync.rounds.privacy import PER_EXAMPLE

_COMPARED, _MAX_LOST = 4, 0.5
"""A loss is refused if this many examples' own gradients miss this share of their batch's."""


class PrivateGradient(ModuleGradient):
    """Computes the gradients of one client's round by DP-SGD, each on a new Poisson batch.

    The algorithm never sees a loss, a batch or a batch's size.
    """

    def __init__(
        self, algorithm: Algorithm, per_example: PerExample, replica: Replica, task: Task
    ) -> None:
        assert task.dp_sgd is not None
        assert task.dp_sgd.examples == task.examples.size
        check_reads_only_gradients(algorithm)
        _check_layers(replica.module)
        super().__init__(replica.module, replica.weights, self._fill_privately)
        self._algorithm, self._per_example, self._replica = algorithm, per_example, replica
        self._task, self._dp_sgd, self._is_open = task, task.dp_sgd, True

    @property
    def loss(self) -> Tensor:
        raise reads_data(self._algorithm, "reads gradient.loss")

    def close(self) -> int:
        """Returns the number of gradients that were taken, and allows no more."""
        self._is_open = False
        return self.calls

    def _fill_privately(self) -> None:
        dp_sgd, task, weights = self._dp_sgd, self._task, self._replica.weights
        if not self._is_open:
            raise reads_data(self._algorithm, "takes a gradient outside step")
        if not dp_sgd.affords(self.calls + 1):
            raise InputError(
                f"One more gradient would take {task.examples.name} past epsilon="
                f"{dp_sgd.privacy.epsilon:g}. Its noise was set for {dp_sgd.limit} gradients, and "
                f"{type(as_given(self._algorithm)).__name__} takes more than it did in a dry run "
                "of its first rounds. Give Privacy a noise_multiplier instead of an epsilon."
            )
        seed = derive(task.seed, self.calls) if dp_sgd.privacy.repeatable else secrets.randbits(64)
        with _unchanged(self._replica):
            total = self._per_example.clipped_sum(
                self._replica, task._replace(seed=seed), dp_sgd.batch(seed), dp_sgd.privacy.clip
            )
        views = weights.layout.split(dp_sgd.release(total, seed))
        for parameter, view in zip(weights.parameters, views, strict=True):
            parameter.grad = view


def check_takes_dp_sgd(
    template: Template, clients: Sequence[Examples], augment: Augment | None, device: torch.device
) -> None:
    """Raises `InputError` if DP-SGD cannot train this model on the data of these `clients`."""
    replica, examples = Replica(template, device), max(clients, key=lambda each: each.size)
    _check_layers(replica.module)
    tensors = examples.whole.tensors if isinstance(examples, TensorExamples) else []
    if any(len(tensor) != examples.size for tensor in tensors):
        raise InputError(
            f"The rows of {examples.name} form one graph, in which each example changes its "
            f"neighbours' gradients. {PER_EXAMPLE} needs examples that stand alone."
        )
    task = Task(0, 1.0, examples, 1, 0, {})
    try:
        with _unchanged(replica):
            PerExample(template, augment).clipped_sum(replica, task, [0], 1.0)
        # A model that holds Python state ran on a copy, whose buffers were not watched.
        batch, losses = task.load(torch.zeros(2).long(), 0, augment, device), []
        for _ in range(2):
            with _unchanged(replica), replica.acting(), template.randomness.of(0, 0, device):
                losses.append(replica.forward(batch.map(torch.clone))[1].detach())
    except FewsyncError:
        raise
    except Exception as error:
        raise InputError(
            f"{PER_EXAMPLE} runs the model and the loss on each example alone, and they fail on an "
            f"example of {examples.name}: {str(error).strip().rstrip('.')}."
        ) from error
    if not losses[0].allclose(losses[1], rtol=1e-4, equal_nan=True):
        raise InputError(
            "The model or the loss gives another result each time that it runs, because it keeps "
            f"something such as a counter or a running mean. Under {PER_EXAMPLE}, nothing may pass "
            "from one example to the next. Let a callback set that value between rounds."
        )
    del replica
    batch = task.load(torch.arange(min(examples.size, _COMPARED)), 0, augment, device)
    if _depends_on_others(Replica(template, device, training=False), batch):
        raise InputError(
            "The model or the loss compares the examples of a batch with one another, as a "
            f"contrastive or a Cox loss does. {PER_EXAMPLE} runs each example alone, and so would "
            "train on something else. Use a loss that is a mean of each example's own loss."
        )


def _depends_on_others(replica: Replica, batch: Batch) -> bool:
    """Returns whether the batch's gradient is far from any weighted sum of its examples' own.

    Privacy does not rest on this test, so it gives False wherever it cannot tell.
    """

    def gradient(rows: list[int]) -> Tensor:
        replica.weights.clear_gradients()
        replica.backward(batch.map(lambda x: x[rows]), nullcontext())
        return replica.weights.gradient()[0].clone()

    rows = list(range(batch.rows))
    if len(rows) < 2 or any(x.shape[:1] != (len(rows),) for x in batch.tensors):
        return False
    try:
        whole = gradient(rows)
        if not whole.allclose(gradient(rows), rtol=1e-3):  # The model is random even in eval mode.
            return False
        own = torch.stack([gradient([row, row]) for row in rows])
        shares = torch.linalg.pinv((own @ own.T).double(), rtol=1e-6) @ (own @ whole).double()
    except Exception:
        return False
    rounding = 0.01 * own.norm(dim=1).max()
    return bool((whole - shares.to(own) @ own).norm() > _MAX_LOST * whole.norm() + rounding)


def _check_layers(model: nn.Module) -> None:
    for name, layer in model.named_modules():
        described = f"The {type(layer).__name__} layer {name!r}"
        if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None):
            raise InputError(
                f"{described} takes statistics of whole batches, which {PER_EXAMPLE} cannot clip "
                "for each example. Use GroupNorm or LayerNorm, or keep a pretrained layer's "
                "statistics fixed by putting only that layer in eval mode."
            )
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            raise InputError(
                f"{described} has a max_norm, so it rescales the rows that the examples look up, "
                f"which the noise of {PER_EXAMPLE} would not cover. Leave out max_norm."
            )


@contextmanager
def _unchanged(replica: Replica) -> Iterator[None]:
    """Raises `InputError` if running the model in this block writes to a weight or a buffer."""
    weights = replica.weights
    weights.pull()  # Parameters that share memory may differ from `y` already.
    y, buffers = weights.y.clone(), cloned(replica.buffers())
    yield
    weights.pull()
    if replica.template.is_stateful:
        replica.take_reassigned()
    after, before = replica.buffers(), buffers
    if not weights.y.equal(y):
        after, before = after | weights.layout.views(weights.y), before | weights.layout.views(y)
    for name, change in buffer_changes(after, before).items():
        if change.any():
            raise InputError(
                f"The model's forward pass changes {buffer_of(name)}, which would then reveal the "
                f"examples without noise. Under {PER_EXAMPLE}, only gradients may change a model. "
                "Use a layer with no running statistics, such as GroupNorm."
            )
