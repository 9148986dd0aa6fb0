"""An algorithm's settings stand among the command's own, so a user's may share a name with one."""

import logging
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields
from typing import Any

from fewsync.core.errors import InputError
from fewsync.experiments.user_code import find_algorithm

_REMEDY = "Rename the algorithm's, or set it in your code"


def check_names(
    reference: str, reserved: Collection[str], layers: Iterable[Mapping[str, Any]]
) -> None:
    """A shared name means the command's setting. Say so, and refuse it as a hyperparameter."""
    algorithm = find_algorithm(reference, {})
    tables = [table for layer in layers if isinstance(table := layer.get("hyperparameters"), dict)]
    for name in (field.name for field in fields(algorithm) if field.name in reserved):
        clash = f"{type(algorithm).__name__} has a setting called {name}, and so has the command"
        if any(name in table for table in tables):
            raise InputError(f"{clash}, so it cannot be given as a hyperparameter. {_REMEDY}.")
        logging.getLogger("fewsync").warning(
            f"{clash}. Flags and files set the command's, and the algorithm's stays at "
            f"{getattr(algorithm, name)!r}. {_REMEDY}, to change it."
        )
