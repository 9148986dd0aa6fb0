import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import default_collate

import fewsync
from tests.huggingface.support import SIZES, make_examples, make_lm
from tests.support import assert_same_model


class LoRA(nn.Module):
    def __init__(self, base, rank=2):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def classification():
    torch.manual_seed(0)
    config = transformers.BertConfig(**SIZES, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    model = transformers.BertForSequenceClassification(config).requires_grad_(False)
    model.classifier.requires_grad_()
    attention = model.bert.encoder.layer[0].attention.self
    attention.value = LoRA(attention.value)
    examples = [
        {"input_ids": tokens, "attention_mask": (labels != -100).long(), "labels": tokens[0] % 2}
        for tokens, labels in map(dict.values, make_examples(24))
    ]
    return model, examples, lambda output, labels: F.cross_entropy(output.logits, labels)


def causal_lm():
    model = make_lm(attn_implementation="eager", use_cache=False).requires_grad_(False)
    attention = model.model.layers[0].self_attn
    attention.v_proj = LoRA(attention.v_proj)

    def next_token_loss(output, labels):
        return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    return model, make_examples(24), next_token_loss


@pytest.mark.parametrize(("problem", "chosen"), [(classification, "loop"), (causal_lm, "batched")])
def test_adapters_train_on_dict_batches_and_the_base_stays_at_home(problem, chosen):
    model, examples, loss = problem()
    model.double()
    clients = [default_collate(examples[start : start + 3]) for start in range(0, 24, 3)]
    test = default_collate(examples)
    options = {"rounds": 2, "batch_size": 2, "loss": loss, "test": test}
    auto, loop = (
        fewsync.simulate(model, clients, fewsync.FedAvg(lr=0.5), engine=engine, **options)
        for engine in ("auto", "loop")
    )
    assert auto.engine == chosen
    assert_same_model(auto.model, loop.model)

    for before, after in zip(model.parameters(), auto.model.parameters(), strict=True):
        assert after.equal(before) != before.requires_grad
    last = auto.history[-1]
    trainable_bytes = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    assert last["bytes_up"] == last["bytes_down"] == len(clients) * trainable_bytes
    assert last["test_loss"] == pytest.approx(auto.model.eval()(**test).loss.item())
