"""FADAS and FedBuff against an event loop written from their descriptions."""

from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fewsync
from fewsync.core.seeding import Purpose, derive, generator
from fewsync.simulation.schedule import training_times
from tests.support import ENGINES, flat, make_clients

CLIENTS, CONCURRENCY, BUFFER, ROUNDS = 12, 7, 3, 25


def duration(client, number, large_delays=False):
    """Draws a client's training time one number at a time, as stored runs did."""
    speed = derive(0, Purpose.SPEED, client) / 2**64
    slow = (50, 80) if large_delays else (5, 8)
    low, high = (1, 2) if speed < 0.64 else (3, 5) if speed < 0.92 else slow
    return low + (high - low) * (derive(0, Purpose.DURATION, number, client) / 2**64)


def event_loop(x, clients, server_step, duration):
    """Only the random draws are the package's."""
    training, now, staleness, times = {}, 0.0, [], []
    for step in range(ROUNDS):
        idle = [i for i in range(CLIENTS) if i not in training]
        rng = generator(0, Purpose.COHORT, step + 1)
        for rank in rng.choice(len(idle), CONCURRENCY - len(training), replace=False):
            inputs, targets = (t.numpy() for t in clients[idle[rank]])
            y = x.copy()
            for _ in range(2):
                y -= 0.05 * 0.9**step * 2 * inputs.T @ (inputs @ y - targets[:, 0]) / len(inputs)
            training[idle[rank]] = now + duration(idle[rank], step + 1), step, y - x
        first = sorted(training, key=lambda i: training[i][0])[:BUFFER]
        arrived = [training.pop(i) for i in first]
        now, late = arrived[-1][0], np.array([step - sent for _, sent, _ in arrived])
        x = x + server_step(np.array([update for *_, update in arrived]), late)
        staleness.append(late.max())
        times.append(now)
    return x, staleness, times


def fedbuff_step():
    return lambda updates, late: (updates / np.sqrt(1 + late)[:, None]).mean(0)


def fadas_step():
    m, v, vmax = np.zeros((3, 4))

    def step(updates, late):
        m[:] = 0.9 * m + 0.1 * updates.mean(0)
        v[:] = 0.99 * v + 0.01 * updates.mean(0) ** 2
        vmax[:] = np.maximum(vmax, v)
        return 0.1 / (late.max() if late.max() > 2 else 1) * m / (np.sqrt(vmax) + 1e-8)

    return step


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("name", "settings", "server_step"),
    [
        ("fedbuff", {}, fedbuff_step),
        ("fadas", {"server_lr": 0.1, "delay_adaptive": True, "max_delay": 2}, fadas_step),
    ],
)
def test_against_an_event_loop(name, settings, server_step, engine):
    model = nn.Linear(4, 1, bias=False).double()
    clients = [(x, y[:, None].double()) for x, y in make_clients(range(3, 3 + CLIENTS))]
    result = fewsync.simulate(
        model,
        clients,
        fewsync.algorithm(name, lr=0.05, concurrency=CONCURRENCY, **settings),
        rounds=ROUNDS,
        clients_per_round=BUFFER,
        local_steps=2,
        batch_size=None,
        loss=F.mse_loss,
        weighting="uniform",
        lr_decay=0.9,
        engine=engine,
    )
    x, staleness, times = event_loop(flat(model).numpy(), clients, server_step(), duration)
    assert max(staleness) > 2
    torch.testing.assert_close(flat(result.model), torch.from_numpy(x), rtol=0, atol=1e-10)
    assert [record["staleness"] for record in result.history] == staleness
    assert [record["virtual_time"] for record in result.history] == times
    assert [record["bytes_down"] // 32 for record in result.history[:2]] == [CONCURRENCY, BUFFER]


@pytest.mark.parametrize(("large", "slow"), [(False, (5, 8)), (True, (50, 80))])
def test_speed_classes_are_fixed_and_in_proportion(large, slow):
    def classes(number):
        times = training_times(range(5000), number, 0, large)
        assert times[:500] == [duration(client, number, large) for client in range(500)]
        return [next(b for b in [(1, 2), (3, 5), slow] if b[0] <= t < b[1]) for t in times]

    assert classes(1) == classes(2)
    shares = Counter(classes(1))
    assert [shares[band] / 5000 for band in sorted(shares)] == pytest.approx(
        [0.64, 0.28, 0.08], abs=0.02
    )
