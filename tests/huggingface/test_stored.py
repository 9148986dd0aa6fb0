"""Checkpoints that version 0.1's `Trainer` saved carry on to the numbers that it reached.

With that version on the path, this makes the files::

    torchrun --nproc-per-node=2 -m tests.huggingface.test_stored
"""

import shutil
from pathlib import Path

import pytest
import torch

import fewsync
from tests.huggingface.support import make_lm, make_trainer
from tests.support import flat

FOLDER = Path(__file__).parents[1] / "stored" / "trainer-0.1"
CASES = {"inner": True, "own-rule": False}


def trained(name, folder, seed, checkpoint=None, **arguments):
    options = {"algorithm": fewsync.DiLoCo(), "sync_every": 3, "inner": CASES[name]}
    trainer = make_trainer(folder, arguments, model=make_lm(seed), **options)
    trainer.train(checkpoint)
    return flat(trainer.model)


@pytest.mark.parametrize("name", CASES)
def test_it_carries_on_to_the_same_numbers(name, ranks, tmp_path):
    def run(rank):
        return trained(name, tmp_path, 1, str(FOLDER / name / "checkpoint-4"))

    for found in ranks(run):
        torch.testing.assert_close(found, torch.load(FOLDER / name / "end.pt"))


if __name__ == "__main__":
    for case in CASES:
        weights = trained(case, FOLDER / case, 0, save_strategy="steps", save_steps=4)
        torch.distributed.barrier()
        if torch.distributed.get_rank() == 0:
            torch.save(weights, FOLDER / case / "end.pt")
            shutil.rmtree(FOLDER / case / "checkpoint-8")
            (FOLDER / case / "checkpoint-4" / "training_args.bin").unlink()  # It holds a path.
