"""The settings of training that `simulate`, `compare` and the command all have.

A field that is added here appears in all three. This module must not import torch, since the
command's help reads it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fewsync.core.declarations import Help
from fewsync.core.errors import InputError
from fewsync.core.settings import (
    Compression,
    Count,
    Decay,
    EngineName,
    NonNegative,
    Parsed,
    Range,
    Seed,
    Settings,
    checked,
)

RoundCount = Annotated[int, Range(1, 10**9, "[]")]
LocalWork = Annotated[int, Range(1, 10**6, "[]")]

LOCAL_WORK = {"local_epochs", "local_steps"}
"""Steps and epochs are two ways to say one thing, so a later one replaces an earlier."""


def _local_work(name: str, value: Any) -> int | list[int] | None:
    """Parses a number of steps or epochs, or a sequence that has one for each client."""
    if hasattr(value, "tolist"):  # An array or a tensor.
        value = value.tolist()
    if isinstance(value, str) or not isinstance(value, Sequence):
        return None if value is None else int(checked(name, value, LocalWork))
    if not value:
        raise InputError(f"{name} is empty. Give one number, or one for each client.")
    return [checked(f"{name}[{index}]", each, LocalWork) for index, each in enumerate(value)]


@dataclass(frozen=True, kw_only=True)
class Training(Settings):
    """The settings of training whose values are plain enough for a TOML file."""

    rounds: Annotated[
        RoundCount,
        Help(
            "The round to stop at, counted from the start of the run. The limit is 10⁹.",
            flag="N",
            free_on_resume=True,
        ),
    ] = 100
    clients_per_round: Annotated[
        Count | None,
        Help(
            "The number of clients in each round's cohort, which is sampled without replacement. "
            "By default, every client trains in every round.",
            flag="N",
        ),
    ] = None
    local_epochs: Annotated[
        int | Sequence[int] | None,
        Parsed(_local_work),
        Help(
            "The number of passes that a client makes over its data in each round, or a list with "
            "one number for each client. The default is 1.",
            per_method=True,
        ),
    ] = None
    local_steps: Annotated[
        int | Sequence[int] | None,
        Parsed(_local_work),
        Help(
            "The number of steps that a client takes in each round, or a list with one number for "
            "each client. Give this or `local_epochs`, but not both. Each is limited to 10⁶, and a "
            "client may see at most 10⁸ examples in a round.",
            per_method=True,
        ),
    ] = None
    batch_size: Annotated[
        Count | Literal["full"] | None,
        Help(
            'The number of examples in a batch. With "full", or None in Python, a batch holds all '
            "of a client's data. If you leave this out, a `DataLoader` keeps its own batch size.",
            per_method=True,
        ),
    ] = 50
    drop_last: Annotated[
        bool,
        Help(
            "Whether to leave out an epoch's last batch if it is incomplete. A client with less "
            "than one full batch then does not train. If you leave this out, a `DataLoader` keeps "
            "its own setting. Evaluation always uses every example."
        ),
    ] = False
    weighting: Annotated[
        Literal["examples", "uniform"],
        Help(
            'How clients count in the mean: by their number of "examples", or all equally '
            '("uniform").'
        ),
    ] = "examples"
    lr_decay: Annotated[
        float,
        Range(0, 1, "(]"),
        Help(
            "The decay of the clients' learning rate. The rate in round t is ``lr * lr_decay ** "
            "(t - 1)``.",
            per_method=True,
        ),
    ] = 1.0
    drop_rate: Annotated[
        Decay, Help("The probability that a client receives the model but never reports back.")
    ] = 0.0
    compression: Annotated[
        Compression | None,
        Help(
            'How the clients\' uploads are compressed: "bf16", or "int8" with error feedback. By '
            "default, they are not compressed.",
            per_method=True,
        ),
    ] = None
    personal: Annotated[
        Sequence[str] | None,
        Help(
            'Shell-style patterns for names in the state dict, such as ``["head.*"]``. Each client '
            "trains and keeps its own copy of the matching parameters and buffers, and never sends "
            "them. The model that is scored and returned has the mean of the clients' copies. "
            "Under privacy for whole clients, that model keeps the initial values instead, and is "
            "not scored.",
            per_method=True,
        ),
    ] = None
    finetune_epochs: Annotated[
        int,
        Range(0, 10**6, "[]"),
        Help(
            "The number of epochs of SGD that fine-tune the model on a client's data, for "
            "`client_test` and `Result.client_model`. Fine-tuning does not affect the rounds of "
            "training.",
            per_method=True,
        ),
    ] = 0
    finetune_lr: Annotated[
        NonNegative | None,
        Help(
            "The learning rate for fine-tuning. The default is the algorithm's `lr`.",
            per_method=True,
        ),
    ] = None
    eval_every: Annotated[
        Count, Help("The number of rounds between evaluations. The last round is always evaluated.")
    ] = 1
    patience: Annotated[
        Count | None,
        Help(
            "Stop after this many evaluations without a lower validation loss, and return the "
            "model that had the lowest."
        ),
    ] = None
    diagnostics: Annotated[
        bool,
        Help(
            "Whether the history also records the cohort, the clients' drift, the share of "
            "coordinates that were clipped, and statistics of the server's update rule."
        ),
    ] = False
    seed: Annotated[
        Seed,
        Help(
            "The seed for cohorts, batches, augmentation and dropout, which depend only on the "
            "seed, the round and the client. In the command, it also decides the partition and the "
            "initial weights. The global random generators are left as they were.",
            flag="N",
        ),
    ] = 0
    engine: Annotated[
        EngineName,
        Help(
            'The engine that takes the clients\' steps. "loop" is a plain PyTorch loop. '
            '"compiled", "batched" and "tuned" are faster, and differ from "loop" in rounding. '
            '"auto" chooses by the size of the job, including `rounds`, so name an engine if runs '
            "of different lengths must agree bit for bit. A faster engine is checked against "
            '"loop" before and during the run, and the run falls back to "loop" if they disagree.',
            free_on_resume=True,
        ),
    ] = "auto"
    workers: Annotated[
        Annotated[int, Range(1, 1024, "[]")] | Literal["auto"],
        Help(
            'The number of this machine\'s cores or GPUs that share a cohort. "auto" uses '
            '`torch.get_num_threads()` cores, or one GPU. On engines other than "compiled", '
            '"auto" uses one core if the model is so small that threads would wait for Python\'s '
            "global lock, or if the model makes random draws other than plain dropout.",
            free_on_resume=True,
        ),
    ] = "auto"
    memory_budget: Annotated[
        Count | None,
        Help(
            "The memory, in bytes, for the clients that train at the same time. One client trains "
            "even if it needs more.",
            free_on_resume=True,
        ),
    ] = None
    autocast: Annotated[
        bool, Help("Whether to compute in bfloat16 wherever `torch.autocast` does.")
    ] = False
    checkpoint_every: Annotated[
        Count | None,
        Help(
            "The number of rounds between checkpoints. By default, a checkpoint is saved every 30 "
            "seconds.",
            free_on_resume=True,
        ),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.local_epochs is not None and self.local_steps is not None:
            raise InputError("Give local_epochs or local_steps, not both.")
