"""DP-SGD's clipped gradients on users' models, against Opacus and against a plain loop."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fewsync
from fewsync.engines import per_example
from tests.support import flat, make_clients, make_mlp

ROWS, CLIP = 6, 0.05
RANDOM = torch.Generator().manual_seed(0)
TOKENS, LABELS = (
    torch.randint(n, shape, generator=RANDOM) for n, shape in ((9, (6, 5)), (3, (6,)))
)
(TABLE,), (IMAGES,) = make_clients([ROWS]), make_clients([ROWS], (2, 5, 5))


def clipped_sum(model, data, clip=CLIP, **options):
    """The sum of the clipped gradients, read from one step without noise on every example."""
    privacy = fewsync.Privacy(clip, noise_multiplier=0, repeatable=True, unit="example")
    options |= {"rounds": 1, "batch_size": ROWS, "privacy": privacy}
    result = fewsync.simulate(model, [data], fewsync.FedAvg(lr=ROWS), **options)
    return flat(model) - flat(result.model)


def by_loop(model, losses, clip=CLIP):
    total, model = 0, copy.deepcopy(model)
    for row in range(ROWS):
        model.zero_grad()
        losses(model, slice(row, row + 1)).backward()
        parts = (torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())
        gradient = torch.cat([part.to_dense().flatten() for part in parts])
        total = total + gradient * min(1, clip / gradient.norm())
    return total


@pytest.fixture
def stacks(monkeypatch):
    """The sizes of the stacks that `vmap` has computed."""
    sizes, by_vmap = [], per_example._by_vmap

    def counted(replica, examples):
        gradients = by_vmap(replica, examples)
        sizes.append(len(examples))
        return gradients

    monkeypatch.setattr(per_example, "_by_vmap", counted)
    return sizes


def convolutions():
    layers = nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(4, 3))


def embeddings():
    layers = nn.Embedding(9, 4), nn.LayerNorm(4), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(20, 3))


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize(
    ("build", "data"), [(make_mlp, TABLE), (convolutions, IMAGES), (embeddings, (TOKENS, LABELS))]
)
def test_the_clipped_gradients_are_those_of_opacus(build, data, stacks):
    opacus = pytest.importorskip("opacus")
    torch.manual_seed(0)
    model = build().double()
    theirs = opacus.GradSampleModule(copy.deepcopy(model))
    F.cross_entropy(theirs(data[0]), data[1]).backward()
    norms = torch.cat([p.grad_sample.flatten(1) for p in theirs.parameters()], 1).norm(dim=1)
    clip = norms.median().item()  # Some examples are clipped, and some are not.
    opacus.optimizers.DPOptimizer(
        torch.optim.SGD(theirs.parameters(), lr=ROWS),
        noise_multiplier=0,
        max_grad_norm=clip,
        expected_batch_size=ROWS,
    ).step()
    expected = flat(model) - flat(theirs)
    torch.testing.assert_close(clipped_sum(model, data, clip), expected, rtol=0, atol=1e-5)
    assert stacks[-1] == ROWS


class Text(nn.Module):
    """A classifier whose output layer is tied to its embedding."""

    def __init__(self, body, **embedding):
        super().__init__()
        self.embed, self.body, self.out = nn.Embedding(9, 4, **embedding), body, nn.Linear(4, 9)
        self.out.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.body(self.embed(tokens))
        return self.out((hidden[0] if isinstance(hidden, tuple) else hidden).mean(1))


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else x


class Listed(nn.Linear):
    """It reaches its weight in a way that `functional_call` does not see."""

    def __init__(self):
        super().__init__(4, 4)
        self.held = [self.weight]

    def forward(self, x):
        return x @ self.held[0] + self.bias


def frozen(layer):
    return layer.requires_grad_(False)


def transformer(dropout=0.0):
    return nn.TransformerEncoderLayer(4, 2, 8, dropout, batch_first=True)


MODELS = {
    "transformer": (lambda: Text(transformer()), True),
    "frozen": (
        lambda: Text(nn.Sequential(frozen(nn.Linear(4, 4)), nn.BatchNorm1d(5).eval())),
        True,
    ),
    "padding": (lambda: Text(nn.ReLU(inplace=True), padding_idx=0), True),
    "weight norm": (lambda: Text(nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))), True),
    "lstm": (lambda: Text(nn.LSTM(4, 2, 2, batch_first=True, bidirectional=True)), True),
    "gru": (lambda: Text(nn.GRU(4, 4, batch_first=True)), True),
    "sparse": (lambda: nn.Sequential(nn.EmbeddingBag(9, 3, sparse=True)), None),
    "branching": (lambda: Text(Branching(4, 4)), False),
    "listed": (lambda: Text(Listed()), False),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", MODELS)
def test_a_model_gets_the_gradients_of_a_plain_loop(name, stacks, monkeypatch):
    torch.manual_seed(0)
    build, is_stacked = MODELS[name]
    monkeypatch.setattr(per_example, "_MAX_CHUNK", 3)
    model = build()  # In float32, an LSTM has a kernel of its own.
    expected = by_loop(model, lambda model, i: F.cross_entropy(model(TOKENS[i]), LABELS[i]))
    torch.testing.assert_close(clipped_sum(model, (TOKENS, LABELS)), expected)
    assert is_stacked in (None, stacks[-2:] == [3, 3])


def test_dropout_and_small_chunks_give_the_same_sum_one_example_at_a_time(monkeypatch, stacks):
    torch.manual_seed(0)
    model, data = Text(transformer(0.3)).double(), (TOKENS, LABELS)
    together = clipped_sum(model, data)
    assert stacks[-1] == ROWS
    assert not together.allclose(clipped_sum(model, data, seed=1))
    monkeypatch.setattr(per_example, "_MAX_CHUNK", 1)
    torch.testing.assert_close(clipped_sum(model, data), together)


def test_a_language_model_with_lora_trains_on_dicts_of_unequal_lengths(stacks):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    base = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=9, num_hidden_layers=1, **sizes)
    )
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False))
    rows = [{"input_ids": tokens[: 3 + i % 2].tolist()} for i, tokens in enumerate(TOKENS)]

    def loss(model, i):
        tokens = torch.tensor([rows[i.start]["input_ids"]])
        return model(input_ids=tokens, labels=tokens).loss

    expected = by_loop(model, loss)
    torch.testing.assert_close(clipped_sum(model, rows), expected)
    assert stacks[-2:] == [3, 3]
    exact = clipped_sum(model, rows, lora=fewsync.LoRA("fedex"))
    torch.testing.assert_close(exact, expected)  # With one client, the rule changes nothing.


def test_a_model_that_squeezes_away_a_batch_of_one_still_trains():
    class Squeezing(nn.Linear):
        def forward(self, x):
            return super().forward(x).squeeze()

    model, targets, loss = (
        Squeezing(4, 1).double(),
        LABELS / 2.0,
        F.binary_cross_entropy_with_logits,
    )
    expected = by_loop(model, lambda model, i: loss(model(TABLE[0][i]), targets.double()[i][0]))
    torch.testing.assert_close(
        clipped_sum(model, (TABLE[0], targets.double()), loss=loss), expected
    )


def test_class_weights_are_not_cancelled():
    model, (x, y), weights = make_mlp(), TABLE, torch.tensor([0.5, 1, 3]).double()
    expected = by_loop(model, lambda m, i: weights[y[i]] * F.cross_entropy(m(x[i]), y[i]), 1e9)
    found = clipped_sum(model, TABLE, 1e9, loss=nn.CrossEntropyLoss(weights))
    torch.testing.assert_close(found, expected)


class Remembering(nn.Module):
    """It adds the last large batch to each batch, through Python or through an unsaved buffer."""

    def __init__(self, as_buffer, least=10):
        super().__init__()
        self.least = least
        if as_buffer:
            self.register_buffer("last", torch.zeros(8).double(), persistent=False)

    def forward(self, x):
        result = x + getattr(self, "last", 0)
        if x.abs().max() > self.least:
            self.last = x.detach().mean(0)
        return result


@pytest.mark.parametrize(
    ("middle", "options"),
    [
        ([Remembering(False)], {}),
        ([Remembering(True)], {}),
        ([nn.RReLU()], {}),
        ([], {"augment": lambda x, _: x + x.mean(0)}),
        ([], {"collate_fn": lambda rows: mixed(*torch.utils.data.default_collate(rows))}),
    ],
    ids=["python", "buffer", "random", "augment", "collate"],
)
def test_one_example_never_changes_the_gradient_of_another(middle, options):
    model, (x, y) = make_mlp(*middle), TABLE
    others = [torch.cat([x[:4], x[4:5] * factor, x[5:]]) for factor in (-50, torch.nan)]
    with_it, without = (clipped_sum(model, (inputs, y), **options) for inputs in others)
    assert (with_it - without).norm().item() == pytest.approx(CLIP)


def mixed(inputs, targets):
    return inputs + inputs.mean(0), targets


class Counting(nn.Module):
    def __init__(self, least):
        super().__init__()
        self.least = least
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += (x.abs() > self.least).sum()
        return x


def cox(risks, times):
    at_risk = times[:, None] <= times
    return (risks[:, 0].where(at_risk, -torch.inf).logsumexp(1) - risks[:, 0]).mean()


def test_what_dp_sgd_cannot_cover_is_refused_by_name():
    outlier = torch.cat([TABLE[0][1:], TABLE[0][:1] * 1e4]), TABLE[1]
    cases = {
        "changes 1.seen": (make_mlp(Counting(0)), TABLE, {}),
        "changes 2.seen": (make_mlp(nn.Identity(), Counting(100)), outlier, {}),
        "'embed' has a max_norm": (Text(nn.Tanh(), max_norm=1.0), (TOKENS, LABELS), {}),
        "layer '1' takes statistics": (
            make_mlp(nn.BatchNorm1d(8, track_running_stats=False)),
            TABLE,
            {},
        ),
        "another result each time": (make_mlp(Remembering(False, 0)), TABLE, {}),
        "compares the examples": (make_mlp(), (TABLE[0], torch.arange(6.0)), {"loss": cox}),
    }
    for message, (model, data, options) in cases.items():
        with pytest.raises(fewsync.InputError, match=message):
            clipped_sum(model, data, **options)
