"""Every rule's result and gradient, in machine code, against torch's autograd."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from fewsync.adapters.batch import Batch
from fewsync.adapters.objective import Objective
from fewsync.adapters.replica import Template
from fewsync.engines.compiled import gradient, sharing
from fewsync.engines.compiled.convolutions import direct
from fewsync.engines.compiled.expressions import View, dense
from fewsync.engines.compiled.graphs import KernelGraphs
from fewsync.engines.compiled.kernels import packing
from fewsync.engines.compiled.kernels.sparse import SparseKernel
from fewsync.engines.compiled.passes import optimised
from fewsync.engines.compiled.planning import planned
from fewsync.engines.compiled.program import Program
from fewsync.engines.compiled.runtime import Runtime, Slots
from fewsync.engines.compiled.statements import BlockLoop
from fewsync.engines.trace import Unsupported
from tests.support import flat

LABELS = torch.tensor([2, 0, 1, 2, 2])
WEIGHTS = torch.tensor([0.5, 1.0, 3.0])


class Applied(nn.Module):
    """A function of parameters. Each element of its result weighs differently in the loss."""

    def __init__(self, function, shapes):
        super().__init__()
        self.function = function
        self.operands = nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, _):
        result = self.function(*self.operands)
        weights = torch.arange(result.numel(), dtype=result.dtype).view(result.shape) + 1
        return (result * weights.sin()).sum()


def as_it_is(output, target):
    return output


def statements_of(model, descends=False):
    batch, x = Batch.of(torch.zeros(1), torch.zeros(1)), flat(model)
    template = Template(model, as_it_is, Objective(as_it_is))
    template.objective(model, as_it_is, batch)
    graph = KernelGraphs(template, torch.device("cpu"), math.inf).of(batch)
    loss = dense("loss", (), torch.float64)
    call = gradient.GradientInputs(dense("y", x.shape, x.dtype), {}, loss)
    described = gradient.GraphStructure.of(graph, gathers=False)
    if descends:
        factors = (dense("factors", (), torch.float64, at) for at in range(2))
        return graph, gradient.descent(described, call, *factors)
    return graph, gradient.gradient(described, call, dense("g", x.shape, x.dtype))


def compiled(model, descends=False, traced=None, cores=1):
    graph, statements = traced or statements_of(model, descends)
    program, slots, runtime = Program(planned(statements, cores)), Slots(), Runtime(cores)
    memory = {"y": flat(model), "g": flat(model), "loss": torch.zeros(1, dtype=torch.float64)}
    memory["factors"] = torch.tensor([-0.5, 0.9], dtype=torch.float64)
    memory |= {gradient.Frozen(v.memory): x for v, x in graph.trace.constants.items()}
    for name, tensor in memory.items():
        runtime.bind(slots[name], tensor)
    table, batch = program.linked(slots.__getitem__), torch.zeros(1)
    row = [table.ctypes.data, *[0] * gradient.FIRST_TENSOR, *[batch.data_ptr()] * 2]
    if not runtime.run(np.array([row]), program.workspace):
        raise IndexError
    return memory["loss"][0], memory["y" if descends else "g"]


def check(function, *shapes, dtypes=(torch.float64, torch.float32)):
    for dtype in dtypes:
        torch.manual_seed(0)
        model = Applied(function, shapes).to(dtype)
        loss = model(None)
        parts = torch.autograd.grad(loss, model.operands, materialize_grads=True, allow_unused=True)
        expected = torch.cat([part.flatten() for part in parts])
        tolerance = 1e-10 if dtype == torch.float64 else 3e-5
        tolerance *= max(1, expected.abs().max().item())
        found_loss, found = compiled(model)
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
        assert found_loss.item() == pytest.approx(loss.item(), abs=10 * tolerance, rel=tolerance)
    with pytest.MonkeyPatch.context() as patch:  # Three cores then share even these small steps.
        for limit in "_MIN_ELEMENTS", "_MIN_MULTIPLICATIONS", "_COLUMNS":
            patch.setattr(sharing, limit, 1)
        stepped = compiled(model, descends=True, cores=3)[1]
    torch.testing.assert_close(stepped, 0.9 * flat(model) - 0.5 * expected, rtol=0, atol=tolerance)


def written_in_place(x, y):
    z = x.clone()
    z[1:, ::2] += y[:-1, ::2]
    z[0] = 3
    z[:, 1].mul_(2)
    z[y > 1] = 0.5
    return z.relu_()


def each(*functions):
    """The sum of several, which is quicker to compile than each by itself."""
    return lambda *x: sum((n + 1) * function(*x) for n, function in enumerate(functions))


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


ROWS, CUBE, SCORES = (5, 19), (2, 3, 19), (5, 3)
CASES = {
    "activations": (each(F.relu, F.gelu, F.silu, torch.tanh, torch.sigmoid, F.relu6), ROWS),
    "more activations": (each(F.elu, F.selu, F.leaky_relu, F.logsigmoid, F.hardtanh), ROWS),
    "gelu's approximation": (lambda x: F.gelu(3 * x, approximate="tanh"), ROWS),
    "decomposed by torch": (each(F.softplus, F.hardswish, F.mish), ROWS),
    "functions": (each(torch.exp, torch.expm1, torch.erf, torch.sin, torch.cos, torch.abs), ROWS),
    "of positive values": (
        lambda x: each(torch.log, torch.log1p, torch.sqrt, torch.rsqrt)(x * x + 1),
        ROWS,
    ),
    "powers": (lambda x: sum((x.abs() + 1) ** p for p in (2, 3, 0.5, -1, -0.5, 1.7)), ROWS),
    "rounding": (lambda x: x * each(torch.floor, torch.ceil, torch.round, torch.sign)(3 * x), ROWS),
    "broadcasting": (lambda a, b, c: (a - b) * c / (2 + b * b) + (1 - a), CUBE, (3, 1), ()),
    "choices": (
        lambda a, b: a.clamp(-0.3, 1) + a.maximum(b) + a.where(b > 0, b).masked_fill(a < -1, 2),
        *(ROWS, ROWS),
    ),
    "three operands": (
        lambda a, b, c: a.addcmul(b, c, value=0.3).addcdiv(b, c * c + 1).lerp(c, 0.7),
        *(ROWS, ROWS, ROWS),
    ),
    "writes in place": (written_in_place, ROWS, ROWS),
    "sums": (lambda x: x.sum((0, 2)) + x.mean(-1).sum(0) + x.sum() + x.cumsum(2)[0, :, 7], CUBE),
    "a long sum": (lambda x: x.sum(1) + x.amax(1), (2, 2077)),
    "extremes": (lambda x: x.amax(1) + x.min(1).values + x.max() + x.argmax(1), CUBE),
    "spreads": (lambda x: x.var(1) + x.std(1, unbiased=False) + x.norm(dim=1) + x.norm(1), CUBE),
    "truths": (lambda x: x * (x > 1).any(1, keepdim=True) + x * (x > -2).all(), CUBE),
    "softmax": (lambda x: x.softmax(1) + x.log_softmax(-1) + x.logsumexp(0), CUBE),
    "products": (lambda a, b, c: F.linear(a, b, c) @ b, ROWS, (7, 19), (7,)),
    "scaled products": (lambda a, b, c: c.addmm(a.T, b, beta=0.5, alpha=2), ROWS, (5, 7), (19, 1)),
    "stacks of products": (lambda a, b: a @ b.mT, CUBE, CUBE),
    "the zeros of a ReLU": (lambda x, w: F.linear(x, w).relu(), (3, 1003), (9, 1003)),
    "transposes": (lambda x: x.permute(2, 0, 1).contiguous(), (3, 9, 19)),
    "large products": (lambda x, w, b: F.linear(x, w, b) / 9, (130, 150), (140, 150), (140,)),
    "vectors": (lambda a, b: a @ b + b @ b, ROWS, (19,)),
    "a weight used twice": (lambda x, w: (x @ w).tanh() @ w, (3, 4), (4, 4)),
    "a gradient that is shared": (lambda a, b, c: (a + b) @ c, (3, 4), (3, 4), (4, 2)),
    "gradients that are weights": (lambda a, b, unused: (a * b).sum(), (3,), (3,), (2,)),
    "attention": (attention, *[(2, 2, 5, 4)] * 3),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (3, 19), w, b), CUBE, (3, 19), (3, 19)),
    "bare norms": (
        lambda x: F.layer_norm(x, (19,)) + F.group_norm(x, 3) + F.rms_norm(x, (19,)),
        CUBE,
    ),
    "group norm": (lambda x, w, b: F.group_norm(x, 2, w, b), (2, 6, 3, 3), (6,), (6,)),
    "batch norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), CUBE, (3,), (3,)),
    "batch norm, frozen": (
        lambda x, w: F.batch_norm(x, WEIGHTS.to(x), WEIGHTS.to(x), w),
        *(CUBE, (3,)),
    ),
    "joins": (lambda a, b: torch.cat([a, torch.stack([b, a[0]]), b[None]]), ROWS, (19,)),
    "cuts": (lambda x: x.chunk(2, 1)[1] * x[:, 1::2] + x.unbind()[-1][-9:], ROWS),
    "padding": (lambda x: F.pad(x, (2, -3, -1, 1), value=2.0).flip(0, 2).repeat(2, 1, 2), CUBE),
    "rolls": (lambda x: x.roll((1, -21), (0, 2)), CUBE),
    "triangles": (lambda x: x.tril(2) + 2 * x.triu(), CUBE),
    "embedding": (lambda w: F.embedding(LABELS.view(5, 1), w), (4, 19)),
    "a padding row": (lambda w: F.embedding(LABELS, w, padding_idx=2), (4, 19)),
    "a tied embedding": (lambda w: F.embedding(LABELS, w) @ w.T, (4, 19)),
    "bags": (lambda w: F.embedding_bag(LABELS[:4].view(2, 2), w, padding_idx=0), (4, 19)),
    "one-hot": (lambda x: x * F.one_hot(LABELS, 3), SCORES),
    "lookups": (lambda x: x.index_select(1, LABELS) + x[:, LABELS - 3], CUBE),
    "pairs of indices": (lambda x: x[LABELS.clamp(max=1), :, LABELS], CUBE),
    "gather": (lambda x: x.gather(1, LABELS[:, None]) + x[torch.arange(5), LABELS], SCORES),
    "index_add": (lambda x, y: x.index_add(0, LABELS, y, alpha=2), (3, 19), ROWS),
    "cross-entropy": (
        lambda x: F.cross_entropy(x, LABELS, WEIGHTS.to(x), ignore_index=0, label_smoothing=0.1),
        SCORES,
    ),
    "cross-entropy, unreduced": (lambda x: F.cross_entropy(x, LABELS, reduction="none"), SCORES),
    "cross-entropy of pixels": (lambda x: F.cross_entropy(x, LABELS[None]), (1, 3, 5)),
    "soft labels": (lambda x, y: F.cross_entropy(x, y.softmax(1)), SCORES, SCORES),
    "regression": (each(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss), ROWS, ROWS),
    "two classes": (
        lambda x, y: (
            F.binary_cross_entropy(x.sigmoid(), (y > 0).to(x))
            + F.binary_cross_entropy_with_logits(x, (y > 0).to(x), pos_weight=WEIGHTS.to(x))
        ),
        *(SCORES, SCORES),
    ),
    "divergence": (
        lambda x, y: (
            F.kl_div(x.log_softmax(1), y.detach().softmax(1), reduction="batchmean")
            + F.cosine_similarity(x, y).sum()
        ),
        *(SCORES, SCORES),
    ),
    "max-pooling": (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True), (2, 3, 8, 7)),
    "a pool's indices": (
        lambda x: math.prod(F.max_pool2d_with_indices(x, (2, 3), 1, 1)),
        (3, 6, 7),
    ),
    "average pooling": (
        lambda x: F.avg_pool2d(x, 3, 2, 1, True, False) + F.avg_pool2d(x, 3, 2, 1, True),
        (2, 3, 8, 7),
    ),
    "adaptive pooling": (
        lambda x: (
            F.adaptive_avg_pool2d(x, 1)
            + F.adaptive_avg_pool2d(x, (2, 1))
            + F.adaptive_max_pool2d(x, 2)
        ),
        (2, 3, 4, 6),
    ),
    "sequences": (
        lambda x, w, b: F.max_pool1d(F.conv1d(x, w, b, 2, 1).relu(), 2),
        *((2, 3, 11), (4, 3, 3), (4,)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_operation(name):
    check(*CASES[name])


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    sizes=st.tuples(*[st.sampled_from([1, 2, 7, 16, 35, 70, 130])] * 3),
    flips=st.tuples(st.booleans(), st.booleans()),
)
def test_products_of_any_size_and_layout(sizes, flips):
    shapes = [
        pair[::-1] if flip else pair
        for pair, flip in zip((sizes[:2], sizes[1:]), flips, strict=True)
    ]
    check(
        lambda a, b: (a.T if flips[0] else a) @ (b.T if flips[1] else b),
        *shapes,
        dtypes=[torch.float32],
    )


POOLS = {
    "none": lambda x: x,
    "after ReLU": lambda x: F.max_pool2d(x.relu(), 2),
    "after ReLU in place": lambda x: F.max_pool2d(x.relu_(), 2),
    "before ReLU in place": lambda x: F.max_pool2d(x, 2).relu_(),
    "overlapping": lambda x: F.max_pool2d(x.relu(), (3, 2), 1),
    "padded": lambda x: F.max_pool2d(x.relu(), 2, padding=1),
    "changed between": lambda x: F.max_pool2d(x.add_(1).relu(), 2),
    "also used whole": lambda x: F.max_pool2d(y := x.relu(), 2) * y.mean(),
}


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    pool=st.sampled_from(list(POOLS)),
    channels=st.sampled_from([(1, 4), (3, 18), (8, 2)]),
    size=st.sampled_from([(3, 3), (1, 2), (5, 3)]),
    stride=st.sampled_from([1, 1, (2, 1)]),
    padding=st.sampled_from([0, 1, (0, 2)]),
    extra=st.sampled_from([{}, {}, {}, {"dilation": 2}, {"dilation": (2, 1)}, {"groups": 2}]),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_convolutions(pool, channels, size, stride, padding, extra, layout):
    def function(x, weight, bias):
        x = x.clone(memory_format=layout)
        return POOLS[pool](F.conv2d(x, weight, bias, stride, padding, **extra))

    images = 2, channels[0] * extra.get("groups", 1), 14, 9
    check(function, images, (channels[1], channels[0], *size), channels[1:], dtypes=[torch.float64])


@pytest.mark.parametrize("pool", ["none", "after ReLU"])
def test_a_convolution_whose_filters_are_cut_into_panels(pool, monkeypatch):
    monkeypatch.setattr(direct, "_LARGE_FILTERS", 0)
    shapes = (2, 5, 9, 9), (128, 5, 3, 3), (128,)
    check(lambda x, weight, bias: POOLS[pool](F.conv2d(x, weight, bias, 2, 1)), *shapes)


@pytest.mark.parametrize("pool", ["after ReLU", "after ReLU in place", "before ReLU in place"])
def test_a_pooled_convolution_is_never_whole_and_skips_its_zeros(pool):
    shapes = (4, 3, 10, 10), (16, 3, 3, 3)
    check(function := lambda x, weight: POOLS[pool](F.conv2d(x, weight)), *shapes)
    statements = optimised(statements_of(Applied(function, shapes))[1])
    calls = [each for s in statements if isinstance(s, BlockLoop) for each in s.body]
    assert any(isinstance(getattr(call, "kernel", None), SparseKernel) for call in calls)
    assert all(view.size != 4 * 16 * 8 * 8 for s in statements for view in s.writes)


@pytest.mark.parametrize("function", [torch.exp, torch.tanh, torch.erf, torch.sigmoid, F.relu])
def test_functions_keep_their_precision_over_the_whole_range(function):
    sizes = torch.logspace(-6, 2.5, 24).tolist()
    model = Applied(lambda x: function(x)[0], [(16,)])
    traced = statements_of(model)
    for value in [0, math.inf, -math.inf, math.nan, 88.5, *sizes, *(-size for size in sizes)]:
        nn.init.constant_(model.operands[0], value)
        expected = model.double()(None).float().item()
        close = pytest.approx(
            expected, rel=1e-6, abs=5e-7 if function is torch.erf else 1e-37, nan_ok=True
        )
        assert compiled(model.float(), traced=traced)[0].item() == close, value


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.embedding((x[:, 0] > 9).long() * 5, x),
        lambda x: F.embedding((x[:, 0] > 9).long() * -1, x),
        lambda x: F.cross_entropy(x, (x[:, 0] > 9).long() * 3),
        lambda x: x[(x[:, 0] > 9).long() * -6],
        lambda x: F.binary_cross_entropy(
            x.sigmoid() * x.detach().clamp(1, 9).sub(7).clamp(min=1), x.detach() * 0
        ),
    ],
)
def test_what_torch_finds_out_of_range_is_a_fault(function):
    model = Applied(function, [SCORES])
    graph_of_good_values = statements_of(model)
    with torch.no_grad():
        model.operands[0][2] = 10
    with pytest.raises((IndexError, RuntimeError)):
        model(None)
    with pytest.raises(IndexError):
        compiled(model, traced=graph_of_good_values)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (torch.linalg.inv, "linalg_inv"),
        (lambda x: x.div(2, rounding_mode="floor"), "div.*rounding"),
    ],
)
def test_an_operation_without_a_kernel_is_named(function, named):
    with pytest.raises(Unsupported, match=named):
        compiled(Applied(function, [(3, 3)]))


@settings(derandomize=True, deadline=None, max_examples=8)
@given(
    rows=st.integers(128, 140),
    depth=st.sampled_from([32, 75, 530]),
    columns=st.sampled_from([65, 96, 203]),
    transposed=st.booleans(),
)
def test_large_products_are_taken_in_blocks(rows, depth, columns, transposed):
    def layer(x, weight, bias):
        return torch.addmm(bias, x, weight.t() if transposed else weight) / depth

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "_BLOCK_BYTES", 1 << 14)
        patch.setattr(packing, "_MANY_ROWS", 30)
        check(layer, (rows, depth), (columns, depth)[:: 1 if transposed else -1], (columns,))


@pytest.mark.parametrize("stride", [1, 2, (3, 1)])
@pytest.mark.parametrize("count", [1, 5])
def test_pointwise_convolutions(stride, count):
    def pooled(x, weight, bias):
        result = F.conv2d(x, weight, bias, stride)
        return result.sin().sum() + F.max_pool2d(F.conv2d(x, weight, bias, stride), 2)

    check(pooled, (count, 5, 7, 8), (19, 5, 1, 1), (19,))


def test_the_passes_work_grows_linearly_with_depth(monkeypatch):
    def deep(x, *weights):
        for weight, bias, gain in zip(weights[::3], weights[1::3], weights[2::3], strict=True):
            x = F.layer_norm(F.linear(x, weight, bias), [16], gain).relu()
        return x

    calls, overlaps = [], View.overlaps
    monkeypatch.setattr(View, "overlaps", lambda *pair: calls.append(1) or overlaps(*pair))

    def comparisons(depth):
        model = Applied(deep, [(5, 16), *[(16, 16), (16,), (16,)] * depth])
        statements = statements_of(model, descends=True)[1]
        calls.clear()
        optimised(statements)
        return len(calls)

    assert comparisons(40) < 10 * comparisons(5)
