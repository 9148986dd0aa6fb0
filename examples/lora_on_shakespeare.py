"""Compares plain averaging with the four LoRA rules, on distilgpt2 and Shakespeare's roles.

    python examples/lora_on_shakespeare.py tinyshakespeare.txt

Each of the largest roles is a client, and is scored on the end of its own part. The script needs
transformers and peft, and downloads the model (350 MB) on its first run. Its defaults are small
enough for a laptop, and too small to rank the rules.
"""

import argparse
import math
from collections import defaultdict
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fewsync

MODEL, RANK = "distilbert/distilgpt2", 8
TOKENS, TEST_PASSAGES = 32, 8

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path, help="Tiny Shakespeare, from Karpathy's char-rnn")
parser.add_argument("--roles", type=int, default=4, help="the number of clients")
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--steps", type=int, default=4, help="a client's steps in each round")
parser.add_argument("--batch-size", type=int, default=2, help=f"in passages of {TOKENS} tokens")
parser.add_argument("--lr", type=float, default=3e-3)
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()

parts = defaultdict(str)
for speech in arguments.text.read_text(encoding="utf-8").strip().split("\n\n"):
    role, _, spoken = speech.strip().partition("\n")
    parts[role] += spoken + "\n"

tokenizer = AutoTokenizer.from_pretrained(MODEL)
clients, tests = [], []
for part in sorted(parts.values(), key=len, reverse=True)[: arguments.roles]:
    tokens = torch.tensor(tokenizer(part, verbose=False).input_ids)
    passages = tokens.unfold(0, TOKENS, TOKENS)
    clients.append({"input_ids": passages[:-TEST_PASSAGES]})
    tests.append({"input_ids": passages[-TEST_PASSAGES:]})

base = AutoModelForCausalLM.from_pretrained(MODEL)
with torch.no_grad():
    losses = [base(**test, labels=test["input_ids"]).loss for test in tests]
print(f"Before training, the perplexity is {torch.stack(losses).mean().exp():.1f}.")

torch.manual_seed(arguments.seed)
config = peft.LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=RANK, fan_in_fan_out=True)
model = peft.get_peft_model(base, config).train()  # from_pretrained leaves dropout off

# Adam starts afresh in each round, as it must under flex, so that only the rule differs.
algorithm = fewsync.Composed(worker=fewsync.rules.Adam(bias_correction=True), lr=arguments.lr)
ranks = [RANK >> client % 4 for client in range(len(clients))]
rules = {
    "plain averaging": None,
    **{rule: fewsync.LoRA(rule) for rule in ("ffa", "fedsa", "fedex", "flex")},
    "flex, ranks 8 to 1": fewsync.LoRA("flex", ranks=ranks),
}

print(f"{'rule':20}{'perplexity':>12}{'MB up':>10}{'MB down':>10}")
for name, lora in rules.items():
    history = fewsync.simulate(
        model,
        clients,
        algorithm,
        lora=lora,
        rounds=arguments.rounds,
        local_steps=arguments.steps,
        batch_size=arguments.batch_size,
        client_test=tests,
        eval_every=arguments.rounds,
        seed=arguments.seed,
        engine="loop",
    ).history
    up, down = (sum(record[key] for record in history) / 1e6 for key in ("bytes_up", "bytes_down"))
    perplexity = math.exp(history[-1]["client_loss"])
    print(f"{name:20}{perplexity:12.1f}{up:10.1f}{down:10.1f}", flush=True)
