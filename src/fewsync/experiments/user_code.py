"""Finds models and algorithms by name: built-in ones, or the user's own as ``module:object``."""

import inspect
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from torch import nn

from fewsync import models
from fewsync.algorithms.catalogue import algorithm, configured
from fewsync.algorithms.interface import Algorithm
from fewsync.core.errors import FewsyncError, InputError, unknown_name
from fewsync.experiments.importing import module_of
from fewsync.experiments.variants import with_settings


def is_code(name: str) -> bool:
    """Returns whether `name` refers to the user's own code. A built-in name has no colon."""
    return ":" in name


def not_trusted(folder: Path, model: str, aside: str = "") -> InputError:
    """Returns the error for a run whose model needs code that only its folder names."""
    return InputError(
        f"The model of {folder} is made by the code {model!r}, and fewsync runs no code that a "
        f"folder names. If you trust that code, pass it yourself with --model{aside}."
    )


def imported(reference: str) -> Any:
    """Imports and returns the object that ``module:object`` names."""
    module = module_of(reference)
    place, _, name = reference.rpartition(":")
    if not hasattr(module, name):
        public = (known for known in vars(module) if not known.startswith("_"))
        raise unknown_name(f"name in {Path(place).name.removesuffix('.py')}:", name, public)
    return getattr(module, name)


def find_algorithm(name: str, settings: Mapping[str, Any]) -> Algorithm:
    """Returns the algorithm that `name` refers to, with `settings` as its hyperparameters."""
    if not is_code(name):
        return algorithm(name, **settings)
    found = imported(name)
    try:
        if isinstance(found, Algorithm):
            return with_settings(found, settings)
        if isinstance(found, type) and issubclass(found, Algorithm):
            return configured(found, dict(settings))
    except TypeError as error:
        raise InputError(f"Cannot make {name}: {error}") from error
    raise InputError(f"{name} must be a fewsync.Algorithm, or a subclass of it.")


def find_model(name: str, input_shape: Sequence[int], outputs: int) -> nn.Module:
    """Builds the model that `name` refers to.

    A user's function takes either no arguments, or the shape of one input and the number of
    outputs.
    """
    if not is_code(name):
        return models.build(name, input_shape, outputs)
    make = imported(name)
    try:
        parameters = inspect.signature(make).parameters.values()
        needs_sizes = any(
            p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters
        )
        model = make(tuple(input_shape), outputs) if needs_sizes else make()
    except FewsyncError:
        raise
    except Exception as error:
        raise InputError(
            f"{name} failed: {error}. It should take no arguments, or (input_shape, outputs)."
        ) from error
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} must return a torch.nn.Module, not {type(model).__name__}.")
    return model


def check_name_clashes(
    reference: str, reserved: Collection[str], layers: Iterable[Mapping[str, Any]]
) -> None:
    """Warns if one of an algorithm's settings has a name that the command has `reserved`.

    In flags and files, such a name means the command's setting. Giving it under `hyperparameters`
    raises `InputError`.
    """
    remedy = "Rename the algorithm's, or set it in your code"
    algorithm = find_algorithm(reference, {})
    tables = [table for layer in layers if isinstance(table := layer.get("hyperparameters"), dict)]
    for name in (field.name for field in fields(algorithm) if field.name in reserved):
        clash = f"{type(algorithm).__name__} has a setting called {name}, and so has the command"
        if any(name in table for table in tables):
            raise InputError(f"{clash}, so it cannot be given as a hyperparameter. {remedy}.")
        logging.getLogger("fewsync").warning(
            f"{clash}. Flags and files set the command's, and the algorithm's stays at "
            f"{getattr(algorithm, name)!r}. {remedy}, to change it."
        )
