"""`simulate`, the entry point of the simulator."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from typing import Any, Literal, ParamSpec

import torch
import torch.nn.functional as F
from torch import nn

from fewsync.adapters.examples import Batching, Reader
from fewsync.adapters.objective import Loss
from fewsync.algorithms.interface import Algorithm
from fewsync.core.errors import InputError
from fewsync.core.seeding import preserved_generators
from fewsync.core.transport import Transport
from fewsync.engines.choice import EngineName
from fewsync.engines.engine import Augment
from fewsync.engines.threads import at_most
from fewsync.robust.aggregators import RobustRule
from fewsync.robust.attacks import Attack
from fewsync.rounds.compress import Compression
from fewsync.rounds.privacy import Privacy
from fewsync.runs.folder import RunFolder
from fewsync.simulation.checks import devices_for
from fewsync.simulation.options import Metric, Options, Sampler
from fewsync.simulation.result import Callback, Result
from fewsync.simulation.run import Run
from fewsync.simulation.setup import Setup

Arguments = ParamSpec("Arguments")

_GIVEN: ContextVar[frozenset[str]] = ContextVar("given")


def _noting_what_is_given(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Records in `_GIVEN` which keyword arguments the caller passed.

    An argument overrides a `DataLoader`'s own setting even if it equals its default, so the value
    alone is not enough.
    """

    @wraps(function)
    def noted(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        _GIVEN.set(frozenset(kwargs))
        return function(*args, **kwargs)

    return noted


@_noting_what_is_given
def simulate(
    model: nn.Module,
    clients: Sequence[Any],
    algorithm: Algorithm,
    *,
    rounds: int = 100,
    clients_per_round: int | None = None,
    local_epochs: int | None = None,
    local_steps: int | None = None,
    batch_size: int | Literal["full"] | None = 50,
    drop_last: bool = False,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    loss: Loss = F.cross_entropy,
    weighting: Literal["examples", "uniform"] = "examples",
    lr_decay: float = 1.0,
    lr_schedule: Callable[[int], float] | None = None,
    sampler: Sampler | None = None,
    drop_rate: float = 0.0,
    augment: Augment | None = None,
    compression: Compression | None = None,
    privacy: Privacy | None = None,
    aggregator: RobustRule | Callable[[torch.Tensor], torch.Tensor] | None = None,
    attack: Attack | None = None,
    personal: Sequence[str] | None = None,
    test: Any = None,
    validation: Any = None,
    client_test: Sequence[Any] | None = None,
    finetune_epochs: int = 0,
    finetune_lr: float | None = None,
    eval_every: int = 1,
    metrics: Mapping[str, Metric] | None = None,
    patience: int | None = None,
    callbacks: Sequence[Callback] = (),
    diagnostics: bool = False,
    progress: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    resume: bool = False,
    seed: int = 0,
    engine: EngineName = "auto",
    workers: int | Literal["auto"] = "auto",
    memory_budget: int | None = None,
    device: str | torch.device | None = None,
    autocast: bool = False,
    distributed: bool = True,
) -> Result:
    """Trains a copy of `model` across simulated `clients`.

    In each round, a sample of the clients, called the cohort, starts from the server's weights x.
    Client i takes local steps on its own data, and reaches the weights yᵢ. The algorithm's server
    then steps along the mean change, in which client i has the weight wᵢ:

        Δ = Σᵢ wᵢ (yᵢ − x) / Σᵢ wᵢ

    Args:
        model: The model to train, which can be any module. It is copied, and never changed.
        clients: The training data, with one entry for each client. An entry is an
            ``(inputs, targets)`` pair, a dict of columns, a list or a map-style `Dataset` of
            examples, or a `DataLoader`. Clients may differ in size and in shape, and may be empty.
            A sequence other than a list or a tuple is lazy, which means that a client is loaded
            each time that it trains. Only the first four lazy clients are checked before training.
        algorithm: The algorithm to train with, such as ``fewsync.FedAdamom(lr=0.1)``.
        rounds: The round to stop at, counted from the start of the run. The limit is 10⁹.
        clients_per_round: The number of clients in each cohort, which is sampled without
            replacement. By default, every client trains in every round.
        local_epochs: The number of passes that a client makes over its data in each round. The
            default is 1.
        local_steps: The number of steps that a client takes in each round. Give this or
            `local_epochs`, but not both. Each is limited to 10⁶, and a client may see at most 10⁸
            examples in a round.
        batch_size: The number of examples in a batch. With "full" or None, a batch holds all of a
            client's data. If you leave this out, a `DataLoader` keeps its own batch size.
        drop_last: Whether to leave out an epoch's last batch if it is incomplete. A client with
            less than one full batch then does not train. If you leave this out, a `DataLoader`
            keeps its own setting. Evaluation always uses every example.
        collate_fn: A function that turns a list of examples into a batch, as in a `DataLoader`.
        loss: A function ``loss(output, target)`` that returns the mean loss of a batch. To penalise
            the weights, write ``loss(output, target, model)``, which also receives the copy of the
            model that is training. If you keep the default, a model that takes `labels`, or whose
            dict batches have no targets, trains on the loss that it returns. The model may return
            that loss alone, as the only scalar in a tuple, or under the name `loss`. A loss
            module's parameters train only if the module is a part of the model.
        weighting: How clients count in the mean. The weight wᵢ is the client's number of examples
            under "examples", and 1 under "uniform".
        lr_decay: The decay of the clients' learning rate. The rate in round t is
            ``lr * lr_decay ** (t - 1)``.
        lr_schedule: A function ``lr_schedule(round)`` that returns a further factor on the clients'
            learning rate. Rounds count from 1.
        sampler: A function ``sampler(round, numpy_generator)`` that chooses the cohort. It returns
            client indices, or a dict from each index to a factor on that client's weight.
        drop_rate: The probability that a client receives the model but never reports back.
        augment: A function ``augment(inputs, torch_generator)`` that returns the augmented inputs
            of a training batch.
        compression: How the clients' uploads are compressed: "bf16", or "int8" with error feedback.
            By default, they are not compressed.
        privacy: The settings of differential privacy, such as
            ``fewsync.Privacy(clip=1.0, epsilon=2.0)``. Each client then joins each round
            independently, so `clients_per_round` is the average size of a cohort. All clients count
            equally.
        aggregator: What combines the clients' updates in place of the mean. Give an aggregator from
            `fewsync.robust`, or a function from the cohort's stacked updates ``[n, D]`` to one
            update ``[D]``. All clients then count equally.
        attack: An attack from `fewsync.robust`, which makes some clients hostile.
        personal: Shell-style patterns for names in the state dict, such as ``["head.*"]``. Each
            client trains and keeps its own copy of the matching parameters and buffers, and never
            sends them. The model that is scored and returned has the mean of the clients' copies.
            Under `privacy`, that model keeps the initial values instead, and is not scored.
        test: The test set, in any form that a client's data may have.
        validation: The validation set, in any of the same forms. Early stopping uses only this set.
        client_test: One test set for each client, on which that client's own model is scored. An
            entry is None if the client has no test set.
        finetune_epochs: The number of epochs of SGD that fine-tune the model on a client's data,
            for `client_test` and `Result.client_model`. Fine-tuning does not affect the rounds of
            training.
        finetune_lr: The learning rate for fine-tuning. The default is the algorithm's `lr`.
        eval_every: The number of rounds between evaluations. The last round is always evaluated.
        metrics: Further scores, as a dict from names to functions ``metric(outputs, targets)``.
            Each function receives a whole evaluation set, and returns a number or a list of
            numbers. Sequences are padded to one length, and targets are padded with −100.
        patience: Stop after this many evaluations without a lower validation loss, and return
            the model that had the lowest.
        callbacks: Functions that are called as ``callback(record, model)`` after every round, with
            the round's entry in the history and the model in eval mode. A callback may add keys to
            the record, and stops the run if it returns True. Any change that it makes to the model
            or the loss, such as to a temperature, a buffer or the weights, takes effect in the next
            round. It must not change which parameters train.
        diagnostics: Whether the history also records the cohort, the clients' drift, the share of
            coordinates that were clipped, and statistics of the server's update rule.
        progress: Whether to show progress on standard error.
        checkpoint: A folder in which to save the history, the checkpoint and the model. Under
            `privacy`, everything that ε does not cover goes into the subfolder `private/`.
        checkpoint_every: The number of rounds between checkpoints. By default, a checkpoint is
            saved every 30 seconds.
        resume: Whether to continue the run in `checkpoint`, if there is one. Without `resume`, a
            folder that already holds a run is an error. Resuming is refused after a change to a
            setting, to the data that the run has read, or to the code of the model, the algorithm
            or a function such as `loss`.
        seed: The seed for cohorts, batches, augmentation and dropout. These depend only on the
            seed, the round and the client. The global random generators are left as they were.
        engine: The engine that takes the clients' steps. "loop" is a plain PyTorch loop.
            "compiled", "batched" and "tuned" are faster, and differ from "loop" in rounding. "auto"
            chooses by the size of the job, including `rounds`, so name an engine if runs of
            different lengths must agree bit for bit. A faster engine is checked against "loop"
            before and during the run, and the run falls back to "loop" if they disagree.
        workers: The number of this machine's cores or GPUs that share a cohort. "auto" uses
            `torch.get_num_threads()` cores, or one GPU. On engines other than "compiled", "auto"
            uses one core if the model is so small that threads would wait for Python's global lock,
            or if the model makes random draws other than plain dropout.
        memory_budget: The memory, in bytes, for the clients that train at the same time. One client
            trains even if it needs more.
        device: The device to train on, "cpu" or "cuda". The default is the model's device.
        autocast: Whether to compute in bfloat16 wherever `torch.autocast` does.
        distributed: Whether the ranks share each cohort under `torchrun`. Every rank must then be
            given the same clients.

    Returns:
        A `Result`, which holds the trained model and the history.

    Raises:
        InputError: Before any training, if the arguments do not fit together.
        DivergedError: After five rounds in a row without a finite update. It is also raised if the
            last round has no finite update, and either the server has never stepped or the loss has
            grown a thousandfold. In other cases, a client whose update or loss is not finite is
            left out of that round, and keeps its old state.
        FewsyncError: If the engine fails a check and the run cannot start again on "loop". A run
            cannot start again if it is private, or if its model or your own objects have been
            changed during the run.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.randn(20, 4), torch.randint(3, (20,))) for _ in range(10)]
        >>> model, algorithm = torch.nn.Linear(4, 3), fewsync.FedAdamom(lr=0.1)
        >>> result = fewsync.simulate(model, clients, algorithm, rounds=5, clients_per_round=4)
        >>> result.round, result.history[-1]["participants"]
        (5, 4)

    Batches:
        If the inputs are a tuple or a dict, they are unpacked as ``model(*inputs)`` or
        ``model(**inputs)`` when `forward` accepts that, and are otherwise passed as one argument.
        In a dict, the targets are under "labels", "label", "targets", "target" or "y". If it has
        none of those keys, the targets are under the key that `forward` does not take.

        fewsync takes a `DataLoader`'s data, `batch_size`, `shuffle`, `drop_last` and `collate_fn`,
        but never iterates over the loader, so its worker processes do not start. A sampler that
        only selects rows is respected. Other samplers, such as a weighted one, are refused, and so
        is an `IterableDataset`.

    Models:
        Hooks, parametrisations, pruning, TorchScript, tied weights and a `forward` that assigns
        its weights all act as in a plain loop.

        - The server takes the weighted mean of each buffer, and never applies its update rule to
          buffers. Integer buffers are rounded, and boolean buffers follow the majority. `forward`
          may create or resize buffers. A buffer that is sparse or not persistent is neither sent
          nor saved, so each client starts from its initial value.
        - A frozen parameter is not sent, unless `forward` writes to it. In that case it is treated
          as a buffer.
        - A missing gradient counts as zero, so weight decay and momentum still act.
        - Half-precision weights train as float32, and are returned in their own dtype. Complex
          weights are refused, and so is a mix of float32 and float64.
        - A layer in eval mode stays in eval mode during training. If the whole model is in eval
          mode, all of it is put in training mode.
        - If `forward` changes a Python value, such as a counter, the change lasts only until that
          client finishes its round.
        - If a hook refers to your model through a global variable, it acts on the copy during
          training. In `Result.model`, the hook refers to your original again, so load the result's
          weights into your own model.

    Scores:
        The loss and the accuracy are those of the whole set. Batching does not change them, even
        with class weights, a mask or ignored labels.

        There is one exception. A loss whose last operation is not a mean or a sum, such as the root
        of a mean, is averaged over batches if the sequences differ in length, or if the set has
        more than 32,768 examples or 256 MiB of outputs. Add such a loss to `metrics` to get its
        value on the whole set.

    The process:
        The run changes torch's thread count, and restores it afterwards. The threads that train
        clients treat float32 values under 1e-38 as zero. For a large or recurrent model that is not
        compiled, the run tells glibc to keep freed memory, and sets glibc's usual thresholds
        afterwards.
    """
    arguments = dict(locals())
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    if not isinstance(algorithm, Algorithm):
        raise InputError(f"algorithm must be such as fewsync.FedAvg(), not {algorithm!r}.")
    if checkpoint is None and (resume or checkpoint_every):
        raise InputError("resume and checkpoint_every need a checkpoint folder.")
    options = Options.among(arguments)
    given = {"validation": validation, "test": test}
    splits = {name: data for name, data in given.items() if data is not None}
    if checkpoint is not None and not isinstance(checkpoint, RunFolder):
        checkpoint = RunFolder(Path(checkpoint).expanduser(), options.privacy is not None)
    devices = devices_for(model, device, options)
    cluster = Transport.for_simulation(distributed, devices[0])
    overruled = sorted(_GIVEN.get() & {"batch_size", "drop_last"})
    batching = Batching(options.batch_size, options.drop_last)
    read = Reader(model, devices[0], batching, overruled, collate_fn)
    with preserved_generators(*devices), torch.inference_mode(False), torch.enable_grad():
        saved = checkpoint is not None
        # Runs side by side would otherwise spin on each other's cores while they set up.
        with at_most(options.workers if devices[0].type == "cpu" else "auto"):
            setup = Setup(
                model,
                clients,
                algorithm,
                splits,
                client_test,
                read,
                options,
                devices,
                cluster,
                saved,
            )
            return Run(setup, checkpoint, callbacks).complete(resume, progress)
