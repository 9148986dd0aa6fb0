import accelerate
import pytest
import torch
from accelerate.utils import ProjectConfiguration
from safetensors.torch import load_model
from torch.testing import assert_close
from torch.utils.data import DataLoader

import fewsync
from fewsync.huggingface import Accelerator
from tests.huggingface.support import Stream, collectives, make_examples, make_lm, reset_accelerate
from tests.support import flat


class Script:
    """What a user of Accelerate writes, taken a step at a time."""

    def __init__(self, make_optimizer, data=None, cls=Accelerator, seed=0, **options):
        reset_accelerate()
        self.accelerator = cls(cpu=True, gradient_accumulation_steps=2, **options)
        model = make_lm(seed)
        optimizer = make_optimizer(model)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        loader = DataLoader(data or make_examples(), batch_size=2)
        prepared = self.accelerator.prepare(model, optimizer, schedule, loader)
        self.model, self.optimizer, self._schedule, self.loader = prepared

    def steps(self):
        for batch in self.loader:
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(self.model(**batch).loss)
                self.optimizer.step()
                self._schedule.step()
                self.optimizer.zero_grad()
            if self.accelerator.sync_gradients:
                yield flat(self.model)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5)


def diloco(model):
    inner = torch.optim.AdamW(model.parameters(), lr=0.01)
    return fewsync.LocalOptimizer(model, fewsync.DiLoCo(), sync_every=3, inner=inner)


@pytest.mark.parametrize("data", [None, Stream()], ids=["list", "stream"])
def test_ranks_talk_and_agree_only_at_syncs(ranks, data):
    def run(rank):
        script = Script(diloco, data, seed=rank, mixed_precision="bf16")
        weights, counts = {}, [collectives()]
        for step, after_step in enumerate(script.steps(), start=1):
            weights[step] = after_step
            counts.append(collectives())
        assert [step for step in weights if counts[step] > counts[step - 1]] == [1, 3, 6]
        script.optimizer.finish()
        return weights | {"end": flat(script.model)}

    first, second = ranks(run)
    assert [step for step in first if first[step].equal(second[step])] == [3, 6, "end"]


def test_sgd_with_a_sync_on_every_step_is_the_stock_accelerator(ranks):
    def local(model):
        return fewsync.LocalOptimizer(model, fewsync.FedAvg(), sync_every=1, inner=sgd(model))

    def run(rank):
        stock = list(Script(sgd, cls=accelerate.Accelerator).steps())
        assert_close(list(Script(local).steps()), stock)

    ranks(run)


def test_a_state_saved_in_mid_round_holds_the_shared_model_and_resumes_exactly(ranks, tmp_path):
    def run(rank):
        def script(seed):
            project = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True)
            return Script(diloco, seed=seed, project_config=project)

        whole, weights = script(0), []
        for after_step in whole.steps():
            weights.append(after_step)
            if len(weights) == 4:
                folder = whole.accelerator.save_state()
        saved = make_lm(seed=1)
        load_model(saved, folder / "model.safetensors")
        assert flat(saved).equal(weights[2])

        for resumed in (whole, script(1)):
            resumed.accelerator.load_state()
            resumed.loader = accelerate.skip_first_batches(resumed.loader, 8)
            assert_close(list(resumed.steps()), weights[4:], rtol=0, atol=0)

    ranks(run)


def test_a_step_that_overflowed_is_known_as_skipped():
    reset_accelerate()
    accelerator, model, skipped = Accelerator(cpu=True), torch.nn.Linear(2, 1), []
    accelerator.scaler = torch.amp.GradScaler("cpu")
    model, optimizer = accelerator.prepare(model, diloco(model))
    for factor in (1, torch.inf, 1):
        optimizer.zero_grad()
        accelerator.backward(factor * model(torch.ones(2)).sum())
        optimizer.step()
        skipped.append(accelerator.optimizer_step_was_skipped)
    assert skipped == [False, True, False]
    assert optimizer.stats.syncs == 1


def test_one_shared_model_is_not_scored_at_two_steps():
    reset_accelerate()
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = fewsync.LocalOptimizer(model, fewsync.FedAvg(lr=1), sync_every=32)
    model, optimizer = Accelerator(cpu=True).prepare(model, optimizer)

    def train_and_score(sync):
        optimizer.zero_grad()
        model(torch.ones(1)).backward()
        optimizer.step()
        if sync:
            optimizer.sync()
        with optimizer.shared_model():
            return model.weight.item()

    assert [train_and_score(sync=True) for _ in range(2)] == [-1, -2]
    with pytest.raises(fewsync.InputError, match=r"same model at step 3.*optimizer\.sync\(\)"):
        train_and_score(sync=False)
