"""Copies a user's algorithm or aggregator with new settings, and keeps all else about it."""

import copy
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, TypeVar

from fewsync.core.errors import InputError
from fewsync.core.settings import Settings
from fewsync.simulation.fingerprint import fingerprint

Given = TypeVar("Given", bound=Settings)


def with_settings(given: Given, settings: Mapping[str, Any]) -> Given:
    """Returns `given` with `settings` changed, without modifying the original.

    Unlike `dataclasses.replace`, this keeps attributes that are not fields, such as arguments of
    the class's own ``__init__``. A value that the class computes from a setting is computed again.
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
    """Returns a copy with `settings` assigned directly, without calling ``__init__``.

    That is only correct if the user's ``__init__`` does not use those settings, so this raises if
    it does.
    """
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
