"""An upload that the algorithm packs arrives whole, whoever carries it."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch

import fewsync
from tests.contracts import reference
from tests.contracts.drivers import Federation, needs
from tests.contracts.reference import assert_same
from tests.support import make_mlp

pytestmark = needs("memory")

two_chunks_and_a_bit = partial(make_mlp, width=1100)
ADAMW = partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1)


def sparse_job(cls=fewsync.SparseLoCo, weighting="uniform", compression=None, **settings):
    options = {"rounds": 4, "weighting": weighting, "compression": compression}
    return Federation(cls(**settings), two_chunks_and_a_bit, **options)


@needs("own step")
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"bits": 1, "density": 0.01, "error_decay": 0.5},
        {"bits": None, "density": 0.3},
        {"retain": 0.5, "error_decay": 1.0, "server_lr": 1.3},
    ],
    ids=str,
)
def test_sparseloco_is_torchs_adamw_and_error_feedback(settings, train):
    job = sparse_job(**ADAMW.keywords, **settings)
    assert_same(train(job), reference.sparseloco(job, ADAMW))


@needs("foreign step")
def test_sparseloco_around_another_optimizer(train):
    job = sparse_job(retain=0.5)
    assert_same(train(job), reference.sparseloco(job, partial(torch.optim.SGD, lr=1e-3)))


@needs("own step", "weighting")
def test_packed_uploads_count_by_examples(train):
    job = sparse_job(weighting="examples", **ADAMW.keywords)
    assert_same(train(job), reference.sparseloco(job, ADAMW))


@needs("own step", "compression")
def test_compression_passes_over_what_is_packed(train):
    job = sparse_job(compression="int8", **ADAMW.keywords)
    assert_same(train(job), reference.sparseloco(job, ADAMW))


@dataclass(frozen=True, kw_only=True)
class Halved(fewsync.SparseLoCo):
    def finish(self, worker):
        return {"delta": super().finish(worker)["delta"] / 2}


@needs("own step")
def test_a_subclass_may_change_an_upload_that_still_fits(train):
    expected = reference.sparseloco(sparse_job(server_lr=0.5), ADAMW)
    assert_same(train(sparse_job(Halved, **ADAMW.keywords)), expected)
