"""What users program against is kept. Additions are welcome; a changed or lost line is a break.

After an addition, rewrite the record with `python -m tests.test_public_surface`.
"""

import importlib
import inspect
from pathlib import Path

import pytest
import typer

import fewsync
from fewsync.algorithms.catalogue import ALGORITHMS
from fewsync.cli import app
from fewsync.data import DATASETS
from fewsync.experiments.comparison.plan import Tuning
from fewsync.experiments.config import RunConfig
from fewsync.experiments.recipes import RECIPES
from fewsync.models import MODELS

RECORD = Path(__file__).with_name("public_surface.txt")
PACKAGES = (
    *("algorithms", "data", "flower", "geometry", "huggingface", "models", "reports", "rules"),
    *("studies", "robust"),
)


def signature(function):
    """Without annotations, which no caller depends on."""

    def bare(p):
        default = getattr(p.default, "__name__", p.default) if p.default is not p.empty else p.empty
        return p.replace(annotation=p.empty, default=default)

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([bare(p) for p in parameters if p.name != "self"]))


def own_members(cls):
    """An override has its base's signature, and another library's class is that library's."""
    for name, value in sorted(vars(cls).items()):
        if not name.startswith("_") and not any(hasattr(base, name) for base in cls.__bases__):
            yield name + signature(value) if inspect.isfunction(value) else name


def names(package):
    for name in sorted(package.__all__):
        thing, path = getattr(package, name), f"{package.__name__}.{name}"
        made_by = thing.__init__ if inspect.isclass(thing) else thing
        if package is not fewsync and name in fewsync.__all__ and thing is getattr(fewsync, name):
            yield f"{path} is fewsync.{name}: True"
        elif inspect.isfunction(made_by) and made_by.__module__.startswith("fewsync"):
            yield path + signature(made_by)
        else:
            yield path
        if inspect.isclass(thing) and (package is fewsync or name not in fewsync.__all__):
            fields = getattr(thing, "__dataclass_fields__", ())
            yield from (f"{path}.{member}" for member in own_members(thing) if member not in fields)


def flags(command, path):
    command = command.make_context(path, [], resilient_parsing=True).command  # A study's is lazy.
    yield " ".join([path, *(flag for parameter in command.params for flag in parameter.opts)])
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from flags(subcommand, f"{path} {name}")


def surface():
    for package in ("fewsync", *(f"fewsync.{name}" for name in PACKAGES)):
        yield from names(importlib.import_module(package))
    yield from flags(typer.main.get_command(app), "$ fewsync")
    for name, field in (RunConfig.model_fields | Tuning.model_fields).items():
        yield f"setting {name}={field.default}"
    catalogues = {"algorithm": ALGORITHMS, "dataset": DATASETS, "model": MODELS, "recipe": RECIPES}
    for kind, catalogue in catalogues.items():
        yield from (f"{kind} {name}" for name in catalogue)


def test_the_public_surface_is_as_recorded():
    for extra in ("flwr", "transformers"):
        pytest.importorskip(extra)
    assert list(surface()) == RECORD.read_text(encoding="utf-8").splitlines()


if __name__ == "__main__":
    RECORD.write_text("\n".join(surface()) + "\n", encoding="utf-8")
