"""One contract for every rule, and each against torch where torch has it."""

import pytest
import torch

import fewsync
from fewsync import rules

# Its five values are a hidden matrix, and an output layer.
LAYOUT = fewsync.algorithms.model_layout(
    torch.nn.Sequential(torch.nn.Linear(3, 1, bias=False), torch.nn.Linear(1, 1))
)
EVERY_RULE = [
    getattr(rules, name)().with_layout(LAYOUT) for name in rules.__all__ if name != "Rule"
] + [
    rules.Adam(bias_correction=True),
    rules.SmoothAdam(bias_correction=True, beta1=0.0),
]
every_rule = pytest.mark.parametrize("rule", EVERY_RULE, ids=lambda rule: type(rule).__name__)


def gradients(*shape, dtype=torch.float64):
    return torch.randn(8, *shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


def directions(rule, stream):
    state = rule.init(stream[0])
    return torch.stack([rule.update(g.clone(), state).clone() for g in stream])


@every_rule
def test_a_stack_equals_its_workers(rule):
    stream = gradients(3, 5) * torch.tensor([[1.0], [100.0], [0.01]])
    alone = torch.stack([directions(rule, stream[:, worker]) for worker in range(3)], dim=1)
    torch.testing.assert_close(directions(rule, stream), alone)


@every_rule
def test_zero_gradients_move_nothing(rule):
    assert not directions(rule, torch.zeros(3, 5)).any()


@every_rule
def test_the_sign_carries_through_so_a_server_can_use_it(rule):
    torch.testing.assert_close(directions(rule, -gradients(5)), -directions(rule, gradients(5)))


@every_rule
def test_the_scratch_gradient_is_not_kept(rule):
    g = gradients(5)[0]
    state = rule.init(g)
    rule.update(g, state)
    assert g.fill_(torch.nan).isnan().all()
    assert all(value.isfinite().all() for value in state.values())


@pytest.mark.parametrize(
    ("rule", "optimizer", "settings"),
    [
        (rules.SGD(), torch.optim.SGD, {}),
        (rules.HeavyBall(momentum=0.8), torch.optim.SGD, {"momentum": 0.8}),
        (rules.Nesterov(momentum=0.8), torch.optim.SGD, {"momentum": 0.8, "nesterov": True}),
        (rules.Adam(bias_correction=True, eps=0.1), torch.optim.Adam, {"eps": 0.1}),
        (
            rules.AMSGrad(bias_correction=True, beta2=0.5),
            torch.optim.Adam,
            {"amsgrad": True, "betas": (0.9, 0.5)},
        ),
        (rules.Adam(beta1=0, beta2=0.9), torch.optim.RMSprop, {"alpha": 0.9}),
        (
            rules.Adagrad(beta1=0, initial_v=0.3),
            torch.optim.Adagrad,
            {"eps": 1e-8, "initial_accumulator_value": 0.3},
        ),
    ],
)
def test_rule_equals_torch(rule, optimizer, settings):
    x = torch.zeros(5, dtype=torch.float64)
    reference = optimizer([x], lr=1.0, **settings)
    for g in gradients(5):
        x.grad = g
        reference.step()
    torch.testing.assert_close(-directions(rule, gradients(5)).sum(0), x, rtol=0, atol=1e-12)


def test_bias_correction_keeps_its_digits_in_float32():
    first = directions(rules.Adam(bias_correction=True), torch.ones(1, 4))
    torch.testing.assert_close(first, torch.ones(1, 4), rtol=0, atol=1e-6)


def test_a_lambda_whose_square_underflows_is_safe():
    assert not directions(rules.SmoothAdam(lam=1e-30), torch.zeros(2, 4)).any()


def test_adamom_stays_put_when_v_vanishes_after_moving():
    found = directions(rules.Adamom(beta2=0), torch.tensor([[1.0, 0.1], [0.0, 0.0]]))
    assert found[0].all()
    assert not found[1].any()


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("fedavg", {"lr": -1}, "lr must be at least 0"),
        ("fedavg", {"lr": float("nan")}, "lr must be at least 0"),
        ("fedavg", {"lr": float("inf")}, "lr must be"),
        ("fedavg", {"lr": "0.1"}, "lr must be a number"),
        ("fedavg", {"lr": True}, "lr must be a number"),
        ("fedavg", {"clip_norm": 0}, "clip_norm must be above 0"),
        ("fedadam", {"beta1": 1}, r"beta1 must be in \[0, 1\)"),
        ("local-adam", {"beta2": 1, "bias_correction": True}, "beta2 must be below 1"),
        ("minibatch-adam", {"beta2": 1, "bias_correction": True}, "beta2 must be below 1"),
        ("des-loc", {"u_every": 1.5}, "u_every must be a whole number"),
        ("fadas", {"delays": "larg"}, "Did you mean 'large'"),
        ("fedadamom", {"bta2": 0.1}, "Did you mean 'beta2'"),
        ("FedAdamon", {}, "Did you mean 'fedadamom'"),
    ],
)
def test_bad_settings_are_named(name, settings, message):
    with pytest.raises(fewsync.InputError, match=message):
        fewsync.algorithm(name, **settings)


def test_algorithms_are_frozen_values():
    algorithm = fewsync.algorithm("fedadamom", lr=0.05)
    assert {algorithm} == {fewsync.FedAdamom(lr=0.05)}
    with pytest.raises(AttributeError):
        algorithm.lr = 1
