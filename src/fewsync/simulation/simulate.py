"""The simulator's one entry point."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import wraps
from pathlib import Path
from typing import Any, Literal, ParamSpec

import torch
import torch.nn.functional as F
from torch import nn

from fewsync.algorithms.interface import Algorithm
from fewsync.core.errors import InputError
from fewsync.core.seeding import preserved_generators
from fewsync.engines.choice import EngineName
from fewsync.engines.engine import Augment
from fewsync.engines.examples import Batching, Reader
from fewsync.engines.objective import Loss
from fewsync.engines.threads import at_most
from fewsync.robust.attacks import Attack
from fewsync.robust.rules import RobustRule
from fewsync.rounds.compress import Compression
from fewsync.rounds.privacy import Privacy
from fewsync.runs.folder import RunFolder
from fewsync.simulation.checks import devices_for
from fewsync.simulation.cluster import Cluster
from fewsync.simulation.options import Metric, Options, Sampler
from fewsync.simulation.result import Callback, Result
from fewsync.simulation.run import Run
from fewsync.simulation.setup import Setup

Arguments = ParamSpec("Arguments")

_GIVEN: ContextVar[frozenset[str]] = ContextVar("given")


def _noting_what_is_given(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A `DataLoader`'s settings yield to an argument, even one that equals its default."""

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
    """Train a copy of `model` across `clients`.

    In each round a cohort of clients starts from the server's weights x, and takes local steps on
    its own data to reach yᵢ. The algorithm's server then steps along the mean change:

        Δ = Σᵢ wᵢ (yᵢ − x) / Σᵢ wᵢ

    Args:
        model: Any module. It is never changed.
        clients: Each an ``(inputs, targets)`` pair, a dict of columns, a list or a map-style
            `Dataset` of examples, or a `DataLoader`. They may differ in size and in shape, and may
            be empty. A sequence other than a list or a tuple is lazy: a client is loaded each time
            that it trains, and only the first four are checked beforehand.
        algorithm: Such as ``fewsync.FedAdamom(lr=0.1)``.
        rounds: The round to stop at, counted from the start of the run. At most 10⁹.
        clients_per_round: Sampled without replacement. By default, all.
        local_epochs: Passes over a client's data in each round. By default, 1.
        local_steps: Steps in each round, in place of `local_epochs`. Either is at most 10⁶, and a
            client may see 10⁸ examples in a round.
        batch_size: "full" or None takes a client's whole data. If it is not given, a `DataLoader`
            keeps its own.
        drop_last: Leave out the short batch that ends a pass, and so a client with less than one
            batch. If not given, a `DataLoader` keeps its own. Evaluation drops nothing.
        collate_fn: Makes a batch of a list of examples, as for a `DataLoader`.
        loss: ``loss(output, target)``, the mean over a batch. For a penalty on the weights,
            ``loss(output, target, model)`` gets the model in training. Under the default, a model
            that takes `labels`, or whose dict batches have no targets, uses the loss that it
            returns: alone, as the one scalar of a tuple, or under the name `loss`. A loss module's
            parameters train only if it is a part of the model.
        weighting: Whether a client's weight wᵢ is its number of examples, or 1.
        lr_decay: The clients' rate in round t is ``lr * lr_decay ** (t - 1)``.
        lr_schedule: ``lr_schedule(round)`` is a further factor on that rate.
        sampler: ``sampler(round, numpy_generator)`` gives the cohort: client indices, or a dict
            from index to a factor on that client's weight.
        drop_rate: The chance that a client which was sent the model never reports back.
        augment: ``augment(inputs, torch_generator)`` changes each training batch.
        compression: Of uploads: "bf16", or "int8" with error feedback.
        privacy: Such as ``fewsync.Privacy(clip=1.0, epsilon=2.0)``. Clients then join each round
            independently, `clients_per_round` on average, and count equally.
        aggregator: In place of the mean: a rule of `fewsync.robust`, or a function from the
            cohort's updates ``[n, D]`` to one ``[D]``. Clients then count equally.
        attack: One of `fewsync.robust`, which makes some clients hostile.
        personal: Shell patterns on the state dict's names, such as ``["head.*"]``. Each client
            trains and keeps its own copy of those parameters and buffers, and never sends it. The
            model that is scored and returned has the mean of those copies. Under `privacy` it
            keeps their first values instead, and is not scored.
        test: Data to evaluate on, in any form that a client may have.
        validation: The same. It alone drives early stopping.
        client_test: A test set for each client, or None, to score its own model on.
        finetune_epochs: Passes of SGD over a client's data that make its own model, for
            `client_test` and `Result.client_model`. Training goes on without them.
        finetune_lr: Their rate. By default, the algorithm's `lr`.
        eval_every: Rounds between evaluations. The last round is always evaluated.
        metrics: Named functions ``metric(outputs, targets)`` of a whole evaluation set. Each
            returns a number, or a list of them. Sequences are padded to one length, the targets
            with −100.
        patience: Stop after this many evaluations without a lower validation loss, and return
            the model that had the lowest.
        callbacks: Each is called as ``callback(record, model)`` after every round, with the
            model in eval mode, and may add to the record. Returning True stops the run. Whatever it
            changes in the model or the loss acts from the next round, be that a temperature, a
            buffer or the weights. It may not change which parameters train.
        diagnostics: Add the cohort, the clients' drift, the share of coordinates clipped and the
            server rule's own figures to the history.
        progress: Show progress on standard error.
        checkpoint: A folder for the history, the checkpoint and the model. Under `privacy`,
            whatever ε does not cover goes into its `private/` folder.
        checkpoint_every: Rounds between checkpoints. By default there is one every 30 seconds.
        resume: Carry on from `checkpoint`, if it holds a run. Without this, that is an error.
            Resuming is refused after a change to a setting, to the data that the run has read, or
            to the code of the model, the algorithm or a function such as `loss`.
        seed: With the round and the client, it decides cohorts, batches, augmentation and dropout.
            They depend on nothing else, and the global generators are left as they were.
        engine: "loop" is the plain one. "compiled", "batched" and "tuned" are faster, and differ
            from it in rounding. "auto" chooses by the job's size, `rounds` included, so name an
            engine if runs of different lengths must agree bit for bit. A faster engine is checked
            against "loop" before and during the run, and gives way to it if they differ.
        workers: The cores or GPUs of this machine that share a cohort. "auto" is
            `torch.get_num_threads()` cores, or one GPU. Outside "compiled", it is one core for a
            model so small that threads would queue for Python's lock, or that makes random draws
            other than plain dropout.
        memory_budget: Bytes for the clients that train at once. At least one always does.
        device: "cpu" or "cuda". By default, the model's.
        autocast: Compute in bfloat16 where `torch.autocast` does.
        distributed: Under `torchrun`, share each cohort among the ranks. Every rank must be given
            the same clients.

    Returns:
        The trained model and the history.

    Raises:
        InputError: Before any training, if the arguments do not fit together.
        DivergedError: After five rounds in a row without a finite update. It is also raised if the
            run ends on such a round, and it has never stepped or its loss has grown a thousandfold.
            Otherwise a client whose update or loss is not finite is left out of its round, and
            keeps its old state.
        FewsyncError: If the engine fails a check during a run that cannot start again on "loop",
            because it is private or has changed its model or your own objects.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.randn(20, 4), torch.randint(3, (20,))) for _ in range(10)]
        >>> model, algorithm = torch.nn.Linear(4, 3), fewsync.FedAdamom(lr=0.1)
        >>> result = fewsync.simulate(model, clients, algorithm, rounds=5, clients_per_round=4)
        >>> result.round, result.history[-1]["participants"]
        (5, 4)

    Batches:
        Inputs that are a tuple or a dict are passed as ``model(*inputs)`` or ``model(**inputs)``
        if `forward` takes them so, and otherwise whole. A dict's targets are under "labels",
        "label", "targets", "target" or "y", or else the key that `forward` does not ask for.

        A `DataLoader` is read for its data, `batch_size`, `shuffle`, `drop_last` and `collate_fn`.
        It is not iterated, so its workers do not start. A sampler that only picks rows is
        followed. Any other, such as a weighted one, is refused, and so is an `IterableDataset`.

    Models:
        Hooks, parametrisations, pruning, TorchScript, tied weights and a `forward` that assigns
        its weights all act as in a plain loop.

        - Buffers take the weighted mean, and never see a server rule. Integers are rounded, and
          booleans follow the majority. `forward` may make or resize them. One that is sparse or
          not persistent is neither sent nor saved: each client starts from its first value.
        - A frozen parameter is not sent, unless `forward` writes to it. It is then a buffer.
        - A missing gradient counts as zero, so weight decay and momentum still act.
        - Half-precision weights train as float32, and come back in their own dtype. Complex ones,
          and a mix of float32 and float64, are refused.
        - A layer in eval mode stays so, unless the whole model is in eval mode.
        - A Python value that `forward` changes, such as a counter, lasts for one client's round.
        - A hook that reaches your model through a global acts on the copy in training, but not
          in `Result.model`. Load the result's weights into your own model.

    Scores:
        Loss and accuracy are the whole set's, whatever the batching, the class weights, the mask
        or the ignored labels. The exception is a loss that does not end in a mean or a sum, such
        as a root of one, on sequences of unequal length, or on over 32,768 examples or 256 MiB of
        outputs. That is averaged over batches, so make it a metric.

    The process:
        torch's thread count changes during the run, and is restored. Worker threads treat float32
        values under 1e-38 as zero. For a large or recurrent model that is not compiled, glibc is
        told to keep freed memory, and is given its usual thresholds afterwards.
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
    cluster = Cluster(distributed, devices[0])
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
