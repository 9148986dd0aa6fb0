"""Stock Transformers compile as they are, and their dropout is the same on every engine."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fewsync
from fewsync.adapters.randomness import Dropout, draw_mask, draw_masks, forward_seed
from tests.support import flat

TOKENS, LENGTH, WIDTH = 11, 6, 8


class Stock(nn.Module):
    """Token 0 is padding."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.embedding, self.head = (
            kind,
            nn.Embedding(TOKENS, WIDTH),
            nn.Linear(WIDTH, 3),
        )
        self.register_buffer("causal", torch.ones(LENGTH, LENGTH).triu(1).bool())
        if kind == "weights":
            self.attention = nn.MultiheadAttention(WIDTH, 2, dropout=0.3, batch_first=True)
        else:
            self.transformer = nn.Transformer(WIDTH, 2, 1, 1, 16, batch_first=True)

    def forward(self, tokens):
        x, padding = self.embedding(tokens), tokens == 0
        if self.kind == "weights":
            x = self.attention(x, x, x, key_padding_mask=padding)[0]
        elif self.kind == "padding":
            x = self.transformer.encoder(x, src_key_padding_mask=padding)
        else:
            x = self.transformer(x, x, self.causal, self.causal)
        return self.head(x[:, 0])


class Classifier(nn.Module):
    def __init__(self, family):
        super().__init__()
        # Within a function, as users often import it.
        import peft
        import transformers

        sizes = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
        sizes |= {"vocab_size": TOKENS, "intermediate_size": 16, "num_labels": 3, "pad_token_id": 0}
        sizes |= {"attention_dropout": 0.2, "num_key_value_heads": 1, "initializer_range": 0.3}
        config = transformers.AutoConfig.for_model(family, **sizes)
        base = transformers.AutoModelForSequenceClassification.from_config(config)
        lora = peft.LoraConfig(task_type="SEQ_CLS", r=2, lora_dropout=0.1, init_lora_weights=False)
        self.model = peft.get_peft_model(base, lora)

    def forward(self, tokens):
        return self.model(input_ids=tokens, attention_mask=(tokens != 0).long()).logits


def check_against_the_loop(model, engine, tolerance):
    tokens = torch.randint(1, TOKENS, (2, 8, LENGTH))
    tokens[0, ::2, 4:] = 0  # The other client's batches have no padding.
    clients = [(each, torch.randint(3, (8,))) for each in tokens]
    found, expected = (
        fewsync.simulate(model, clients, fewsync.FedAvg(), rounds=2, batch_size=4, engine=name)
        for name in (engine, "loop")
    )
    assert found.engine == engine
    change = flat(expected.model) - flat(model)
    assert (flat(found.model) - flat(expected.model)).norm() < tolerance * change.norm()


@pytest.mark.parametrize(
    ("kind", "engine"),
    [
        ("weights", "compiled"),
        ("padding", "compiled"),
        ("causal", "compiled"),
        ("padding", "batched"),
    ],
)
def test_torchs_transformers(kind, engine):
    torch.manual_seed(0)
    check_against_the_loop(Stock(kind).double(), engine, 1e-10)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("family", ["bert", "gpt2", "llama"])
def test_hugging_faces_transformers_with_lora(family):
    pytest.importorskip("peft")
    torch.manual_seed(0)
    check_against_the_loop(Classifier(family), "compiled", 1e-4)
    assert not torch.compiler.is_compiling()


def test_a_classifier_that_infers_its_problem_type_compiles():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(
        vocab_size=TOKENS, dim=WIDTH, n_layers=1, n_heads=2, hidden_dim=16
    )
    model = transformers.DistilBertForSequenceClassification(config).double()
    client = {"input_ids": torch.randint(TOKENS, (8, LENGTH)), "labels": torch.randint(2, (8,))}
    found, expected = (
        fewsync.simulate(model, [client] * 2, fewsync.FedAvg(), rounds=2, batch_size=4, engine=name)
        for name in ("compiled", "loop")
    )
    assert found.engine == "compiled"
    torch.testing.assert_close(flat(found.model), flat(expected.model), rtol=0, atol=1e-10)
    assert model.config.problem_type is None


@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.3, "is_causal": True},
        {"attn_mask": torch.arange(20).view(4, 5) > 6},  # The first query may see no key.
        {"attn_mask": torch.arange(5.0).double()[None], "enable_gqa": True},
    ],
)
def test_attention_with_dropout_is_torchs(options):
    torch.manual_seed(0)
    heads = 2 if "enable_gqa" in options else 4
    query, key = torch.randn(3, 4, 4, 7).double(), torch.randn(3, heads, 5, 7).double()
    # With the identity for values, attention returns its weights.
    value = torch.eye(5).double().expand(3, heads, 5, 5)
    mask = draw_mask(1, 1, (3, 4, 4, 5), 0.75, query)
    with Dropout(lambda *given: draw_mask(1, *given)):
        found = F.scaled_dot_product_attention(query, key, value, dropout_p=0.25, **options)
    expected = F.scaled_dot_product_attention(query, key, value, **options) * mask
    torch.testing.assert_close(found, expected)


def test_masks_keep_their_share_and_are_uncorrelated():
    size, seeds, like = (
        200_000,
        [forward_seed(0, step) for step in range(4)],
        torch.empty(0).double(),
    )
    masks = torch.cat([draw_masks(seeds, number, [size], 0.7, like) for number in (1, 2, 3)])
    assert masks.unique().tolist() == [0, 1 / 0.7]
    assert (masks.mean(1) - 1).abs().max() < 4.5 * (0.3 / 0.7 / size) ** 0.5
    lagged = torch.stack([masks[0].roll(lag) for lag in (2, 3, 16, 256, 4096, 65536)])
    correlations = torch.cat([masks, lagged]).corrcoef().fill_diagonal_(0)
    assert correlations.abs().max() < 4.5 / size**0.5
