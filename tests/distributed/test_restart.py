"""The language-model example under torchrun, with a rank killed in mid-round."""

import re
from pathlib import Path

import psutil
import pytest
import torch

from tests.ranks import output_of, started, torchrun

EXAMPLE = Path(__file__).parents[2] / "examples" / "char_transformer.py"


@pytest.mark.slow
def test_a_killed_rank_loses_only_the_work_since_the_checkpoint(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("".join(f"{n} times three is {3 * n}. " for n in range(300)))

    def command(folder):
        settings = "--steps=60", "--sync-every=8", "--save-every=10"
        return torchrun(
            "--max-restarts=1", EXAMPLE, text, *settings, "--checkpoints", tmp_path / folder
        )

    with started(command("killed")) as launcher:
        assert any(line.startswith("step 10:") for line in launcher.stdout)
        psutil.Process(launcher.pid).children()[-1].kill()
        output = launcher.communicate(timeout=200)[0]
    assert launcher.returncode == 0, output
    assert 10 <= int(re.search(r"starting from step (\d+)", output)[1]) < 60

    output_of(command("whole"))
    found, expected = (torch.load(tmp_path / folder / "model.pt") for folder in ("killed", "whole"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
