"""The user's own algorithm or rule with other settings, and all else about it as it was."""

import copy
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, TypeVar

from fewsync.core.errors import InputError
from fewsync.core.settings import Settings
from fewsync.simulation.fingerprint import fingerprint

Given = TypeVar("Given", bound=Settings)


def with_settings(given: Given, settings: Mapping[str, Any]) -> Given:
    """Like `dataclasses.replace`, which forgets whatever is not a field, such as an argument of the
    class's own ``__init__``. A value that the class works out from a setting follows that setting.
    """
    if not settings:
        return given
    names = {field.name for field in fields(given)}
    if unknown := settings.keys() - names:
        raise InputError(f"{type(given).__name__} has no setting called {min(unknown)}.")
    try:
        before, after = vars(replace(given)), vars(replace(given, **settings))
    except TypeError:  # Its `__init__` needs arguments that are not fields.
        return _changed_copy(given, settings)
    variant = copy.copy(given)
    for name, value in after.items():
        if name in settings or name == "_given":
            vars(variant)[name] = value
        elif fingerprint(value, draws=False) != fingerprint(before.get(name), draws=False):
            if fingerprint(vars(given).get(name)) != fingerprint(before.get(name)):
                raise _entangled(given, min(settings))
            vars(variant)[name] = value
    return variant


def _changed_copy(given: Given, settings: Mapping[str, Any]) -> Given:
    """This is right as long as no ``__init__`` of the user's has worked with those settings."""
    for cls in type(given).__mro__[:-1]:
        if "__dataclass_fields__" not in vars(cls) and "__init__" in vars(cls):
            code = vars(cls)["__init__"].__code__
            for name in settings.keys() & {*code.co_names, *code.co_varnames, *code.co_consts}:
                raise _entangled(given, name)
    variant = copy.copy(given)
    vars(variant).update(settings)
    if "_given" in vars(given):
        vars(variant)["_given"] = vars(given)["_given"].union(settings)
    variant.__post_init__()
    return variant


def _entangled(given: Settings, setting: str) -> InputError:
    return InputError(
        f"Cannot change the {setting} of {type(given).__name__}, since its __init__ uses that "
        "together with arguments that are not fields. Make the class a frozen dataclass with a "
        "field for each argument, or run it as it is, with trials=0."
    )
