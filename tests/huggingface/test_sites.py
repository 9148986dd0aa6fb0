import time

import pytest
import transformers

import fewsync
from benchmarks.failures.cluster import Cluster
from benchmarks.failures.site import Job, enter
from tests.distributed.test_sites import in_namespaces
from tests.huggingface.support import make_lm, make_trainer
from tests.ranks import in_processes
from tests.support import flat


def _site(host, lighthouse, folder, late):
    enter(host.namespace)
    rates = {}

    class Cues(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            (folder / f"ready-{late}").touch()
            while not (folder / ("begun" if late else "ready-True")).exists():
                time.sleep(0.01)

        def on_step_end(self, args, state, control, optimizer, **kwargs):
            rates[state.global_step] = optimizer.param_groups[0]["lr"]
            time.sleep(0.05)
            if state.global_step == 8:
                (folder / "begun").touch()

    options = {"algorithm": fewsync.DiLoCo(), "sync_every": 4, "lighthouse": lighthouse}
    trainer = make_trainer(folder, {"max_steps": 60}, model=make_lm(int(late)), **options)
    trainer.add_callback(Cues())
    trainer.train()
    return flat(trainer.model).tolist(), rates


@pytest.mark.slow
@in_namespaces
def test_a_trainer_that_joins_late_takes_up_the_runs_step_and_rate(tmp_path):
    with Cluster(Job()) as cluster:
        cluster.start_lighthouse()
        sites = ((cluster.hosts[n], cluster.address, tmp_path, bool(n)) for n in range(2))
        (first, all_rates), (second, rates) = in_processes(_site, *sites)
    assert first == second
    assert 8 < min(rates) < max(rates) == 60
    assert rates == {step: all_rates[step] for step in range(min(rates), 61)}


def _first_batches(host, lighthouse, folder, number, arguments):
    enter(host.namespace)
    options = {"algorithm": fewsync.DiLoCo(), "sync_every": 2, "lighthouse": lighthouse}
    trainer, batches = make_trainer(folder, arguments | {"max_steps": 20}, **options), []

    def note(model, args, inputs):
        batches.append(inputs["input_ids"].tolist())
        (folder / str(number)).touch()
        while not (folder / str(1 - number)).exists():
            time.sleep(0.01)
        time.sleep(0.05)

    trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    try:
        trainer.train()
    except fewsync.InputError as error:
        return str(error)
    return batches[:3]


@pytest.mark.slow
@in_namespaces
@pytest.mark.parametrize("arguments", [{}, {"data_seed": 1}], ids=["default", "one data_seed"])
def test_sites_do_not_take_the_same_batches(tmp_path, arguments):
    with Cluster(Job(timeout=3)) as cluster:
        cluster.start_lighthouse()
        sites = ((cluster.hosts[n], cluster.address, tmp_path, n, arguments) for n in range(2))
        first, second = in_processes(_first_batches, *sites)
    assert first != second
    assert sum("same batches as another" in end for end in (first, second)) == bool(arguments)
