"""Checks that the model, the loss and the data fit together, made before any training."""

import logging
from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor, nn

from fewsync.adapters.batch import Batch
from fewsync.adapters.copying import Redirection
from fewsync.adapters.examples import Examples, TensorExamples
from fewsync.adapters.labels import Classification, LabelWatch
from fewsync.adapters.objective import Loss
from fewsync.adapters.python_state import PythonState
from fewsync.adapters.replica import Replica
from fewsync.core.buffers import buffer_changes, buffer_of
from fewsync.core.errors import InputError
from fewsync.core.layout import trainable_parameters
from fewsync.core.memory import free_bytes
from fewsync.core.ranks import local_gpu
from fewsync.core.state import cloned
from fewsync.rounds.privacy import leaking_buffer
from fewsync.simulation.options import Options

logger = logging.getLogger("fewsync")
memory_logger = logger.getChild("memory")

_SAMPLE = 3


def checked_device(device: str | torch.device) -> torch.device:
    """Returns `device` as the CPU or a numbered GPU. Raises `InputError` if it is unavailable."""
    try:
        device = torch.device(device)
    except RuntimeError as error:
        raise InputError(f"Unknown device {device!r}. Use cpu, cuda or cuda:N.") from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise InputError(f"The simulator runs on cpu or cuda, not on {device}.")
    if (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"There is no device {device}: torch sees {torch.cuda.device_count()} CUDA devices."
        )
    return torch.device(
        "cuda", torch.cuda.current_device() if device.index is None else device.index
    )


def devices_for(
    model: nn.Module, asked: str | torch.device | None, options: Options
) -> list[torch.device]:
    """Returns the CPU, or the GPUs that share the clients. The first device holds the server."""
    if asked is None:
        asked = next(iter(trainable_parameters(model).values())).device
    elif str(asked) == "cuda" and local_gpu() is not None:
        asked = f"cuda:{local_gpu()}"
    first = checked_device(asked)
    if first.type == "cpu" or options.workers == "auto":
        return [first]
    return [checked_device(f"cuda:{first.index + n}") for n in range(options.workers)]


class Fit:
    """Checks that the model and the loss run on a batch of each kind of data.

    `steps` gives the number of local steps in a round, for each set that is trained on.
    """

    def __init__(self, replica: Replica, options: Options, steps: Mapping[Examples, int]) -> None:
        self._replica, self._options, self._steps = replica, options, steps
        self.classification: Classification | None = None
        """How the loss uses the targets, if they are class labels."""

    def check(self, data: Sequence[Examples]) -> Batch:
        """Raises `InputError` if the model or the loss fails on `data`.

        Otherwise, returns a small batch from the largest set, which the model is known to accept.
        """
        kinds: dict[Hashable, list[Examples]] = {}
        for examples in data:
            kinds.setdefault(examples.kind, []).append(examples)
        samples = {}
        for group in kinds.values():
            largest = max(group, key=lambda examples: examples.size)
            is_graph = isinstance(largest, TensorExamples) and largest.is_one_graph
            count = largest.size if is_graph else min(largest.batch_size, _SAMPLE)
            try:
                self._run(largest, count, group)
            except InputError:  # The model may take only full batches.
                self._run(largest, count := largest.batch_size, group)
            samples[largest] = count
            # BatchNorm refuses a batch of one, which may first come up hours into a run.
            if alone := next(filter(self._ends_on_one, group), None):
                self._run(alone, 1, [], " If it cannot take one example, pass drop_last=True.")
        largest = max(samples, key=lambda examples: examples.size)
        return self._sample(largest, samples[largest])

    def _ends_on_one(self, examples: Examples) -> bool:
        is_reached = self._steps.get(examples, 0) >= examples.batches
        last = examples.size - (examples.batches - 1) * examples.batch_size
        return self._replica.module.training and is_reached and last == 1

    def _sample(self, examples: Examples, count: int) -> Batch:
        """Returns `count` examples as the model would get them, repeating some if needed."""
        indices = torch.arange(count) % examples.size
        batch, augment = examples.take(indices, 0).to(self._replica.device), self._options.augment
        if augment is not None and self._replica.module.training:
            inputs, targets = batch.pair()
            inputs = augment(inputs, torch.Generator().manual_seed(0))
            batch = Batch.of(inputs, targets, batch.target_key)
        return batch.map(lambda x: x.nan_to_num(0, 0, 0) if x.is_floating_point() else x)

    def _run(self, examples: Examples, count: int, group: list[Examples], advice: str = "") -> None:
        described = f"{examples.name} (a batch of {count})"

        def check_labels(call: Classification) -> None:
            targets = batch.pair()[1]
            is_default = self._replica.template.objective.is_default
            if is_default and call.is_on(targets) and targets.equal(given):
                for tensors in (each for each in group if isinstance(each, TensorExamples)):
                    call.check_probabilities(tensors.whole.tensors[-1])
            is_hard = isinstance(targets, Tensor) and not targets.is_floating_point()
            if is_hard and call.classes > 1 and call.is_on(targets) and targets.equal(given):
                self.classification = call._replace(scores=call.scores.detach())
                for each in group:
                    each.check_labels(self.classification)

        try:
            batch = self._sample(examples, count)
            described = f"a batch of {examples.name} ({batch.describe()})"
            given = batch.tensors[-1].clone()
            with self._replica.acting(), LabelWatch(check_labels):
                self._replica.forward(batch)
        except InputError:
            raise
        except Exception as error:
            cause = str(error).strip().rstrip(".")
            raise InputError(f"The model and loss fail on {described}: {cause}.{advice}") from error


def warn_of_untrained_loss(model: nn.Module, loss: Loss) -> None:
    """Warns if the loss has parameters that will not train, because the model lacks them."""
    own = set(model.parameters())
    parameters = loss.named_parameters() if isinstance(loss, nn.Module) else ()
    if names := [name for name, p in parameters if p.requires_grad and p not in own]:
        logger.warning(
            "fewsync: the loss's own parameter %s is not trained. To train it, make the loss a "
            "part of the model, as in model.criterion = loss.",
            names[0],
        )


def warn_of_ties_to_original(original: nn.Module, copy: nn.Module) -> None:
    """Warns if a hook or a function in the copy still refers to the user's original model.

    Training redirects such references to the copy, but the model that the user gets back cannot.
    """
    if Redirection(original, copy).is_needed_by(PythonState(copy)):
        logger.warning(
            "fewsync: a hook or a function in the model refers to your own model, as through a "
            "global. Training allows for that, but result.model and a callback's model do not. "
            "To use the result, call model.load_state_dict(result.model.state_dict())."
        )


def check_client_state(each: int, clients: int, saved: bool, device: torch.device) -> None:
    """Raises `InputError` unless `clients` clients can keep `each` bytes apiece in memory."""
    if not each:
        return
    free = free_bytes(device)
    needed = each * clients * (2 if saved else 1)
    if needed > free:
        raise InputError(
            f"Each client keeps {each / 1e6:,.2f} MB of state, so {clients:,} clients need "
            f"{needed / 1e9:,.1f} GB{', a checkpoint included' if saved else ''}, and "
            f"{free / 1e9:,.1f} GB is free. Use an algorithm whose clients keep no state, fewer "
            "clients, or more machines."
        )


def check_cohort_fits(
    holder: str, each: int, cohort: int, device: torch.device, says: bool
) -> None:
    """Raises `InputError` unless a cohort's updates, of `each` bytes, fit in memory twice.

    `holder` names what needs the updates and a working copy. With `says`, the size is also logged.
    """
    needed, free = 2 * each * cohort, free_bytes(device)
    size = f"{needed / 1e6:,.1f} MB" if needed < 1e9 else f"{needed / 1e9:,.1f} GB"
    line = f"{holder} holds a whole cohort in memory: about {size} for {cohort:,} updates"
    if needed > free:
        raise InputError(f"The {line}, and {free / 1e9:,.1f} GB is free. Lower clients_per_round.")
    if says:
        memory_logger.warning("fewsync: the %s.", line)


def check_no_buffer_leaks(replica: Replica, batch: Batch, personal: frozenset[str]) -> None:
    """Raises an error if a forward pass changes a shared buffer, which a private run forbids.

    The server checks again in every round, in case a buffer changes only on some batches.
    """
    before = cloned(replica.buffers())
    with replica.acting():
        replica.forward(batch.map(torch.clone))
    for name, change in buffer_changes(replica.buffers(), before).items():
        if buffer_of(name) not in personal and change.any():
            raise leaking_buffer(buffer_of(name))
