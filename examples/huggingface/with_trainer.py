"""Run with: torchrun --nproc-per-node=2 examples/huggingface/with_trainer.py OUTPUT_FOLDER"""

import sys

import torch
from counting import make_examples, make_model
from transformers import TrainingArguments, set_seed

import fewsync
from fewsync.huggingface import Trainer  # in place of transformers.Trainer

set_seed(0)
args = TrainingArguments(
    output_dir=sys.argv[1],
    num_train_epochs=1,
    learning_rate=1e-2,
    use_cpu=not torch.cuda.is_available(),
    report_to="none",
)
trainer = Trainer(
    model=make_model(),
    args=args,
    train_dataset=make_examples(960, seed=0),
    eval_dataset=make_examples(64, seed=1),
    algorithm=fewsync.LocalAdam(),  # new
    sync_every=8,  # new
)
trainer.train()
loss = trainer.evaluate()["eval_loss"]
trainer.save_model()
trainer.accelerator.print(f"Loss {loss:.3f} after {trainer.optimizer.stats.syncs} syncs.")
trainer.accelerator.wait_for_everyone()  # No rank exits while the first is still saving.
trainer.end()
