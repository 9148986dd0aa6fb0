"""Algorithms that ask about their client, on real ranks."""

import copy

import pytest
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

import fewsync
from tests.distributed.loops import DATA
from tests.support import assert_same_model, make_mlp


class Asks(fewsync.FedVARP):
    asks_for = ("client", "examples", "full_loss")

    def begin(self, worker):
        worker.state = {"rate": worker.full_loss * worker.examples / (worker.client + 50)}

    def step(self, worker, gradient):
        g = gradient(worker.y)
        worker.y -= worker.state["rate"] * gradient.loss * worker.full_loss * g


def build(data, model=None, **options):
    model = model or make_mlp(width=70)
    facts = {
        "examples": len(data[1]),
        "full_loss": lambda: F.cross_entropy(model(data[0]), data[1]),
    }
    return model, fewsync.LocalOptimizer(model, Asks(), sync_every=2, facts=facts, **options)


def train(model, optimizer, data, steps):
    def closure():
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(data[0]), data[1])).backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)


def simulated(clients, **options):
    options |= {"rounds": 3, "local_steps": 2, "batch_size": None, "weighting": "uniform"}
    return fewsync.simulate(make_mlp(width=70), clients, Asks(), **options)


def resumed(run, data, **options):
    saved, run = copy.deepcopy([part.state_dict() for part in run]), build(data, **options)
    for part, state in zip(run, saved, strict=True):
        part.load_state_dict(state)
    return run


def test_personal_and_compressed_ranks_resume_to_the_simulators_result(two_ranks):
    options = {"personal": ["2.*"], "compression": "int8"}

    def work(rank):
        run = build(DATA[rank], **options)
        for steps in (3, 1):  # in mid-round, and at a sync
            train(*run, DATA[rank], steps)
            run = resumed(run, DATA[rank], **options)
        train(*run, DATA[rank], 2)
        return run[0].state_dict()

    expected = simulated(DATA[:2], **options)
    for rank, state in enumerate(two_ranks(work)):
        (found := make_mlp(width=70)).load_state_dict(state)
        assert_same_model(found, expected.client_model(rank))


def test_a_rank_that_resumes_from_anothers_state_keeps_its_own_facts(two_ranks):
    def start(rank):
        train(*(run := build(DATA[rank])), DATA[rank], 2)
        return [part.state_dict() for part in run]

    def work(rank):
        for part, state in zip(run := build(DATA[rank]), saved, strict=True):
            part.load_state_dict(state)
        train(*run, DATA[rank], 4)
        return run[0].state_dict()

    saved, found = two_ranks(start)[0], make_mlp(width=70)
    found.load_state_dict(two_ranks(work)[1])
    assert_same_model(found, simulated(DATA[:2]).model)


def test_the_ranks_of_a_site_are_one_client(two_ranks):
    inputs, targets = (part[:4] for part in DATA[0])

    def work(rank):
        import torch.distributed as dist

        alone, data = dist.new_subgroups(1)[0], (inputs[rank::2], targets[rank::2])
        run = build(data, DistributedDataParallel(make_mlp(width=70)), group=alone)
        train(*run, data, 6)
        return run[0].module.state_dict()

    for state in two_ranks(work):
        (found := make_mlp(width=70)).load_state_dict(state)
        assert_same_model(found, simulated([(inputs, targets)]).model)


@pytest.mark.parametrize(
    ("algorithm", "options", "message"),
    [
        (fewsync.QFedAvg(), {}, r'QFedAvg asks for worker.full_loss.*facts={"full_loss"'),
        (fewsync.QFedAvg(), {"facts": {"full_loss": 0.5}}, "must be a function"),
        (fewsync.FedAvg(), {"facts": {"example": 3}}, "examples"),
        (fewsync.FedAvg(), {"facts": {"client": 3}}, "The client is the rank"),
        (fewsync.FedVARP(), {"lighthouse": "127.0.0.1:1"}, "FedVARP counts on a fixed set"),
    ],
)
def test_what_the_optimizer_cannot_know_is_refused(algorithm, options, message):
    with pytest.raises(fewsync.InputError, match=message):
        fewsync.LocalOptimizer(make_mlp(), algorithm, sync_every=2, **options)


def test_the_loss_of_a_gradient_needs_a_closure():
    model, optimizer = build(DATA[0])
    F.cross_entropy(model(DATA[0][0]), DATA[0][1]).backward()
    with pytest.raises(fewsync.InputError, match=r"gradient\.loss.*returns the loss"):
        optimizer.step()
