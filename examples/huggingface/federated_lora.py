"""Federated LoRA on a pretrained distilgpt2, with one client for each of Shakespeare's speakers.

    python examples/huggingface/federated_lora.py tinyshakespeare.txt

It needs transformers and peft, and downloads the model (350 MB) on its first run.
"""

import argparse
import math
from collections import defaultdict
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fewsync

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path, help="Tiny Shakespeare, from Karpathy's char-rnn")
parser.add_argument("--out", default="runs/lora", help="a folder for the trained adapters")
parser.add_argument("--rounds", type=int, default=10)
arguments = parser.parse_args()

lines = defaultdict(list)
for speech in arguments.text.read_text(encoding="utf-8").strip().split("\n\n"):
    speaker, *spoken = speech.strip().splitlines()
    lines[speaker] += spoken

tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
speakers = [tokenizer(own) for own in lines.values() if len(own) >= 50]
# Each client keeps its lines at their own lengths. Every tenth speaker is held out.
clients = [own for number, own in enumerate(speakers) if number % 10]
test = {"input_ids": [line for own in speakers[::10] for line in own["input_ids"][:10]]}

torch.manual_seed(0)
base = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
tokenizer.pad_token = tokenizer.eos_token
padded = tokenizer.pad(test, return_tensors="pt")
with torch.no_grad():
    loss = base(**padded, labels=padded.input_ids.where(padded.attention_mask == 1, -100)).loss
print(f"{len(clients)} clients; before training: perplexity {loss.exp():.0f} on unseen speakers")

adapters = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
model = peft.get_peft_model(base, adapters).train()  # from_pretrained leaves dropout off


def show(record, model):
    print(
        f"round {record['round']}: perplexity {math.exp(record['test_loss']):.0f} on unseen "
        f"speakers, {record['bytes_up'] / 1e6:.1f} MB up"
    )


result = fewsync.simulate(
    model,
    clients,
    fewsync.LocalAdam(lr=1e-3),
    rounds=arguments.rounds,
    clients_per_round=4,
    local_steps=4,
    batch_size=8,
    test=test,
    callbacks=[show],
)
result.model.save_pretrained(arguments.out)
