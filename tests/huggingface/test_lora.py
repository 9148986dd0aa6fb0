"""`lora=` against plain loops over peft's own models, and against dense formulas in float64."""

import copy
import json
import math
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from torch import nn

import fewsync
from fewsync import LoRA
from fewsync.engines.trial import Mismatch
from fewsync.rounds.lora import best_factors
from fewsync.simulation.supervisor import Supervisor
from tests.command import fewsync as command
from tests.support import assert_same_model, make_clients, without_seconds

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

SIZES = [5, 7, 9]
CLIENTS = make_clients(SIZES, shape=(6,), classes=5)
TEST = make_clients([8], shape=(6,), classes=5, seed=1)[0]
RANKS = [1, 4, 2]
RULES = [LoRA("ffa"), LoRA("fedsa"), LoRA("fedex"), LoRA("flex"), LoRA("flex", ranks=RANKS)]
FEDEX, RANKED = RULES[2], RULES[4]
SGD = fewsync.FedAvg(lr=0.2)


def name_of(lora):
    return lora.rule + "-ranks" * bool(lora.ranks)


def adapted(base, **config):
    return peft.get_peft_model(base, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | config)).double()


def mlp(**config):
    """Its second layer is square and stored transposed, so a missing transpose raises no error."""
    torch.manual_seed(0)
    square = transformers.Conv1D(8, 8)
    nn.init.normal_(square.weight, std=0.4)
    base = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), square, nn.Tanh(), nn.Linear(8, 5))
    return adapted(base, **{"target_modules": ["0", "2"], "modules_to_save": ["4"]} | config)


def simulate(model, lora, algorithm=SGD, clients=CLIENTS, **options):
    defaults = {"rounds": 3, "local_steps": 3, "batch_size": None, "engine": "loop"}
    return fewsync.simulate(model, clients, algorithm, lora=lora, **defaults | options)


def layers(model):
    return [part for part in model.modules() if isinstance(part, peft.tuners.lora.LoraLayer)]


def factors(layer):
    return layer.lora_B["default"].weight.data, layer.lora_A["default"].weight.data


def merged(model):
    return copy.deepcopy(model).merge_and_unload().state_dict()


def trained(model, client, optimizer=lambda own: torch.optim.SGD(own, 0.2), mu=0.0):
    """Returns a copy of the model after three full-batch steps."""
    local = copy.deepcopy(model)
    own = [p for p in local.parameters() if p.requires_grad]
    start, steps = [p.detach().clone() for p in own], optimizer(own)
    for _ in range(3):
        steps.zero_grad()
        proximal = sum((p - was).square().sum() for p, was in zip(own, start, strict=True))
        (F.cross_entropy(local(client[0]), client[1]) + mu / 2 * proximal).backward()
        steps.step()
    return local


def mean(states, sizes=SIZES):
    return {
        name: sum(n * state[name] for n, state in zip(sizes, states, strict=True)) / sum(sizes)
        for name in states[0]
    }


def each_round(model, lora, algorithm=SGD, **options):
    """Returns the model before the run and after each round, as a callback sees it."""
    seen = [model]
    keep = [lambda _, shown: seen.append(copy.deepcopy(shown))]
    result = simulate(model, lora, algorithm, callbacks=keep, **options)
    assert_same_model(result.model, seen[-1], 0)
    return seen


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-11)


def assert_fedex_is_exact(model, algorithm=SGD, clients=CLIENTS, **local):
    seen = each_round(model, FEDEX, algorithm, clients=clients)
    for before, after in pairwise(seen):
        locals_ = [trained(before, client, **local) for client in clients]
        assert_close(merged(after), mean([merged(each) for each in locals_]))
        plain = mean([each.state_dict() for each in locals_])
        for name, parameter in after.named_parameters():
            is_base = "base_layer.weight" in name
            assert torch.allclose(parameter, plain[name], 0, 1e-11) != is_base, name


@pytest.mark.parametrize(
    "config",
    [{}, {"use_rslora": True, "rank_pattern": {"2": 2}, "alpha_pattern": {"0": 3}}],
    ids=["plain", "by-layer"],
)
def test_fedex_gives_the_mean_of_the_merged_models_in_every_round(config):
    assert_fedex_is_exact(mlp(**config))


def test_fedex_takes_the_workers_optimizer():
    assert_fedex_is_exact(mlp(), fewsync.FedProx(lr=0.2, mu=0.5), mu=0.5)


def test_fedex_corrects_embeddings_and_convolutions():
    torch.manual_seed(0)
    base = nn.Sequential(nn.Embedding(7, 7), nn.Conv1d(6, 5, 7), nn.Flatten())
    clients = [((inputs.abs() * 3).long() % 7, targets) for inputs, targets in CLIENTS]
    assert_fedex_is_exact(adapted(base, target_modules=["0", "1"]), fewsync.FedAvg(lr=0.2), clients)


def truncated(matrix, rank):
    u, values, v = torch.linalg.svd(matrix, full_matrices=False)
    return u[:, :rank] * values[:rank], v[:rank]


def product(layer):
    b, a = factors(layer)
    return layer.scaling["default"] * b @ a


@pytest.mark.parametrize("rslora", [False, True])
def test_flex_matches_clients_that_really_have_their_own_ranks(rslora):
    model = mlp(use_rslora=rslora)
    own = [mlp(r=rank, use_rslora=rslora) for rank in RANKS]
    for local, rank in zip(own, RANKS, strict=True):
        for small, large in zip(layers(local), layers(model), strict=True):
            factors(small)[1].copy_(factors(large)[1][:rank])
        local.base_model.model[4].load_state_dict(model.base_model.model[4].state_dict())
    for server in each_round(model, RANKED)[1:]:
        own = [trained(local, client) for local, client in zip(own, CLIENTS, strict=True)]
        sums = mean([dict(enumerate(map(product, layers(local)))) for local in own])
        head = mean([local.base_model.model[4].state_dict() for local in own])
        assert_close(server.base_model.model[4].state_dict(), head)
        for number, layer in enumerate(layers(server)):
            assert_close(product(layer), torch.matmul(*truncated(sums[number], 4)))
        for local, rank in zip(own, RANKS, strict=True):
            local.base_model.model[4].load_state_dict(head)
            for number, layer in enumerate(layers(local)):
                b, a = truncated(sums[number], rank)
                factors(layer)[0].copy_(b / layer.scaling["default"])
                factors(layer)[1].copy_(a)
    result = simulate(model, RANKED)
    for client, local in enumerate(own):
        assert_close(merged(result.client_model(client)), merged(local))


def test_flex_starts_the_workers_optimizer_afresh_in_each_round():
    seen = each_round(mlp(init_lora_weights=False), LoRA("flex"), fewsync.LocalSGDM(lr=2.0))

    def momentum(own):  # Its first step is damped too, which torch's is not.
        optimizer = torch.optim.SGD(own, 2.0, momentum=0.9, dampening=0.9)
        optimizer.state.update({p: {"momentum_buffer": torch.zeros_like(p)} for p in own})
        return optimizer

    for before, after in pairwise(seen):
        locals_ = [trained(before, client, momentum) for client in CLIENTS]
        sums = mean([dict(enumerate(map(product, layers(local)))) for local in locals_])
        for number, layer in enumerate(layers(after)):
            assert_close(product(layer), torch.matmul(*truncated(sums[number], 4)))


@pytest.mark.parametrize(("rank", "inputs"), [(0, 9), (2, 9), (6, 9), (3, 3)])
def test_rounding_decides_nothing_in_the_best_factors(rank, inputs):
    torch.manual_seed(rank)
    left = torch.randn(7, rank) @ torch.randn(rank, 12)
    right, last_a = torch.randn(12, inputs), torch.randn(4, inputs)
    b, a = best_factors(left, right, last_a)
    torch.testing.assert_close(b @ a, torch.matmul(*truncated(left @ right, 4)), rtol=0, atol=1e-3)
    torch.testing.assert_close(a[:inputs] @ a[:inputs].T, torch.eye(min(4, inputs)))
    for _ in range(5):
        order, noise = torch.randperm(12), 1 + 2e-7 * torch.randn(7, 12)
        other = best_factors(-(left * noise)[:, order], -right[order], last_a)
        torch.testing.assert_close(other, (b, a), rtol=0, atol=1e-3)


def test_ffa_averages_b_beside_a_frozen_a():
    seen = each_round(mlp(), LoRA("ffa"))
    expected = copy.deepcopy(seen[0])
    for layer in layers(expected):
        layer.lora_A.requires_grad_(False)
    for server in seen[1:]:
        locals_ = [trained(expected, client) for client in CLIENTS]
        assert_close(merged(server), mean([merged(local) for local in locals_]))
        expected.load_state_dict(mean([local.state_dict() for local in locals_]))
        assert_close(server.state_dict(), expected.state_dict())


@pytest.mark.parametrize("lora", RULES, ids=name_of)
def test_a_step_that_reads_layers_clients_and_losses_composes_with_every_rule(lora):
    class Curious(fewsync.FedAvg):
        asks_for, needs_layout = ("client",), True

        def step(self, worker, gradient):
            g = gradient(worker.y)
            assert self.layout.views(g).keys() == worker.round.layout.views(g).keys()
            worker.y -= worker.round.lr * g + 0 * gradient.loss * worker.client

    expected = simulate(mlp(), lora, personal=["*modules_to_save*"]).model
    found = simulate(mlp(), lora, Curious(lr=0.2), personal=["*modules_to_save*"]).model
    assert_close(found.state_dict(), expected.state_dict())


@pytest.mark.parametrize("name", ["fedvarp", "qfedavg"])
def test_a_server_that_does_not_take_the_mean_of_the_cohort_is_refused(name):
    with pytest.raises(fewsync.InputError, match="plain mean"):
        simulate(mlp(), FEDEX, fewsync.algorithm(name))


def test_fedsa_averages_a_and_leaves_b_with_each_client():
    own = [mlp() for _ in CLIENTS]
    for _ in range(3):
        own = [trained(local, client) for local, client in zip(own, CLIENTS, strict=True)]
        shared = mean([local.state_dict() for local in own])
        for local in own:
            local.load_state_dict({n: v for n, v in shared.items() if "lora_B" not in n}, False)
    result = simulate(mlp(), LoRA("fedsa"))
    for client, local in enumerate(own):
        assert_close(result.client_model(client).state_dict(), local.state_dict())


@pytest.mark.parametrize("lora", RULES, ids=name_of)
def test_scores_are_those_of_the_returned_models_and_the_given_one_is_untouched(lora):
    model, tests = mlp(), [TEST] * 3
    result = simulate(model, lora, test=TEST, client_test=tests, sampler=lambda *_: [1, 2])

    def loss(of):
        return pytest.approx(F.cross_entropy(of(TEST[0]), TEST[1]).item(), abs=1e-12)

    assert result.history[-1]["test_loss"] == loss(result.model)
    for client in range(lora.rule == "fedsa", 3):  # Under fedsa, client 0 has no B to score.
        assert result.client_scores[client]["loss"] == loss(result.client_model(client))
    if lora.ranks:
        own = layers(result.client_model(0))
        assert [torch.linalg.matrix_rank(product(layer)) for layer in own] == [1, 1]
    assert_same_model(model, mlp(), 0)
    assert all(p.requires_grad for name, p in model.named_parameters() if "lora_" in name)


@pytest.mark.parametrize(
    ("lora", "engine"),
    [*((lora, "batched") for lora in RULES), (FEDEX, "compiled"), (RANKED, "compiled")],
    ids=lambda value: name_of(value) if isinstance(value, LoRA) else value,
)
def test_the_engines_agree(lora, engine):
    model, algorithm = mlp(), fewsync.LocalAdam(lr=0.02, lam=1e-4)
    options = {"batch_size": 4, "drop_last": True, "clients_per_round": 2, "rounds": 4}
    fast, loop = (simulate(model, lora, algorithm, engine=e, **options) for e in (engine, "loop"))
    assert fast.engine == engine
    assert_same_model(fast.model, loop.model)


def test_gpt2_is_exact_under_fedex():
    torch.manual_seed(0)
    sizes = {"vocab_size": 11, "n_positions": 4, "n_embd": 8, "n_layer": 1, "n_head": 2}
    base = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    model = adapted(base, target_modules=["c_attn", "c_proj"], init_lora_weights=False)
    clients = [{"input_ids": torch.randint(11, (3, 4))} for _ in range(2)]
    alone = [
        simulate(model, None, clients=clients, rounds=1, sampler=lambda *_, c=c: [c]).model
        for c in range(2)
    ]
    together = simulate(model, FEDEX, clients=clients, rounds=1).model
    assert_close(merged(together), mean([merged(each) for each in alone], [1, 1]))


@pytest.mark.slow
def test_ranks_agree_with_one_process(ranks):
    model = mlp()

    def run(_):
        return [simulate(model, lora).model.state_dict() for lora in (FEDEX, RANKED)]

    for found in ranks(run):
        assert_close(found, run(0))


@pytest.mark.parametrize("lora", [LoRA("ffa"), LoRA("fedsa"), FEDEX, RANKED], ids=name_of)
def test_resuming_is_exact(lora, tmp_path):
    algorithm, options = fewsync.LocalAdam(lr=0.02), {"clients_per_round": 2, "test": TEST}
    whole = simulate(mlp(), lora, algorithm, rounds=4, **options)
    for rounds in (2, 4):
        options |= {"checkpoint": tmp_path, "resume": True, "rounds": rounds}
        resumed = simulate(mlp(), lora, algorithm, **options)
    assert without_seconds(resumed.history) == without_seconds(whole.history)
    assert_same_model(resumed.client_model(0), whole.client_model(0), 0)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), whole.model.state_dict())
    other = LoRA("flex", ranks=[1, 1, 1]) if lora.rule == "flex" else None
    with pytest.raises(fewsync.InputError, match=r"lora\S* changed|personal changed"):
        simulate(mlp(), other, algorithm, **options)


def test_early_stopping_returns_the_base_of_the_best_round(tmp_path):
    options = {"validation": TEST, "patience": 2, "checkpoint": tmp_path, "checkpoint_every": 1}
    stopped = simulate(mlp(), FEDEX, rounds=30, **options)
    assert stopped.round < len(stopped.history)
    assert_same_model(stopped.model, simulate(mlp(), FEDEX, rounds=stopped.round).model, 0)
    plain = simulate(mlp(), FEDEX, rounds=len(stopped.history), validation=TEST)
    assert without_seconds(stopped.history) == without_seconds(plain.history)


@pytest.mark.parametrize("lora", [LoRA("ffa"), FEDEX], ids=name_of)
def test_callbacks_may_change_the_base_the_scale_and_the_given_model(lora):
    def change(model):
        layers(model)[0].base_layer.weight.mul_(0.5)
        layers(model)[1].set_scale("default", 3.0)

    def callback(record, shown):
        if record["round"] == 1:
            change(shown)
        given.note = record["round"]  # The run then copies the given model again.

    given, staged = mlp(), simulate(mlp(), lora, rounds=1).model
    change(staged)
    found = simulate(given, lora, callbacks=[callback], engine="batched")
    assert_same_model(found.model, simulate(staged, lora, rounds=2).model)


@pytest.mark.falls_back
def test_a_run_that_starts_again_forgets_its_corrections(monkeypatch):
    def check(supervisor, *_):
        if supervisor.engine.name == "batched":
            raise Mismatch("of a test")

    expected = simulate(mlp(), FEDEX)
    monkeypatch.setattr(Supervisor, "check", check)
    found = simulate(mlp(), FEDEX, engine="batched")
    assert_same_model(found.model, expected.model, 0)
    assert without_seconds(found.history) == without_seconds(expected.history)


@pytest.mark.parametrize("lora", [FEDEX, RANKED], ids=name_of)
def test_a_personal_head_and_clients_that_do_not_count_change_no_formula(lora):
    broken, empty = (CLIENTS[0][0] * math.nan, CLIENTS[0][1]), (TEST[0][:0], TEST[1][:0])
    longer = LoRA("flex", ranks=[3, *RANKS, 3]) if lora.ranks else lora
    found = simulate(mlp(), longer, clients=[empty, *CLIENTS, broken], personal=["*.4.*"], rounds=1)
    expected = simulate(mlp(), lora, rounds=1)
    for client in range(3):
        ours, theirs = merged(found.client_model(client + 1)), merged(expected.client_model(client))
        assert_close([ours["0.weight"], ours["2.weight"]], [theirs["0.weight"], theirs["2.weight"]])
        assert not torch.allclose(ours["4.weight"], theirs["4.weight"])


def test_the_bytes_are_those_that_would_travel():
    def counts(lora, model, **options):
        history = simulate(model, lora, local_steps=1, **options).history
        return [(record["bytes_up"] // 8, record["bytes_down"] // 8) for record in history]

    head, a, b = 8 * 5 + 5, 6 + 8, 8 + 8  # The factors' sizes are for each unit of rank.
    assert counts(LoRA("ffa"), mlp(), rounds=1) == [(3 * (head + 4 * b),) * 2]
    assert counts(LoRA("fedsa"), mlp(), rounds=1) == [(3 * (head + 4 * a),) * 2]
    assert counts(RANKED, mlp(), rounds=1) == [(3 * head + sum(RANKS) * (a + b),) * 2]

    # Clients 0 and 1 are owed one product a round. Client 2 then needs four, which cost more than
    # the first layer's 48 weights, and as much as the second's 64.
    cohorts, each = [[0, 1]] * 4 + [[2], [0, 2]], head + a + b
    found = counts(FEDEX, mlp(r=1), rounds=6, sampler=lambda number, _: cohorts[number - 1])
    extra = [0, *[2 * (a + b)] * 3, 48 + 64, a + b]
    assert found == [
        (len(c) * each, len(c) * each + e) for c, e in zip(cohorts, extra, strict=True)
    ]


def test_a_server_that_does_not_take_the_mean_is_refused():
    model = mlp()
    for name in ("fedavgm", "fedadamom", "local-adamom", "minibatch-sgd", "fednova", "fedexp"):
        with pytest.raises(fewsync.InputError, match="takes the plain mean"):
            simulate(model, FEDEX, fewsync.algorithm(name))


@pytest.mark.parametrize("algorithm", [fewsync.SCAFFOLD(), fewsync.Ditto()])
def test_only_fedex_takes_state_that_lasts_between_rounds(algorithm):
    first, second = (
        simulate(mlp(), FEDEX, each, rounds=1) for each in (algorithm, fewsync.FedAvg())
    )
    assert_same_model(first.model, second.model)
    with pytest.raises(fewsync.InputError, match="carries between rounds"):
        simulate(mlp(), RANKED, algorithm)


def two_adapters():
    model = mlp(modules_to_save=None)
    model.add_adapter("other", peft.LoraConfig(target_modules=["0"]))
    model.base_model.set_adapter(["default", "other"])
    return model


def tied():
    base = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
    base[1].weight = base[0].weight
    return adapted(base, target_modules=["0"])


def changed(change):
    model = mlp()
    change(layers(model)[0])
    return model


@pytest.mark.parametrize(
    ("lora", "model", "options", "words"),
    [
        (FEDEX, mlp, {"privacy": fewsync.Privacy(clip=1.0, epsilon=2.0)}, "cannot take privacy"),
        (FEDEX, mlp, {"aggregator": fewsync.robust.Median()}, "cannot take aggregator"),
        (RANKED, mlp, {"compression": "int8"}, "cannot take compression"),
        (FEDEX, mlp, {"algorithm": fewsync.FedAvg(server_lr=0.99)}, "plain mean"),
        (FEDEX, mlp, {"algorithm": fewsync.FedBuff()}, "asynchronous FedBuff"),
        (FEDEX, mlp, {"personal": ["*lora_B*"]}, "personal cannot name it"),
        (LoRA("fedsa"), mlp, {"patience": 1, "validation": TEST}, "cannot take patience"),
        (LoRA("flex", ranks=[1, 2]), mlp, {}, "2 ranks, but there are 3 clients"),
        (LoRA("flex", ranks=[1, 2, 5]), mlp, {}, "Build the model with r=5"),
        (RANKED, lambda: mlp(lora_bias=True), {}, "lora_bias"),
        (LoRA("ffa"), lambda: nn.Linear(6, 5), {}, "trainable LoRA layers from peft"),
        (LoRA("ffa"), lambda: mlp(use_dora=True), {}, "uses DoRA"),
        (LoRA("ffa"), lambda: changed(lambda x: factors(x)[1].zero_()), {}, "could never learn"),
        (FEDEX, two_adapters, {}, "several adapters"),
        (FEDEX, tied, {}, "tied"),
        (FEDEX, lambda: changed(lambda x: x.base_layer.bfloat16()), {}, "half-precision"),
        (FEDEX, lambda: changed(lambda x: x.lora_A.requires_grad_(False)), {}, "which is frozen"),
        (FEDEX, lambda: changed(lambda x: x.merge()), {}, "merged or disabled"),
        ("fedex", mlp, {}, "lora must be such as"),
    ],
)
def test_what_has_no_meaning_is_refused_by_name(lora, model, options, words):
    with pytest.raises(fewsync.InputError, match=words):
        simulate(model(), lora, **options)


@pytest.mark.parametrize(
    ("rule", "ranks"), [("fedx", None), ("fedex", [1]), ("flex", [0]), ("flex", [1.5]), ("flex", 4)]
)
def test_a_wrong_rule_or_rank_is_refused(rule, ranks):
    with pytest.raises(fewsync.InputError, match=r"rank|Did you mean"):
        LoRA(rule, ranks=ranks)


def test_ffa_takes_privacy_and_a_server_rule():
    frozen, privacy = mlp(), fewsync.Privacy(clip=0.1, noise_multiplier=0.0, repeatable=True)
    for layer in layers(frozen):
        layer.lora_A.requires_grad_(False)
    found, expected = (
        simulate(model, lora, fewsync.FedAdam(), privacy=privacy).model
        for model, lora in ((mlp(), LoRA("ffa")), (frozen, None))
    )
    assert_same_model(found, expected, 0)


BUILDER = """
import peft
from torch import nn

def build(shape, outputs):
    base = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))
    return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["3"]))
"""
COMPARISON = """
model = "mine.py:build"
clients = 2
rounds = 2
local_steps = 2
engine = "loop"
seeds = [3]
trials = 0
[methods.fedex]
algorithm = "fedavg"
lora = "fedex"
[methods.flex]
algorithm = "fedavg"
lora = "flex"
lora_ranks = [1, 2]
"""


def test_a_comparison_stores_no_frozen_base_and_its_runs_still_load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(BUILDER)
    (tmp_path / "plan.toml").write_text(COMPARISON)
    command("compare plan.toml --out all --jobs 1")
    for method, bases in (("fedex", {"base_model.model.3.base_layer.weight"}), ("flex", set())):
        run = tmp_path / "all" / "runs" / method / "seed-3"
        assert {n for n in load_file(run / "model.safetensors") if "lora_" not in n} == bases
    assert json.loads((run / "run.json").read_text())["identity"]["lora.ranks"] == [1, 2]

    # The base is random, so it must be drawn again with the run's seed, whatever the new seed is.
    run = tmp_path / "all" / "runs" / "fedex" / "seed-3"
    command(f"run {run / 'config.toml'} --out alone")
    whole = load_file(tmp_path / "alone" / "model.safetensors")
    loaded = fewsync.load(run, "mine.py:build").model
    torch.testing.assert_close(loaded.state_dict(), whole, rtol=0, atol=0)
    again = "--model mine.py:build --algorithm fedavg --clients 2 --rounds 1 --set lr=0"
    command(f"run {again} --seed 9 --set start_from={run} --set engine=loop --out later")
    torch.testing.assert_close(load_file(tmp_path / "later" / "model.safetensors"), whole)

    nn.init.zeros_(loaded.base_model.model[1].bias)
    with pytest.raises(fewsync.InputError, match=r"leaves out the frozen weights.*1\.bias"):
        fewsync.load(run, loaded)
