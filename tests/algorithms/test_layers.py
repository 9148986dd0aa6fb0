"""The layout that hooks are given, the roles in it, and methods that work by layer."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn

import fewsync
from fewsync import rules
from fewsync.algorithms import Round, model_layout
from fewsync.engines.stacking import check_stacks
from fewsync.engines.trace import NoGraph
from fewsync.rounds.server import Server
from tests.contracts.test_layers import ByLayer
from tests.support import ENGINES, assert_same_model, make_clients, make_mlp

CLIENTS = make_clients([4, 9, 6])


def run(algorithm, model=None, **options):
    options = {"rounds": 3, "local_steps": 2, "batch_size": None, "engine": "loop"} | options
    return fewsync.simulate(model or make_mlp(), options.pop("on", CLIENTS), algorithm, **options)


def roles(model, **patterns):
    layout = model_layout(model).with_roles(**patterns)
    return [sorted(names) for names in (layout.embeddings, layout.output, layout.hidden)]


class Reader(nn.Module):
    """Its head is defined first, and is tied to its embedding."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(7, 4)
        self.lm_head = nn.Linear(4, 7)
        self.lm_head.weight = self.words.weight
        self.pos_embed = nn.Parameter(torch.zeros(1, 5, 4))
        self.gain = nn.Parameter(torch.ones(4, 1, 1))
        self.norm = nn.LayerNorm([5, 4])
        self.blocks = nn.ModuleList([nn.ModuleDict({"head": nn.Linear(4, 4, bias=False)})])


def test_roles_follow_names_ties_and_kinds_of_module():
    embeddings, output = ["pos_embed", "words.weight"], ["lm_head.bias", "words.weight"]
    assert roles(Reader()) == [embeddings, output, ["blocks.0.head.weight"]]
    assert roles(torch.nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)))[2] == []


def test_a_frozen_head_is_still_the_output_layer():
    model = make_mlp()
    model[2].requires_grad_(False)
    assert roles(model) == [[], [], ["0.weight"]]


def test_patterns_replace_the_roles_and_match_any_name_of_a_tied_weight():
    found = roles(Reader(), embeddings=["lm_head.w*"], output=[])
    assert found == [["words.weight"], [], ["blocks.0.head.weight", "pos_embed"]]
    assert rules.Muon(output=["a.*", "b"]) == rules.Muon(output="a.*,b")
    with pytest.raises(fewsync.InputError, match=r"2\.wieght.*2\.weight"):
        run(fewsync.LocalMuon(output="2.wieght"))
    with pytest.raises(fewsync.InputError, match="output must be patterns"):
        fewsync.FedMuon(output=3)


def test_roles_in_hugging_face_and_peft_models():
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    config = transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=9, n_positions=5)
    embeddings, output, hidden = roles(model := transformers.GPT2LMHeadModel(config))
    assert embeddings == ["transformer.wpe.weight", "transformer.wte.weight"]
    assert (output, len(hidden)) == (["transformer.wte.weight"], 4)

    lora = peft.LoraConfig(r=2, target_modules=["c_proj", "wpe"], fan_in_fan_out=True)
    embeddings, output, hidden = roles(peft.get_peft_model(model, lora))
    assert (len(embeddings), output, len(hidden)) == (2, [], 4)

    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "vocab_size": 9}
    config = transformers.RobertaConfig(num_hidden_layers=1, **sizes)
    lora = peft.LoraConfig(r=2, task_type="SEQ_CLS")
    model = peft.get_peft_model(transformers.RobertaForSequenceClassification(config), lora)
    head = "base_model.model.classifier.modules_to_save.default"
    assert roles(model)[1] == [f"{head}.out_proj.bias", f"{head}.out_proj.weight"]


def test_a_missing_or_wrong_layout_is_explained():
    class Forgetful(rules.Rule):
        def update(self, g, state):
            return self.layout.views(g)

    with pytest.raises(fewsync.InputError, match=r"Forgetful.*needs_layout = True"):
        run(fewsync.Composed(server=Forgetful()))
    with pytest.raises(fewsync.InputError, match="with_layout"):
        rules.Muon().update(torch.ones(2), rules.Muon().init(torch.ones(2)))
    with pytest.raises(fewsync.InputError, match=r"shape \[3\] does not fit"):
        model_layout(make_mlp()).views(torch.ones(3))


def test_an_algorithm_that_needs_no_layout_is_not_copied():
    algorithm = fewsync.LocalAdam()
    assert algorithm.with_layout(model_layout(make_mlp())) is algorithm


class Twins(nn.Module):
    """Two models whose losses add up, so that neither feels the other."""

    def __init__(self):
        super().__init__()
        self.own, self.shared = make_mlp(seed=1), make_mlp()

    def forward(self, inputs):
        return self.own(inputs), self.shared(inputs)


def both(outputs, targets):
    return sum(nn.functional.cross_entropy(output, targets) for output in outputs)


@pytest.mark.parametrize("engine", ["loop", "batched", "compiled"])
def test_each_part_of_a_personal_model_gets_its_own_layout(engine):
    result = run(ByLayer(), Twins(), personal="own.*", loss=both, engine=engine)
    assert_same_model(result.model.shared, run(ByLayer()).model)
    alone = run(ByLayer(), make_mlp(seed=1), on=CLIENTS[1:2]).model
    assert_same_model(result.client_model(1).own, alone)
    assert result.history[0]["bytes_up"] == run(ByLayer()).history[0]["bytes_up"]


def test_muon_on_the_server_sees_only_the_shared_layers():
    algorithm = fewsync.Composed(server=rules.Muon(), server_lr=0.01)
    result = run(algorithm, Twins(), personal="own.*", loss=both)
    assert_same_model(result.model.shared, run(algorithm).model)


@pytest.mark.parametrize(
    "options",
    [
        {"privacy": fewsync.Privacy(1e9, 0)},
        {"aggregator": lambda updates: updates.mean(0), "attack": fewsync.robust.Mimic([0])},
    ],
    ids=["privacy", "attack"],
)
def test_dummy_rounds_have_the_layout_too(options):
    class Checked(fewsync.FedAvg):
        def finish(self, worker):
            assert worker.round.layout.views(worker.y)["2.weight"].shape == (3, 8)
            return super().finish(worker)

    clients = [CLIENTS[0]] * 3
    found = run(Checked(), on=clients, **options).model
    assert_same_model(found, run(fewsync.FedAvg(), on=clients).model)


@dataclass(frozen=True, kw_only=True)
class Transformed(fewsync.FedAvg):
    transform: object

    def step(self, worker, gradient):
        g = gradient(worker.y)
        for view in worker.round.layout.views(g).values():
            view.copy_(self.transform(view))
        worker.y -= worker.round.lr * g


def stacks(transform, shape=(2, 3)):
    layout = model_layout(nn.ParameterList([torch.zeros(shape), torch.zeros(shape)]))
    server = Server.start(Transformed(transform=transform), layout, torch.zeros(layout.size), {})
    round = Round(1, 0.1, layout=layout)
    try:
        check_stacks(server.algorithm, server.broadcast(round), round)
    except NoGraph:
        return False
    return True


def test_work_on_the_last_axes_of_a_layer_may_be_stacked():
    assert stacks(lambda w: w / w.norm(dim=(-2, -1), keepdim=True))
    assert stacks(lambda w: w / torch.linalg.matrix_norm(w, keepdim=True))
    assert stacks(lambda w: w - w.mean(-2, keepdim=True))
    assert stacks(lambda w: (torch.eye(2) - w @ w.mT) @ w)
    assert stacks(lambda w: (svd := torch.linalg.svd(w, full_matrices=False)).U @ svd.Vh)


def test_work_that_would_mix_the_workers_may_not_be_stacked():
    assert not stacks(lambda w: w / w.norm())
    assert not stacks(lambda w: w / w.norm(), shape=())
    assert not stacks(lambda w: w - w.mean(0, keepdim=True))
    assert not stacks(lambda w: w - w.mean(1, keepdim=True))
    assert not stacks(lambda w: w - w[0])
    assert not stacks(lambda w: w.transpose(0, 1).clone(), shape=(2, 2))


@pytest.mark.parametrize("engine", [name for name in ENGINES if name != "loop"])
def test_muon_agrees_across_engines_in_float32_with_convolutions(engine):
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 12, 3), nn.Tanh(), nn.Flatten(), nn.Linear(48, 6), nn.Linear(6, 3)
    model, clients = nn.Sequential(*layers), make_clients([5, 9], (1, 4, 4), dtype=torch.float32)
    job = {"on": clients, "batch_size": 4, "local_steps": None, "rounds": 2}
    found = run(fewsync.LocalMuon(), model, engine=engine, **job).model
    assert_same_model(found, run(fewsync.LocalMuon(), model, **job).model, 1e-4)
