"""The arguments of `simulate`. Those that the command also has are declared in `training`."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Annotated, Any, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewsync.adapters.examples import Batching, Examples, Reader
from fewsync.adapters.objective import Loss
from fewsync.algorithms.interface import Algorithm
from fewsync.core.declarations import Help, declarations
from fewsync.core.errors import InputError
from fewsync.core.settings import Count, Range, Settings, checked, settings_of
from fewsync.engines.engine import Augment
from fewsync.robust.aggregators import RobustRule, as_aggregator
from fewsync.robust.attacks import Attack
from fewsync.rounds.lora import LoRA
from fewsync.rounds.personal import checked_patterns
from fewsync.rounds.privacy import PER_EXAMPLE, Privacy, checked_privacy
from fewsync.simulation.result import Callback
from fewsync.simulation.samplers import Sampler, takes_stats
from fewsync.simulation.training import LOCAL_WORK, Training

Metric: TypeAlias = Callable[[Any, Any], Any]

_MAX_DRAWS = 10**8
"""The most examples that a client may see in a round.

Their order is drawn all at once, and takes memory.
"""


@dataclass(frozen=True, kw_only=True)
class Options(Training):
    """The settings that control training, checked and each in one standard form."""

    collate_fn: Annotated[
        Callable[[list[Any]], Any] | None,
        Help("A function that turns a list of examples into a batch, as in a `DataLoader`."),
    ] = None
    loss: Annotated[
        Loss,
        Help(
            "A function ``loss(output, target)`` that returns the mean loss of a batch. To "
            "penalise the weights, write ``loss(output, target, model)``, which also receives the "
            "copy of the model that is training. If you keep the default, a model that takes "
            "`labels`, or whose dict batches have no targets, trains on the loss that it returns. "
            "The model may return that loss alone, as the only scalar in a tuple, or under the "
            "name `loss`. A loss module's parameters train only if the module is a part of the "
            "model.",
            per_method=True,
        ),
    ] = F.cross_entropy
    lr_schedule: Annotated[
        Callable[[int], float] | None,
        Help(
            "A function ``lr_schedule(round)`` that returns a further factor on the clients' "
            "learning rate. Rounds count from 1.",
            per_method=True,
        ),
    ] = None
    sampler: Annotated[
        Sampler | None,
        Help(
            "A function ``sampler(round, numpy_generator)`` that chooses the cohort, or "
            "``fewsync.PowerOfChoice()``. It returns at most `clients_per_round` client indices, "
            "or a dict from each index to a factor on that client's weight. If it requires a third "
            "argument, that has the attributes `losses` (each client's last reported loss, or "
            "NaN), `examples` (each client's size) and `per_round` (the `clients_per_round`).",
            per_method=True,
        ),
    ] = None
    augment: Annotated[
        Augment | None,
        Help(
            "A function ``augment(inputs, torch_generator)`` that returns the augmented inputs of "
            "a training batch."
        ),
    ] = None
    privacy: Annotated[
        Privacy | None,
        Help(
            "The settings of differential privacy, such as ``fewsync.Privacy(clip=1.0, "
            "epsilon=2.0)``. All clients then count equally. If its `unit` is the client, each "
            "client joins each round independently, so `clients_per_round` is the average size of "
            "a cohort. If it is the example, `batch_size` is the average size of a batch."
        ),
    ] = None
    aggregator: Annotated[
        RobustRule | Callable[[Tensor], Tensor] | None,
        Help(
            "What combines the clients' updates in place of the mean. Give an aggregator from "
            "`fewsync.robust`, or a function from the cohort's stacked updates ``[n, D]`` to one "
            "update ``[D]``. All clients then count equally.",
            per_method=True,
        ),
    ] = None
    attack: Annotated[
        Attack | None, Help("An attack from `fewsync.robust`, which makes some clients hostile.")
    ] = None
    lora: Annotated[
        LoRA | None,
        Help(
            "The rule by which the server combines the LoRA factors of a `peft` model, such as "
            '``fewsync.LoRA("fedex")``. By default, the two factors are averaged separately.',
            per_method=True,
        ),
    ] = None
    metrics: Annotated[
        Mapping[str, Metric] | None,
        Help(
            "Further scores, as a dict from names to functions ``metric(outputs, targets)``. Each "
            "function receives a whole evaluation set, and returns a number or a list of numbers. "
            "Sequences are padded to one length, and targets are padded with −100.",
            free_on_resume=True,
        ),
    ] = None
    sweep_rounds: Annotated[
        Count | None,
        Help(
            "If this run is one of many on the same model, give their rounds in all. Runs share "
            'compiled code, so "auto" then compiles even if each run is short.',
            free_on_resume=True,
        ),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        standard = {
            "local_epochs": None if self.local_steps else self.local_epochs or 1,
            "batch_size": None if self.batch_size == "full" else self.batch_size,
            "privacy": checked_privacy(self.privacy),
            "aggregator": as_aggregator(self.aggregator),
            "personal": checked_patterns(self.personal),
        }
        vars(self).update(standard)
        if not (self.sampler is None or callable(self.sampler)):
            raise InputError(
                f"sampler must be a function or fewsync.PowerOfChoice(), not {self.sampler!r}."
            )
        for name in (self.metrics or {}).keys() & {"loss", "accuracy"}:
            raise InputError(f"A metric cannot be called {name!r}: the history has that already.")
        if self.attack is not None and not isinstance(self.attack, Attack):
            raise InputError(
                f"attack must be such as fewsync.robust.SignFlip([0, 3]), not {self.attack!r}."
            )
        if self.lora is not None and not isinstance(self.lora, LoRA):
            raise InputError(f'lora must be such as fewsync.LoRA("fedex"), not {self.lora!r}.')
        if self.example_privacy and self.sampler is not None and takes_stats(self.sampler):
            name = getattr(self.sampler, "__name__", type(self.sampler).__name__)
            raise InputError(
                f"The sampler {name} reads the clients' losses and sizes, which they do not send "
                f"under {PER_EXAMPLE}. Use a sampler(round, generator) with two arguments."
            )
        if self.client_privacy and self.sampler is not None:
            raise InputError(
                "privacy is accounted for clients that join each round independently, so it cannot "
                "take a sampler. Give clients_per_round."
            )
        if self.client_privacy and self.attack is not None and self.attack.sees_others:
            raise InputError(
                f"The attack {type(self.attack).__name__} repeats what honest clients send, so one "
                "of them could move the sum by more than the clip, which voids the privacy."
            )
        if self.personal and self.patience is not None:
            raise InputError(
                "patience returns the model of an earlier round, but the clients' personal tensors "
                "of that round are not kept. Leave out patience or personal."
            )
        if self.finetune_lr is not None and not self.finetune_epochs:
            raise InputError("finetune_lr needs finetune_epochs.")

    @property
    def client_privacy(self) -> Privacy | None:
        """The run's `privacy` if it protects whole clients, by noise at the server."""
        return self.privacy if self.privacy and self.privacy.unit == "client" else None

    @property
    def example_privacy(self) -> Privacy | None:
        """The run's `privacy` if it protects single examples, by DP-SGD at each client."""
        return self.privacy if self.privacy and self.privacy.unit == "example" else None

    @property
    def counts_equally(self) -> bool:
        """Whether every client has the same weight in the mean, whatever its size."""
        return self.weighting == "uniform" or bool(self.privacy) or self.aggregator is not None

    def check_client_count(self, count: int) -> None:
        """Raises `InputError` if local work is given by client, but not for `count` clients."""
        for name in LOCAL_WORK:
            if isinstance(work := getattr(self, name), list) and len(work) != count:
                raise InputError(
                    f"{name} has {len(work)} values, but there are {count} clients. Give one "
                    "number, or one for each client."
                )

    def steps(self, examples: Examples, index: int) -> int:
        """Returns the number of local steps that a client takes in a round.

        `index` is the client's place in the user's sequence, and `examples` are its examples.
        """
        work = self.local_steps or self.local_epochs or 1
        steps = work if isinstance(work, int) else work[index]
        if not self.local_steps:
            steps *= examples.batches
        batch = examples.batch_size
        if steps * batch > _MAX_DRAWS:
            raise InputError(
                f"A client would see {steps * batch:,} examples in a round, and the limit is "
                f"{_MAX_DRAWS:,}. Take fewer local steps, over more rounds."
            )
        return steps

    def weight(self, size: int) -> int:
        """Returns the weight in the mean of a client that has `size` examples."""
        return min(size, 1) if self.counts_equally else size

    def rate_factor(self, round_number: int) -> float:
        """Returns the factor that `lr_decay` and `lr_schedule` put on a round's learning rate."""
        factor = self.lr_decay ** (round_number - 1)
        if self.lr_schedule is not None:
            name, value = f"lr_schedule({round_number})", float(self.lr_schedule(round_number))
            factor *= checked(name, value, Annotated[float, Range(0)])
        return factor

    def reader(self, model: nn.Module, device: torch.device, given: Collection[str]) -> Reader:
        """Returns the reader of users' data. The settings in `given` override a `DataLoader`'s."""
        batching = Batching(None if self.batch_size == "full" else self.batch_size, self.drop_last)
        overruled = [field.name for field in fields(Batching) if field.name in given]
        return Reader(model, device, batching, overruled, self.collate_fn)

    def identity(self) -> dict[str, Any]:
        """Returns the settings that a resumed run must share with the original, as flat JSON."""
        identity: dict[str, Any] = {}
        for name, setting in declarations(Options).items():
            value = getattr(self, name)
            if name in ("privacy", "aggregator", "attack"):
                identity |= settings_of(name, value)
            elif isinstance(value, LoRA):
                identity |= {name: value.rule, "lora.ranks": list(value.ranks or ()) or None}
            elif not setting.help.free_on_resume:
                identity[name] = "given" if callable(value) else value
        if isinstance(self.sampler, Settings):
            identity |= settings_of("sampler", self.sampler)
        if self.attack is not None:
            identity["attack.clients"] = list(self.attack.clients)
        return identity | {"personal": list(self.personal or ()) or None}

    def code(self) -> dict[str, Any]:
        """Returns the options that may be the user's own code, keyed by their names in messages.

        A run refuses to resume after an edit to any of them. The fields of `Training` and of
        `privacy` are plain values, which `identity` covers.
        """
        plain = {*declarations(Training), "privacy"}
        return {
            f"the {name}": value
            for name, setting in declarations(Options).items()
            if name not in plain and not setting.help.free_on_resume
            if (value := getattr(self, name)) is not None
        }


def options_among(settings: Mapping[str, Any]) -> Options:
    """Returns the `Options` in `settings`, which may hold other arguments too."""
    return Options(**{name: settings[name] for name in declarations(Options) if name in settings})


@dataclass(frozen=True, kw_only=True)
class Surroundings(Options):
    """The options, together with a run's held-out data, its callbacks and its device."""

    test: Annotated[Any, Help("The test set, in any form that a client's data may have.")] = None
    validation: Annotated[
        Any,
        Help("The validation set, in any of the same forms. Early stopping uses only this set."),
    ] = None
    client_test: Annotated[
        Any,
        Help(
            "A sequence with one test set for each client, on which that client's own model is "
            "scored. An entry is None if the client has no test set."
        ),
    ] = None
    callbacks: Annotated[
        Sequence[Callback],
        Help(
            "Functions that are called as ``callback(record, model)`` after every round, with the "
            "round's entry in the history and the model in eval mode. A callback may add keys to "
            "the record, and stops the run if it returns True. Any change that it makes to the "
            "model or the loss, such as to a temperature, a buffer or the weights, takes effect in "
            "the next round. It must not change which parameters train.",
            free_on_resume=True,
        ),
    ] = ()
    device: Annotated[
        str | torch.device | None,
        Help(
            'The device to train on, "cpu" or "cuda". The default is the model\'s device.',
            free_on_resume=True,
        ),
    ] = None


@dataclass(frozen=True)
class Arguments(Surroundings):
    """Every argument of `simulate`."""

    model: Annotated[
        nn.Module,
        Help("The model to train, which can be any module. It is copied, and never changed."),
    ]
    clients: Annotated[
        Sequence[Any],
        Help(
            "The training data, with one entry for each client. An entry is an ``(inputs, "
            "targets)`` pair, a dict of columns, a list or a map-style `Dataset` of examples, or a "
            "`DataLoader`. Clients may differ in size and in shape, and may be empty. A sequence "
            "other than a list or a tuple is lazy, which means that a client is loaded each time "
            "that it trains. Only the first four lazy clients are checked before training."
        ),
    ]
    algorithm: Annotated[
        Algorithm, Help("The algorithm to train with, such as ``fewsync.FedAdamom(lr=0.1)``.")
    ]
    _: KW_ONLY
    progress: Annotated[bool, Help("Whether to show progress on standard error.")] = False
    checkpoint: Annotated[
        str | os.PathLike[str] | None,
        Help(
            "A folder in which to save the history, the checkpoint and the model. Under `privacy`, "
            "everything that ε does not cover goes into the subfolder `private/`."
        ),
    ] = None
    resume: Annotated[
        bool,
        Help(
            "Whether to continue the run in `checkpoint`, if there is one. Without `resume`, a "
            "folder that already holds a run is an error. Resuming is refused after a change to a "
            "setting, to the data that the run has read, or to the code of the model, the "
            "algorithm or a function such as `loss`."
        ),
    ] = False
    distributed: Annotated[
        bool,
        Help(
            "Whether the ranks share each cohort under `torchrun`. Every rank must then be given "
            "the same clients."
        ),
    ] = True

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise InputError(f"model must be a torch.nn.Module, not {type(self.model).__name__}.")
        if not isinstance(self.algorithm, Algorithm):
            raise InputError(f"algorithm must be such as fewsync.FedAvg(), not {self.algorithm!r}.")
        if self.checkpoint is None and (self.resume or self.checkpoint_every):
            raise InputError("resume and checkpoint_every need a checkpoint folder.")
        for name in ("progress", "resume", "distributed"):  # As in `if`, any value will do.
            vars(self)[name] = bool(getattr(self, name))
        super().__post_init__()
