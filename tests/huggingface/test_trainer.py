import time

import pytest
import torch
import transformers
from torch.testing import assert_close
from torch.utils.data import default_collate

import fewsync
from fewsync.huggingface import Trainer
from tests.huggingface.support import (
    Stream,
    make_examples,
    make_lm,
    make_trainer,
    saved_weights,
    watched,
)
from tests.support import flat


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ({"gradient_accumulation_steps": 2}, {}),
        ({"bf16": True}, {"inner": False}),
        ({}, {"train_dataset": Stream(), "compression": "int8"}),
    ],
    ids=["accumulation", "bf16", "stream"],
)
def test_ranks_talk_and_agree_only_at_syncs(ranks, tmp_path, arguments, options):
    def run(rank):
        local = {"algorithm": fewsync.LocalAdam(), "sync_every": 3}
        trainer = make_trainer(tmp_path, arguments, model=make_lm(seed=rank), **local, **options)
        dtypes = set()
        trainer.model.lm_head.register_forward_hook(lambda _, x, y: dtypes.add(y.dtype))
        watcher = watched(trainer)
        assert dtypes == {torch.bfloat16 if "bf16" in arguments else torch.float32}
        assert watcher.steps_that_talked() == [1, 3, 6]  # The first checks the starting weights.
        assert trainer.optimizer.stats.syncs == 3
        return watcher.weights | {"end": flat(trainer.model)}

    first, second = ranks(run)
    assert [step for step in first if first[step].equal(second[step])] == [3, 6, "end"]


def test_sgd_with_a_sync_on_every_step_is_the_stock_trainer(ranks, tmp_path):
    arguments = {
        "optim": "sgd",
        "learning_rate": 0.5,
        "max_grad_norm": 0,
        "gradient_accumulation_steps": 2,
        "logging_steps": 4,
    }

    def run(rank):
        data = {"train_dataset": make_examples(ragged=False)}
        stock = make_trainer(tmp_path, arguments, transformers.Trainer, **data)
        stock_loss = stock.train().training_loss
        ours = make_trainer(tmp_path, arguments, algorithm=fewsync.FedAvg(), sync_every=1, **data)
        assert ours.train().training_loss == pytest.approx(stock_loss)
        assert_close(flat(ours.model), flat(stock.model))

    ranks(run)


def test_two_levels_agree_whether_sharded_or_not_and_resume_exactly(two_sites_of_two, tmp_path):
    arguments = {"max_steps": 4, "optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 0.5}
    arguments |= {
        "save_strategy": "steps",
        "save_steps": 3,
        "eval_strategy": "steps",
        "eval_steps": 2,
    }

    def run(rank):
        from torch.distributed.fsdp import fully_shard

        mesh = torch.distributed.init_device_mesh("cpu", (2, 2), mesh_dim_names=("peers", "site"))

        def trained(name, checkpoint=None, **options):
            model = make_lm(seed=bool(checkpoint))
            model = fully_shard(model, mesh=mesh["site"]) if name == "fsdp" else model
            options |= {"algorithm": fewsync.FedAvgM(), "sync_every": 2, "model": model}
            trainer = make_trainer(tmp_path / name, arguments, **options)
            trainer.train(checkpoint and str(tmp_path / name / checkpoint))
            assert trainer.optimizer.stats.sites == ("site 0", "site 1")
            return saved_weights(tmp_path / name / "checkpoint-4")

        with pytest.raises(fewsync.InputError, match="does not divide the 4 ranks"):
            trained("ddp", ranks_per_site=3)
        replicated, sharded = trained("ddp", ranks_per_site=2), trained("fsdp")
        assert_close(sharded, replicated)
        assert not sharded.allclose(flat(make_lm()))
        assert trained("ddp", "checkpoint-3", ranks_per_site=2).equal(replicated)
        assert trained("fsdp", "checkpoint-3").equal(sharded)

    two_sites_of_two(run)


def test_the_count_of_collectives_sees_a_gradient_all_reduce(ranks, tmp_path):
    def run(rank):
        arguments = {"max_steps": 4, "average_tokens_across_devices": False}
        return watched(make_trainer(tmp_path, arguments, transformers.Trainer)).steps_that_talked()

    assert ranks(run) == [[1, 2, 3, 4]] * 2


def by_hand(rank, algorithm, inner):
    """Eight steps of two batches, each rank taking every other batch."""
    model = make_lm()
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    groups = [group | {"lr": 0.01} for group in groups]
    steps = {"inner": torch.optim.AdamW(groups)} if inner else {"param_groups": groups}
    optimizer = fewsync.LocalOptimizer(model, algorithm, sync_every=3, **steps)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 8)
    examples = make_examples()
    for step in range(8):
        first = 8 * step + 2 * rank
        batch = default_collate([examples[first + offset] for offset in (0, 1, 4, 5)])
        optimizer.zero_grad()
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        schedule.step()
    optimizer.finish()
    return flat(model)


@pytest.mark.parametrize(
    ("algorithm", "inner", "rate"),
    [
        (fewsync.DiLoCo(), True, {}),
        (fewsync.LocalAdam(), False, {}),
        (fewsync.LocalAdam(lr=0.01), False, {"learning_rate": 5e-5}),
    ],
    ids=["inner", "own rule", "own rule and rate"],
)
def test_training_arguments_act_as_in_a_hand_written_loop(ranks, tmp_path, algorithm, inner, rate):
    arguments = rate | {
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "gradient_accumulation_steps": 2,
        "train_sampling_strategy": "sequential",
    }

    def run(rank):
        trainer = make_trainer(tmp_path, arguments, algorithm=algorithm, sync_every=3, inner=inner)
        trainer.train()
        assert_close(flat(trainer.model), by_hand(rank, algorithm, inner))

    ranks(run)


def test_each_way_to_choose_an_optimizer_gives_the_inner_one(ranks, tmp_path):
    class WithSGD(transformers.Trainer):
        def create_optimizer(self, model=None):
            self.optimizer = self.optimizer or torch.optim.SGD(self.model.parameters(), lr=0.01)

    class Mixed(Trainer, WithSGD):
        pass

    def run(rank):
        local, model = {"algorithm": fewsync.FedAvg(), "sync_every": 3}, make_lm()
        given = {"model": model, "optimizers": (torch.optim.SGD(model.parameters(), 0.01), None)}
        results = []
        for way in ({"arguments": {"optim": "sgd"}}, {"cls": Mixed}, given):
            trainer = make_trainer(tmp_path, **local, **way)
            trainer.train()
            results.append(flat(trainer.model))
        assert all(result.equal(results[0]) for result in results)

    ranks(run)


def test_a_second_run_starts_from_the_weights_as_they_are(ranks, tmp_path):
    def run(rank):
        start = make_lm().state_dict()
        trainer = make_trainer(tmp_path, algorithm=fewsync.DiLoCo(), sync_every=3)
        trainer.train()
        first = flat(trainer.model)
        trainer.model.load_state_dict(start)
        trainer.train()
        assert flat(trainer.model).equal(first)

    ranks(run)


def test_ranks_agree_when_the_data_run_out_early(ranks, tmp_path):
    class Overstated(Stream):
        def __len__(self):
            return 80

    def run(rank):
        local = {"algorithm": fewsync.FedAvg(), "sync_every": 5, "train_dataset": Overstated()}
        trainer = make_trainer(tmp_path, {"max_steps": -1, "num_train_epochs": 1}, **local)
        assert trainer.train().global_step == 16 < trainer.state.max_steps
        return flat(trainer.model)

    assert torch.equal(*ranks(run))


class ClipsItsUpdate(fewsync.FedAvg):
    def finish(self, worker):
        return {"delta": super().finish(worker)["delta"].clamp(-1e-3, 1e-3)}


def test_an_algorithms_finish_acts_on_the_trainers_own_optimizer(ranks, tmp_path):
    def run(rank):
        trainer = make_trainer(tmp_path, algorithm=ClipsItsUpdate(), sync_every=4)
        trainer.train()
        return (flat(trainer.model) - flat(make_lm())).abs().max().item()

    assert ranks(run) == [pytest.approx(2e-3, rel=1e-3)] * 2


def test_with_auto_the_ranks_take_equal_rounds_since_they_also_meet_to_log(ranks, tmp_path):
    def run(rank):
        class Slow(transformers.TrainerCallback):
            def on_step_end(self, *args, **kwargs):
                time.sleep(0.05 * rank)

        options = {"algorithm": fewsync.DiLoCo(), "sync_every": "auto", "callbacks": [Slow()]}
        trainer = make_trainer(tmp_path, {"max_steps": 24, "logging_steps": 1}, **options)
        trainer.train()
        return flat(trainer.model), trainer.optimizer.stats.syncs

    (first, syncs), (second, _) = ranks(run)
    assert first.equal(second)
    assert syncs >= 3
