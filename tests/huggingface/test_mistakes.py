import importlib
import os
import re
import sys
from unittest import mock

import pytest
import torch
import transformers
from accelerate import DistributedType

import fewsync
from fewsync.core.errors import InputError
from fewsync.huggingface import Accelerator, Trainer
from tests.huggingface.support import make_lm, make_trainer, reset_accelerate


@pytest.fixture
def accelerator():
    reset_accelerate()
    yield Accelerator(cpu=True)
    reset_accelerate()


@pytest.mark.parametrize("missing", ["accelerate", "transformers"])
def test_a_missing_extra_gives_the_install_command(monkeypatch, missing):
    monkeypatch.setitem(sys.modules, missing, None)
    monkeypatch.delitem(sys.modules, "fewsync.huggingface")
    with pytest.raises(ImportError, match=r"pip install 'fewsync\[transformers\]'"):
        importlib.import_module("fewsync.huggingface")


@pytest.mark.parametrize(
    ("algorithm", "inner", "message"),
    [
        (fewsync.LocalAdam(lr=0.1), True, "lr would be ignored.*inner=False"),
        (fewsync.algorithm("scaffold"), True, "inner=False"),
        (fewsync.LocalAdam(lr=0.1), False, "lr=0.1.*learning_rate=0.01"),
    ],
)
def test_no_setting_is_ignored(tmp_path, algorithm, inner, message):
    with pytest.raises(InputError, match=message):
        make_trainer(tmp_path, algorithm=algorithm, sync_every=2, inner=inner).train()


def test_an_optimizer_that_trainer_cannot_use_is_refused(tmp_path):
    model, algorithm = make_lm(), fewsync.LocalAdam()
    options = {"model": model, "algorithm": algorithm, "sync_every": 2}
    with pytest.raises(InputError, match="only its inner optimizer"):
        make_trainer(tmp_path, optimizers=(fewsync.LocalOptimizer(**options), None), **options)
    adam = torch.optim.Adam(model.parameters())
    with pytest.raises(InputError, match="would go unused"):
        make_trainer(tmp_path, optimizers=(adam, None), inner=False, **options)


@pytest.mark.parametrize(
    "name",
    [n for n in vars(Trainer) if n in vars(transformers.Trainer) and re.match("_[a-z]", n)],
)
def test_a_transformers_that_lacks_an_overridden_method_is_refused(name, tmp_path, monkeypatch):
    monkeypatch.delattr(transformers.Trainer, name)
    with pytest.raises(fewsync.FewsyncError, match=f"needs Trainer.{name},"):
        make_trainer(tmp_path, algorithm=fewsync.DiLoCo(), sync_every=2)


def test_an_optimizer_that_never_syncs_is_refused(accelerator):
    with pytest.raises(InputError, match="Wrap the Adam"):
        accelerator.prepare(torch.optim.Adam(make_lm().parameters()))


def test_sharding_is_refused(accelerator):
    accelerator.state.distributed_type = DistributedType.FSDP
    with pytest.raises(InputError, match="no local steps"):
        accelerator.prepare(make_lm())


def test_ranks_that_accelerate_has_not_noticed_are_refused(ranks):
    def run(rank):
        reset_accelerate()
        with mock.patch.dict(os.environ, clear=True), pytest.raises(InputError, match="cpu=True"):
            Accelerator().prepare(make_lm())

    ranks(run)


@pytest.mark.parametrize("trains_at_first", [False, True])
def test_a_callback_that_freezes_or_unfreezes_is_refused(tmp_path, trains_at_first):
    class Toggles(transformers.TrainerCallback):
        def on_step_end(self, *args, model, **kwargs):
            model.model.norm.requires_grad_(not trains_at_first)

    trainer = make_trainer(tmp_path, algorithm=fewsync.DiLoCo(), sync_every=4, callbacks=[Toggles])
    trainer.model.model.norm.requires_grad_(trains_at_first)
    with pytest.raises(fewsync.InputError, match=r"model\.norm\.weight was (un)?frozen"):
        trainer.train()
