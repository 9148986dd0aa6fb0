import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.ranks import output_of, torchrun

EXAMPLES = Path(__file__).parents[2] / "examples" / "huggingface"


@pytest.mark.slow
@pytest.mark.parametrize("script", ["with_trainer.py", "with_accelerate.py"])
def test_the_example_saves_a_model_that_can_count(tmp_path, script):
    output = output_of(torchrun(EXAMPLES / script, tmp_path))
    assert re.search(r"Loss \S+ after 8 syncs", output), output  # 60 steps: half the data each
    tokens = torch.arange(10, 26)
    logits = AutoModelForCausalLM.from_pretrained(tmp_path)(tokens[None]).logits[0]
    assert logits.argmax(-1).equal(tokens + 1)
