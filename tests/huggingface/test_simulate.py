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


@pytest.mark.parametrize("problem", [classification, causal_lm])
def test_adapters_train_on_dict_batches_and_the_base_stays_at_home(problem):
    model, examples, loss = problem()
    model.double()
    clients = [default_collate(examples[start : start + 3]) for start in range(0, 24, 3)]
    test = default_collate(examples)
    options = {"rounds": 2, "batch_size": 2, "loss": loss, "test": test}
    auto, loop = (
        fewsync.simulate(model, clients, fewsync.FedAvg(lr=0.5), engine=engine, **options)
        for engine in ("auto", "loop")
    )
    assert auto.engine == "batched"
    assert_same_model(auto.model, loop.model)

    for before, after in zip(model.parameters(), auto.model.parameters(), strict=True):
        assert after.equal(before) != before.requires_grad
    last = auto.history[-1]
    trainable_bytes = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    assert last["bytes_up"] == last["bytes_down"] == len(clients) * trainable_bytes
    assert last["test_loss"] == pytest.approx(auto.model.eval()(**test).loss.item())


def lines(count, seed):
    random = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, 8, (count,), generator=random).tolist()
    return [torch.randint(1, 20, (n,), generator=random).tolist() for n in lengths]


def test_a_tokenised_set_trains_as_it_comes_on_the_models_own_loss():
    datasets = pytest.importorskip("datasets")
    model, texts = make_lm().double(), [lines(5, 0), lines(5, 1)]
    clients = [datasets.Dataset.from_dict({"text": ["a"] * 5, "input_ids": t}) for t in texts]

    def padded(rows):
        labels = nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, -100)
        return {"input_ids": labels.clamp(0), "attention_mask": labels > 0, "labels": labels}

    metrics = {"tokens": lambda output, labels: (labels > 0).sum() + 0 * output.logits.sum()}
    options = {"rounds": 1, "test": clients[0], "metrics": metrics, "memory_budget": 1}
    result = fewsync.simulate(model, clients, fewsync.FedAvg(lr=0.5), **options)
    (sum(model(**padded(rows)).loss for rows in texts) / 2).backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    assert_same_model(result.model, model, tolerance=1e-6)
    last = result.history[-1]
    assert last["test_loss"] == pytest.approx(model(**padded(texts[0])).loss.item())
    assert last["test_tokens"] == sum(map(len, texts[0]))


def test_a_classifier_and_an_encoder_decoder_need_no_loss():
    classifier, examples, loss = classification()
    found, expected = (
        fewsync.simulate(classifier, [examples], fewsync.FedAvg(), rounds=1, test=examples, **o)
        for o in ({}, {"loss": loss})
    )
    assert_same_model(found.model, expected.model, tolerance=1e-6)
    assert found.history[-1]["test_accuracy"] == expected.history[-1]["test_accuracy"]

    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=20, decoder_start_token_id=0, dropout_rate=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config)
    data = {"input_ids": torch.randint(1, 20, (4, 5)), "labels": torch.randint(1, 20, (4, 3))}
    record = fewsync.simulate(model, [data], fewsync.FedAvg(), rounds=1).history[0]
    assert record["train_loss"] == pytest.approx(model(**data).loss.item())


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("LoraConfig", {"modules_to_save": ["norm"]}),
        ("LoraConfig", {"use_dora": True}),
        ("IA3Config", {}),
        ("PromptTuningConfig", {"num_virtual_tokens": 3}),
        ("PrefixTuningConfig", {"num_virtual_tokens": 3}),
    ],
    ids=["LoRA", "DoRA", "IA3", "prompts", "prefixes"],
)
def test_pefts_adapters_train_as_in_a_plain_loop_and_save(kind, settings, tmp_path):
    peft = pytest.importorskip("peft")
    config = getattr(peft, kind)(task_type="CAUSAL_LM", **settings)
    model, examples = peft.get_peft_model(make_lm(), config), make_examples(6)
    result = fewsync.simulate(model, [examples], fewsync.FedAvg(lr=1), rounds=3, engine="loop")

    batch, optimizer = default_collate(examples), torch.optim.SGD(model.parameters(), lr=1)
    for _ in range(3):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    assert_same_model(result.model, model, tolerance=1e-5)
    result.model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(make_lm(), tmp_path)
    torch.testing.assert_close(loaded(**batch).loss, model(**batch).loss)
