"""Several cores that share one client's steps."""

import pytest
import torch
from torch import nn

import fewsync
from fewsync.engines import choice
from fewsync.engines.compiled import runtime
from tests.compiled.test_operations import Applied, compiled, statements_of
from tests.support import flat, make_clients


@pytest.mark.parametrize(
    ("cores", "clients", "size"), [(2, 1, 2), (2, 5, 1), (8, 5, 2), (16, 5, 3), (16, 100, 1)]
)
def test_cores_that_would_be_idle_join_teams(cores, clients, size):
    assert choice._team_size(cores, clients) == size


@pytest.mark.parametrize(("sizes", "workers"), [([22], 2), ([22], 3), ([22, 11, 11], 4)])
def test_teams_repeat_themselves_and_agree_with_the_loop(sizes, workers, monkeypatch):
    monkeypatch.setattr(choice, "_TEAM_BYTES", 0)
    teams, run = set(), runtime.Runtime._run_team
    monkeypatch.setattr(
        runtime.Runtime, "_run_team", lambda self, rows: teams.add(self._cores) or run(self, rows)
    )
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(64, 64, 3, padding=1), nn.Flatten(), nn.Dropout(), nn.Linear(64 * 7 * 7, 3)),
    ).double()
    clients, algorithm = make_clients(sizes, (3, 16, 16)), fewsync.FedAvg(lr=0.01, clip_norm=1.0)
    first, second, expected = (
        fewsync.simulate(
            model, clients, algorithm, rounds=2, batch_size=11, engine=engine, workers=workers
        ).model
        for engine in ("compiled", "compiled", "loop")
    )
    assert teams == {workers if len(sizes) == 1 else 2}
    assert flat(first).equal(flat(second))
    torch.testing.assert_close(first.state_dict(), expected.state_dict(), rtol=0, atol=1e-11)


def test_ctrl_c_on_the_first_core_releases_the_others(monkeypatch):
    run = runtime._run_core

    def interrupted(rows, core, bases):
        if not core:
            raise KeyboardInterrupt
        return run(rows, core, bases)

    monkeypatch.setattr(runtime, "_run_core", interrupted)
    with pytest.raises(KeyboardInterrupt):
        compiled(Applied(torch.exp, [(3,)]), cores=3)


def test_an_index_out_of_range_on_another_core_is_noticed():
    indices = torch.zeros(4096, dtype=torch.int64)
    model = Applied(lambda table: table.detach()[indices] * table[0], [(5, 16)])
    traced = statements_of(model)
    compiled(model, traced=traced, cores=2)
    indices[-1] = 5
    with pytest.raises(IndexError):
        compiled(model, traced=traced, cores=2)
