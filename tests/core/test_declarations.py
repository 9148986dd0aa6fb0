"""One declaration gives a setting its argument, its help, its key and its flag."""

import inspect
from dataclasses import dataclass
from typing import Annotated

import pytest
import torch
from torch import nn

import fewsync
from fewsync.core.declarations import Help, declarations, declared_by, documented_arguments
from fewsync.core.settings import Count, Settings
from fewsync.experiments.resolving import resolve
from fewsync.simulation.options import Options
from fewsync.simulation.training import Training


@dataclass(frozen=True, kw_only=True)
class Pace(Settings):
    steps: Annotated[Count | None, Help("The number of steps. " * 9)] = None
    rate: Annotated[float, Help("The rate.")] = 0.5


@declared_by(Pace)
def walk(given) -> dict:
    """Walks.

    Returns:
        What it was given.
    """
    return given


def test_a_function_takes_and_documents_the_declared_fields():
    assert (
        str(inspect.signature(walk)) == "(*, steps: int | None = None, rate: float = 0.5) -> dict"
    )
    steps = ("The number of steps. " * 9).strip()
    assert documented_arguments(walk) == {"steps": steps, "rate": "The rate."}


def test_a_function_can_tell_a_given_value_from_an_equal_default():
    assert (walk(), walk(rate=0.5)) == ({}, {"rate": 0.5})


def test_a_misspelt_argument_is_named():
    with pytest.raises(fewsync.InputError, match="Did you mean 'steps'"):
        walk(step=1)
    with pytest.raises(fewsync.InputError, match="belongs to the algorithm"):
        walk(lr=1)


def test_python_and_the_command_have_the_same_defaults():
    config = resolve()
    for function in (fewsync.simulate, fewsync.compare):
        parameters = inspect.signature(function).parameters
        for name in declarations(Training).keys() - {"seed"}:
            assert parameters[name].default == getattr(config, name)


def test_a_run_stored_before_a_setting_existed_had_its_default(tmp_path, monkeypatch):
    def run(**options):
        model, clients = nn.Linear(3, 3), [(torch.eye(3), torch.arange(3))]
        return fewsync.simulate(model, clients, fewsync.FedAvg(), checkpoint=tmp_path, **options)

    with monkeypatch.context() as earlier:
        identity = Options.identity
        earlier.setattr(
            Options, "identity", lambda o: {n: v for n, v in identity(o).items() if n != "lr_decay"}
        )
        run(rounds=1)
    with pytest.raises(fewsync.InputError, match="lr_decay changed"):
        run(rounds=2, resume=True, lr_decay=0.5)
    assert run(rounds=2, resume=True).round == 2
