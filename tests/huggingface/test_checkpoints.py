import pytest
import torch
import transformers
from torch.nn.utils import vector_to_parameters
from torch.utils.data import default_collate

import fewsync
from fewsync.core.errors import InputError
from tests.huggingface.support import make_examples, make_lm, make_trainer, saved_weights, watched
from tests.support import flat

EVERY_FOUR = {"save_strategy": "steps", "save_steps": 4, "eval_strategy": "steps", "eval_steps": 4}
DILOCO = {"algorithm": fewsync.DiLoCo(), "sync_every": 3}


class Stands(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, *args, optimizer, **kwargs):
        for group in optimizer.param_groups:
            group["lr"] = 0.0


def loss_of(weights):
    """The mean over the ranks' evaluation batches, of four examples each."""
    model, examples = make_lm(), make_examples(8)
    vector_to_parameters(weights, model.parameters())
    return sum(model(**default_collate(examples[i : i + 4])).loss.item() for i in (0, 4)) / 2


def test_evaluation_and_saving_use_the_shared_model_and_change_nothing(ranks, tmp_path):
    def run(rank):
        trainer = make_trainer(tmp_path, EVERY_FOUR | {"per_device_eval_batch_size": 4}, **DILOCO)
        last_sync, final = watched(trainer).weights[3], flat(trainer.model)
        losses = [log["eval_loss"] for log in trainer.state.log_history if "eval_loss" in log]
        assert losses == pytest.approx([loss_of(last_sync), loss_of(final)])
        assert saved_weights(tmp_path / "checkpoint-4").equal(last_sync)
        assert saved_weights(tmp_path / "checkpoint-8").equal(final)

        undisturbed = make_trainer(tmp_path, **DILOCO)
        undisturbed.train()
        assert flat(undisturbed.model).equal(final)

    ranks(run)


def test_the_best_model_outlasts_an_early_stop(ranks, tmp_path):
    def run(rank):
        # The highest loss counts as the best, so that it is not the last.
        best = {"load_best_model_at_end": True, "greater_is_better": True, "max_steps": 40}
        callbacks = [transformers.EarlyStoppingCallback()]
        trainer = make_trainer(tmp_path, EVERY_FOUR | best, callbacks=callbacks, **DILOCO)
        assert trainer.train().global_step < 40
        assert flat(trainer.model).equal(saved_weights(trainer.state.best_model_checkpoint))
        assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric

    ranks(run)


def test_the_best_model_is_returned_though_no_save_was_due_at_its_step(ranks, tmp_path):
    def run(rank):
        best = {"load_best_model_at_end": True, "greater_is_better": True, "eval_steps": 1}
        trainer = make_trainer(tmp_path, EVERY_FOUR | best, **DILOCO)
        trainer.train()
        assert trainer.state.best_global_step % 4
        assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric

    ranks(run)


def test_resuming_a_finished_run_takes_no_step(ranks, tmp_path):
    def run(rank):
        arguments = {"save_strategy": "steps", "max_steps": 5}
        first, second = (make_trainer(tmp_path, arguments, **DILOCO) for _ in "12")
        first.train()
        assert second.train(str(tmp_path / "checkpoint-5")).global_step == 5
        assert flat(second.model).equal(flat(first.model))

    ranks(run)


@pytest.mark.parametrize(("overlap", "expected"), [(0, [6, 10, 13]), (2, [8, 12, 13])])
def test_early_stopping_never_compares_a_model_with_itself(ranks, tmp_path, overlap, expected):
    def evaluated(checkpoint=None):
        arguments = EVERY_FOUR | {"save_steps": 2, "eval_steps": 2, "max_steps": 13}
        options = {"algorithm": fewsync.FedAvg(), "sync_every": 5, "overlap": overlap}
        trainer = make_trainer(
            tmp_path,
            arguments | {"load_best_model_at_end": True},
            eval_dataset=make_examples(),
            callbacks=[transformers.EarlyStoppingCallback()],
            **options,
        )
        trainer.train(checkpoint)
        assert flat(trainer.model).equal(saved_weights(tmp_path / "checkpoint-13"))
        return [log["step"] for log in trainer.state.log_history if "eval_loss" in log]

    def run(rank):
        return evaluated(), evaluated(str(tmp_path / "checkpoint-6"))

    assert ranks(run) == [(expected, expected)] * 2


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        (DILOCO, torch.float32),
        (DILOCO, torch.bfloat16),
        (DILOCO | {"inner": False, "compression": "int8"}, torch.float32),
        (DILOCO | {"overlap": 2, "timeout": 60}, torch.float32),
    ],
    ids=["inner", "bf16 weights", "own rule", "in flight"],
)
def test_resuming_is_exact_in_mid_round_and_at_a_sync(ranks, tmp_path, options, dtype):
    def run(rank):
        def train(seed, checkpoint=None, **arguments):
            model = make_lm(seed, attention_dropout=0.2).to(dtype)
            trainer = make_trainer(tmp_path, arguments, model=model, **options)
            trainer.train(checkpoint and str(tmp_path / checkpoint))
            return flat(model)

        whole = train(0, save_strategy="steps", save_steps=2)
        assert train(1, "checkpoint-4").equal(whole)
        assert train(1, "checkpoint-6").equal(whole)

    ranks(run)


def test_a_checkpoint_without_the_ranks_files_is_refused(ranks, tmp_path):
    def run(rank):
        make_trainer(tmp_path, EVERY_FOUR | {"save_only_model": True}, **DILOCO).train()
        with pytest.raises(InputError, match=f"fewsync_rank_{rank}_of_2.pt is missing"):
            make_trainer(tmp_path, **DILOCO).train(resume_from_checkpoint=True)

    ranks(run)


@pytest.mark.parametrize("overlap", [0, 2])
def test_one_rank_goes_on_from_the_last_sync_of_two(ranks, tmp_path, overlap, caplog):
    blocking = {"algorithm": fewsync.FedAvg(), "sync_every": 3}
    options = blocking | {"overlap": overlap}

    def run(rank):
        trainer = make_trainer(tmp_path, {"save_strategy": "steps", "save_steps": 4}, **options)
        trainer.train()
        trainer = make_trainer(tmp_path, **blocking)
        return watched(trainer).weights[3]

    first_sync = ranks(run)[0]
    alone = make_trainer(tmp_path, {"max_steps": 5}, model=make_lm(1), **options)
    alone.add_callback(Stands())
    alone.train(str(tmp_path / "checkpoint-4"))
    assert flat(alone.model).equal(first_sync)
    assert (alone.optimizer.steps, alone.optimizer.stats.syncs) == (5, 2)
    assert "Steps dropped: 1." in caplog.text
