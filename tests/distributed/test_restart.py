"""The language-model example under torchrun, with a rank or a whole site killed in mid-round."""

import re
import sys
from pathlib import Path

import psutil
import pytest
import torch

from tests.ranks import free_port, output_of, output_on_two_ranks, started, torchrun

EXAMPLE = Path(__file__).parents[2] / "examples" / "char_transformer.py"


@pytest.mark.slow
def test_a_killed_rank_loses_only_the_work_since_the_checkpoint(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("".join(f"{n} times three is {3 * n}. " for n in range(300)))

    def script(folder):
        settings = "--steps=40", "--sync-every=8", "--save-every=10"
        return EXAMPLE, text, *settings, "--checkpoints", tmp_path / folder

    with started(torchrun("--max-restarts=1", *script("killed"))) as launcher:
        assert any(line.startswith("step 10:") for line in launcher.stdout)
        psutil.Process(launcher.pid).children()[-1].kill()
        output = launcher.communicate(timeout=200)[0]
    assert launcher.returncode == 0, output
    assert 10 <= int(re.search(r"starting from step (\d+)", output)[1]) < 40

    output_on_two_ranks(*script("whole"))
    found, expected = (torch.load(tmp_path / folder / "model.pt") for folder in ("killed", "whole"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


SCRIPT = """
import pathlib, sys, time, torch, fewsync
model = torch.nn.Linear(2, 1)
optimizer = fewsync.LocalOptimizer(model, fewsync.FedAvg(), sync_every=2)
first_try = not pathlib.Path(sys.argv[1]).exists()
print("training", flush=True)
for _ in range(10_000 if first_try else 4):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    time.sleep(0.05)
optimizer.finish()
"""


@pytest.mark.slow
def test_a_site_that_is_started_again_meets_one_that_has_counted_a_restart(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    port, killed = free_port(), tmp_path / "killed"

    def site(number):
        return [
            *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={number}"),
            *("--master-addr=127.0.0.1", f"--master-port={port}", "--max-restarts=2"),
            *(script, killed),
        ]

    with started(site(0)) as first:
        with started(site(1)) as second:
            assert any(line.startswith("training") for line in second.stdout)
            killed.touch()
            for process in (launcher := psutil.Process(second.pid), *launcher.children()):
                process.kill()
        assert "training" in output_of(site(1))
        output = first.communicate(timeout=100)[0]
    assert first.returncode == 0, output
