"""An algorithm that uploads nothing still keeps its clients' memory."""

import pytest

import fewsync
from fewsync import Privacy, robust
from tests.support import ENGINES, assert_same_model, make_clients, make_mlp, plain_fedavg

CLIENTS = make_clients([6, 6, 6])


class Alone(fewsync.Algorithm):
    def init_memory(self, x):
        return {"own": x.clone()}

    def begin(self, worker):
        worker.y.copy_(worker.memory["own"])

    def step(self, worker, gradient):
        worker.y -= worker.round.lr * gradient(worker.y)

    def finish(self, worker):
        worker.memory["own"].copy_(worker.y)
        return {}

    def apply(self, x, state, mean, round):
        pass

    def client_weights(self, x, memory):
        return memory["own"]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "options", [{}, {"aggregator": robust.Krum(0)}, {"privacy": Privacy(1, 0, adaptive=True)}]
)
def test_in_simulation(options, engine):
    steps = {"rounds": 3, "local_steps": 2, "batch_size": None, "engine": engine}
    result = fewsync.simulate(make_mlp(), CLIENTS, Alone(), **steps, **options)
    assert result.engine == engine
    assert_same_model(result.client_model(1), plain_fedavg(make_mlp(), CLIENTS[1:2], 3, 2, lr=0.1))


def test_on_flower():
    pytest.importorskip("flwr")
    from flwr.app import ConfigRecord

    from fewsync.flower import client_model, to_record
    from tests.flower.support import STEPS, fewsync_grid, strategy_for

    model, grid = make_mlp(), fewsync_grid(Alone(), make_mlp(), CLIENTS[:1])
    strategy = strategy_for(Alone(), model, min_evaluate_nodes=1)
    arrays = strategy.start(grid, to_record(model.state_dict()), 3).arrays
    strategy.fraction_evaluate = 1
    (message,) = strategy.configure_evaluate(3, arrays, ConfigRecord(), grid)
    own = client_model(message, grid.contexts[100], Alone(), model)
    assert_same_model(own, plain_fedavg(make_mlp(), CLIENTS[:1], 3, STEPS, lr=0.1))
