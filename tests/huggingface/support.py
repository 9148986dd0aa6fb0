"""A tiny language model, its data, and ways to watch a rank train."""

import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import IterableDataset

from fewsync.huggingface import Trainer
from tests.support import flat

SIZES = {
    "vocab_size": 20,
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def make_lm(seed=0, **settings):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=True, **settings)
    return transformers.LlamaForCausalLM(config)


def saved_weights(folder):
    return flat(transformers.LlamaForCausalLM.from_pretrained(folder))


def make_examples(count=64, ragged=True):
    """If `ragged`, the number of tokens that count differs from batch to batch."""
    random = torch.Generator().manual_seed(1)
    tokens = torch.randint(SIZES["vocab_size"], (count, 6), generator=random)
    lengths = torch.randint(2 if ragged else 6, 7, (count, 1), generator=random)
    labels = tokens.masked_fill(torch.arange(6) >= lengths, -100)
    return [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(make_examples())


def collectives():
    """The process group's own count, which includes the calls that DDP makes from C++."""
    return dist.group.WORLD._get_sequence_number_for_group()


def reset_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


class Watcher(transformers.TrainerCallback):
    """After each step: the rank's weights, and the collectives since the step before."""

    def __init__(self):
        self.weights, self.collectives = {}, {}

    def on_train_begin(self, *args, **kwargs):
        self._count = collectives()

    def on_step_end(self, args, state, control, model, **kwargs):
        self.weights[state.global_step] = flat(model)
        self.collectives[state.global_step] = collectives() - self._count
        self._count = collectives()

    def steps_that_talked(self):
        return [step for step, count in self.collectives.items() if count]


def make_trainer(folder, arguments=(), cls=Trainer, **options):
    reset_accelerate()
    defaults = {
        "max_steps": 8,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.01,
        "save_strategy": "no",
        "use_cpu": True,
        "report_to": "none",
        "disable_tqdm": True,
    }
    args = transformers.TrainingArguments(str(folder), **defaults | dict(arguments))
    data = {"train_dataset": make_examples(), "eval_dataset": make_examples(8)}
    return cls(args=args, **{"model": make_lm()} | data | options)


def watched(trainer, **options):
    watcher = Watcher()
    trainer.add_callback(watcher)
    trainer.train(**options)
    return watcher
