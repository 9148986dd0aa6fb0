"""Checks that the model, the loss and the data fit together, made before any training."""

import warnings
from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from fewsync.core.errors import InputError
from fewsync.simulation.engines.stacked_loss import IGNORED, is_cross_entropy
from fewsync.simulation.examples import Batch, Examples, TensorExamples
from fewsync.simulation.options import Options
from fewsync.simulation.replica import Replica

_SAMPLE = 3


def checked_device(device: str | torch.device) -> torch.device:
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


def sample_batch(
    examples: Examples, count: int, replica: Replica, options: Options, start: int = 0
) -> Batch:
    """`count` examples as the model would get them, going round again if there are too few."""
    batch = examples.take(torch.arange(start, start + count) % examples.size, 0).to(replica.device)
    if options.augment is None or not replica.module.training:
        return batch
    inputs, targets = batch.pair()
    return Batch.of(options.augment(inputs, torch.Generator().manual_seed(0)), targets)


def check_fit(replica: Replica, data: Mapping[str, Examples], options: Options) -> int:
    """Run the model on each kind of data, named by the keys. Returns a batch size that it takes."""
    kinds: dict[Hashable, list[str]] = {}
    for name, examples in data.items():
        kinds.setdefault(examples.signature, []).append(name)
    for names in kinds.values():
        group = {name: data[name] for name in names}
        size = options.batch_of(max(examples.size for examples in group.values()))
        try:
            _check_batch(replica, group, min(size, _SAMPLE), options)
            size = min(size, _SAMPLE)
        except InputError:  # The model may take only full batches.
            _check_batch(replica, group, size, options)
        for name, examples in group.items():
            # BatchNorm refuses a batch of one, which may first come up hours into a run.
            if (examples.size - 1) % options.batch_of(examples.size) == 0:
                _check_batch(replica, {name: examples}, 1, options)
                break
    return size


def _check_batch(
    replica: Replica, group: Mapping[str, Examples], count: int, options: Options
) -> None:
    name, examples = next(iter(group.items()))
    described = f"{name} (a batch of {count})"
    try:
        batch = sample_batch(examples, count, replica, options)
        shapes = ", ".join(f"{x.dtype} {list(x.shape)}" for x in batch.leaves)
        described = f"a batch of {name} ({shapes.replace('torch.', '')})"
        inputs, targets = batch.pair()
        with torch.no_grad(), replica.precision(), warnings.catch_warnings():
            # Losses only warn when they broadcast [N, 1] against [N], which is never meant.
            warnings.filterwarnings("error", "Using a target size")
            output = replica(inputs)
            if is_cross_entropy(replica.loss) and isinstance(output, Tensor) and output.dim() > 1:
                _check_labels(group, classes=output.shape[1])
            loss = replica.loss(output, replica.widen(targets))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The model and loss fail on {described}: {error}") from error
    if not isinstance(loss, Tensor) or loss.dim():
        raise InputError(
            "loss(output, target) must return one number, the batch's mean, as a tensor."
        )


def _check_labels(group: Mapping[str, Examples], classes: int) -> None:
    for name, examples in group.items():
        if isinstance(examples, TensorExamples):
            labels = examples.whole.leaves[-1]
            if labels.is_floating_point():
                return
            low, high = (bound.item() for bound in labels.aminmax())
            if low < 0 or high >= classes:
                wrong = labels[((labels < 0) | (labels >= classes)) & (labels != IGNORED)]
                if len(wrong):
                    raise InputError(
                        f"There is a label {wrong[0].item()} in {name}, but the model has "
                        f"{classes} outputs, for labels 0 to {classes - 1}."
                    )


def check_client_state(each: int, clients: int, saved: bool, device: torch.device) -> None:
    """Refuse a run whose `clients` would each keep `each` bytes, if that cannot fit."""
    if not each:
        return
    import psutil

    free = (
        torch.cuda.mem_get_info(device)[0]
        if device.type == "cuda"
        else psutil.virtual_memory().available
    )
    needed = each * clients * (2 if saved else 1)
    if needed > free:
        raise InputError(
            f"Each client keeps {each / 1e6:,.2f} MB of state, so {clients:,} clients need "
            f"{needed / 1e9:,.1f} GB{', a checkpoint included' if saved else ''}, and "
            f"{free / 1e9:,.1f} GB is free. Use an algorithm whose clients keep no state, fewer "
            "clients, or more machines."
        )
