import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.ranks import output_of, output_on_two_ranks, torchrun

EXAMPLES = Path(__file__).parents[2] / "examples" / "huggingface"


def under_torchrun(*arguments):
    return output_of(torchrun(*arguments))


# Both scripts set up their ranks through Accelerate, so one real launcher is enough.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "launch"),
    [("with_trainer.py", under_torchrun), ("with_accelerate.py", output_on_two_ranks)],
)
def test_the_example_saves_a_model_that_can_count(tmp_path, script, launch):
    output = launch(EXAMPLES / script, tmp_path)
    assert re.search(r"Loss \S+ after 8 syncs", output), output  # 60 steps: half the data each
    tokens = torch.arange(10, 26)
    logits = AutoModelForCausalLM.from_pretrained(tmp_path)(tokens[None]).logits[0]
    assert logits.argmax(-1).equal(tokens + 1)
