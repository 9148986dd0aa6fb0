"""Every public class and function says what each argument is, and shows an example."""

import importlib
import inspect
import re

import pytest

import fewsync

PACKAGES = (
    *("algorithms", "data", "flower", "geometry", "huggingface", "models", "reports", "rules"),
    *("studies", "robust"),
)


def public_things():
    for extra in ("flwr", "transformers"):
        pytest.importorskip(extra)
    modules = map(importlib.import_module, ("fewsync", *(f"fewsync.{name}" for name in PACKAGES)))
    things = (getattr(module, name) for module in modules for name in module.__all__)
    return {thing for thing in things if callable(thing)}


def undocumented_arguments(thing):
    made_by = thing.__init__ if inspect.isclass(thing) else thing
    if not inspect.isfunction(made_by) or not made_by.__module__.startswith("fewsync"):
        return set()
    documented = re.findall(r"^ +\**(\w+):", thing.__doc__ or "", re.M)
    arguments = {name for name in inspect.signature(made_by).parameters if name[0] != "_"}
    return arguments - {"self", *documented}


def test_every_argument_is_documented():
    missing = {thing.__name__: undocumented_arguments(thing) for thing in public_things()}
    assert {name: arguments for name, arguments in missing.items() if arguments} == {}


def test_everything_has_an_example():
    things = public_things()
    shown = {thing for thing in things if "Examples:" in (thing.__doc__ or "")}
    # The example of a function shows what it returns too, and each error has its own.
    returned = {getattr(thing, "__annotations__", {}).get("return") for thing in shown}
    bare = things - shown - returned - {fewsync.FewsyncError}
    assert sorted(thing.__name__ for thing in bare) == []
