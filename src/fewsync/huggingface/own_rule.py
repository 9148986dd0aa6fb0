"""`TrainingArguments`' rate and weight decay, for an algorithm that steps by its own rule."""

from collections.abc import Collection
from typing import Any

from torch import nn
from transformers import TrainingArguments

from fewsync.algorithms.interface import Algorithm
from fewsync.core.errors import InputError
from fewsync.core.layout import trainable_parameters


def parameter_groups(
    model: nn.Module, decayed: Collection[str], algorithm: Algorithm, args: TrainingArguments
) -> list[dict[str, Any]]:
    """Trainer's two groups: the parameters named in `decayed`, and the rest."""
    lr = _setting(algorithm, "lr", args, "learning_rate")
    weight_decay = _setting(algorithm, "weight_decay", args, "weight_decay")
    named = trainable_parameters(model).items()
    return [
        {"params": [p for n, p in named if n in decayed], "lr": lr, "weight_decay": weight_decay},
        {"params": [p for n, p in named if n not in decayed], "lr": lr, "weight_decay": 0.0},
    ]


def _setting(algorithm: Algorithm, name: str, args: TrainingArguments, argument: str) -> Any:
    """The value from whichever of the two was given one."""
    own, theirs = getattr(algorithm, name), getattr(args, argument)
    if not algorithm.was_given(name):
        return theirs
    if theirs not in (own, getattr(TrainingArguments, argument)):
        raise InputError(
            f"The algorithm has {name}={own}, and TrainingArguments has {argument}={theirs}. "
            "Give only one."
        )
    return own
