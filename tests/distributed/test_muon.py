"""SparseLoCo around an inner optimizer that works on whole matrices."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import fewsync
from tests.contracts import reference
from tests.contracts.drivers import Federation
from tests.contracts.reference import assert_same


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="This torch has no Muon.")
def test_sparseloco_around_muon_resumes_in_mid_round(two_ranks):
    def matrices_only():
        torch.manual_seed(0)
        layers = nn.Linear(4, 1100, bias=False), nn.Tanh(), nn.Linear(1100, 3, bias=False)
        return nn.Sequential(*layers).double()

    muon = partial(torch.optim.Muon, lr=0.02)
    job = Federation(fewsync.SparseLoCo(retain=0.5), matrices_only)

    def work(rank):
        (inputs, targets), saved = job.clients[rank], [None, None]
        for steps in (4, 5):
            model = job.make_model()
            inner = muon(model.parameters())
            optimizer = fewsync.LocalOptimizer(model, job.algorithm, sync_every=3, inner=inner)
            for part, state in zip((model, optimizer), saved, strict=True):
                if state:
                    part.load_state_dict(state)
            for _ in range(steps):
                optimizer.zero_grad()
                job.loss(model(inputs), targets).backward()
                optimizer.step()
            saved = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
        optimizer.finish()
        return model.state_dict()

    for found in two_ranks(work):
        assert_same(found, reference.sparseloco(job, muon))
