"""Run with: torchrun --nproc-per-node=2 examples/huggingface/with_accelerate.py OUTPUT_FOLDER"""

import sys

import torch
from counting import make_examples, make_model
from torch.utils.data import DataLoader

import fewsync
from fewsync.huggingface import Accelerator  # in place of accelerate.Accelerator

torch.manual_seed(0)
accelerator = Accelerator(cpu=not torch.cuda.is_available())
model = make_model()
loader = DataLoader(make_examples(960, seed=0), batch_size=8, shuffle=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
optimizer = fewsync.LocalOptimizer(model, fewsync.LocalAdam(), sync_every=8, inner=optimizer)  # new
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

for batch in loader:
    loss = model(**batch).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
optimizer.finish()  # new

if accelerator.is_main_process:
    accelerator.unwrap_model(model).save_pretrained(sys.argv[1])
    print(f"Loss {loss.item():.3f} after {optimizer.stats.syncs} syncs.")
accelerator.end_training()
