"""One site's part in fine-tuning distilgpt2 with LoRA. Sites may join late, die and come back.

    # once, on any machine
    torchft_lighthouse --min_replicas 1 --bind 10.0.0.1:29510
    # at each site, with the same secret
    export FEWSYNC_SECRET=...
    python examples/two_sites/train.py own.txt --test test.txt --lighthouse 10.0.0.1:29510

It needs transformers, peft and fewsync[torchft]. `demo.py` runs two sites on one machine.
"""

import argparse
import time
import zlib
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fewsync

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path, help="this site's own")
parser.add_argument("--lighthouse", required=True)
parser.add_argument("--test", type=Path, required=True, help="text to score the model on")
parser.add_argument("--steps", type=int, default=96)
parser.add_argument("--out", default="runs/two-sites", help="a folder for the trained adapters")
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")


def passages(path):
    tokens = tokenizer(path.read_text(encoding="utf-8"), return_tensors="pt", verbose=False)
    return tokens.input_ids[0].unfold(0, 64, 64)


@torch.no_grad()
def test_loss():
    model.eval()
    losses = [model(batch, labels=batch).loss for batch in test.split(4)]
    model.train()
    return torch.stack(losses).mean().item()


own, test = passages(arguments.text), passages(arguments.test)[:32]
base = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
print(f"test loss {test_loss():.3f} before training", flush=True)

optimizer = fewsync.LocalOptimizer(
    model,
    fewsync.LocalAdam(clip_norm=1.0),
    inner=torch.optim.AdamW(adapters),
    sync_every=4,
    overlap=2,
    compression="int8",
    lighthouse=arguments.lighthouse,
)
began = time.perf_counter()
# `steps` is the run's count, so a site that comes back takes up the schedule where the others are.
while optimizer.steps < arguments.steps:
    optimizer.param_groups[0]["lr"] = 3e-3 * min(1, 2 - 2 * optimizer.steps / arguments.steps)
    batch = own[torch.randint(len(own), (2,))]
    optimizer.zero_grad()
    loss = model(batch, labels=batch).loss
    loss.backward()
    optimizer.step()
    if optimizer.steps % 8 == 0:
        print(f"step {optimizer.steps}: loss {loss.item():.3f}", flush=True)
optimizer.finish()

stats, seconds = optimizer.stats, time.perf_counter() - began
checksum = zlib.crc32(torch.nn.utils.parameters_to_vector(adapters).detach().numpy())
print(
    f"test loss {test_loss():.3f}; {stats.bytes_sent / 1e6:.1f} MB sent in {stats.syncs} syncs; "
    f"waited {stats.seconds_waiting:.1f} of {seconds:.0f} s; adapters {checksum:08x}"
)
model.save_pretrained(arguments.out, save_embedding_layers=False)
