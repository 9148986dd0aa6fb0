"""Layers that a copy, a flat vector or a graph gets wrong. Each maps WIDTH to WIDTH."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

WIDTH = 8


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, dtype=torch.float64)


class MaxNorm(Layer):
    def forward(self, x):
        self.weight.data = self.weight.data.renorm(2, 0, 0.3)
        self.bias.data.clamp_(-0.1, 0.1)
        return super().forward(x)


class Reassigned(Layer):
    def forward(self, x):
        self.weight = nn.Parameter(self.weight.detach() * 0.9)
        return super().forward(x)


class Attributed(Layer):
    def __init__(self):
        super().__init__()
        self.weight.passes = 0
        self.weight.register_hook(lambda grad: grad.tril())
        self.bias.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", -p.grad))

    def forward(self, x):
        self.weight.passes += 1
        return super().forward(x) / self.weight.passes


class Resized(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(0, dtype=torch.float64))

    def forward(self, x):
        if not len(self.level):
            self.level.resize_(WIDTH).zero_()
        self.level = 0.5 * self.level + x.detach().mean(0)
        return super().forward(x - self.level)


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1, dtype=torch.float64))
        self.pairs = nn.Parameter(torch.randn(WIDTH, WIDTH, 2, dtype=torch.float64))

    def forward(self, x):
        return (x.cdouble() @ torch.view_as_complex(self.pairs)).abs() * self.gain


class Sparse(nn.Embedding):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, sparse=True, dtype=torch.float64)

    def forward(self, x):
        return x + super().forward(x.argmax(1))


class Unused(Layer):
    def forward(self, x):
        return F.linear(x, self.weight)


class Viewed(Layer):
    def __init__(self):
        super().__init__()
        self.row = self.weight.detach()[1]

    def forward(self, x):
        return super().forward(x) + self.row


class ChannelsLast(nn.Conv2d):
    def __init__(self):
        super().__init__(2, 2, 3, padding=1, dtype=torch.float64)
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        return super().forward(x.view(-1, 2, 2, 2)).flatten(1)


class Padded(nn.Embedding):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, padding_idx=2, dtype=torch.float64)

    def forward(self, x):
        return x + super().forward(x.argmax(1))


class Renormed(nn.Embedding):
    def __init__(self):
        super().__init__(WIDTH, WIDTH, max_norm=1.0, dtype=torch.float64)

    def forward(self, x):
        return x + super().forward(x.argmax(1))


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return -0.5 * gradient


class Reversed(Layer):
    def forward(self, x):
        return super().forward(Reversal.apply(x))


class Branching(Layer):
    def forward(self, x):
        return super().forward(x) if x[0, 0] > 0 else x


class BySize(Layer):
    def forward(self, x):
        return super().forward(x) / len(x) if len(x) % 2 else x - x.mean(0)


class Counting(Layer):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * min(1, self.calls / 4)


class Listed(Layer):
    def forward(self, x):
        return super().forward(x) * torch.tensor([x.detach()[0, 0], *[1.0] * (WIDTH - 1)])


class Teacher(Layer):
    def __init__(self):
        super().__init__()
        self.average = nn.Parameter(self.weight.detach().clone(), requires_grad=False)

    def forward(self, x):
        self.average.data.lerp_(self.weight.data, 0.5)
        return super().forward(x) + x @ self.average.clone()


class InPlace(Layer):
    def forward(self, x):
        y = super().forward(x)
        y[:, 0] = 0
        y[:, 1:3] *= 2
        return y.relu_()


class Checkpointed(Layer):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def hooked():
    layer = Layer()
    layer.register_forward_hook(lambda module, inputs, output: output.clamp(-0.5, 0.5))
    layer.register_forward_pre_hook(lambda module, inputs: inputs[0].roll(1, 1))
    layer.weight.register_hook(lambda grad: grad.triu())
    return layer


def closed_over():
    layer = Layer()
    layer.register_forward_hook(lambda module, inputs, output: output + layer.bias.square())
    return layer


def tied():
    first, second = Layer(), Layer()
    second.weight = first.weight
    return nn.Sequential(first, second)


def tied_by_memory():
    first, second = Layer(), Layer()
    second.weight.data = first.weight.data.t()
    return nn.Sequential(first, second)


PARTS = {
    **{cls.__name__: cls for cls in (MaxNorm, Reassigned, Attributed, Resized, Spectral)},
    **{f.__name__: f for f in (Sparse, Unused, Viewed, ChannelsLast, tied, tied_by_memory)},
    **{cls.__name__: cls for cls in (Padded, Renormed, Reversed, Branching, BySize, Counting)},
    **{f.__name__: f for f in (Listed, Teacher, InPlace, Checkpointed, hooked, closed_over)},
    "weight_norm": lambda: nn.utils.weight_norm(Layer()),
    "pruned": lambda: prune.l1_unstructured(Layer(), "weight", 0.5),
    "spectral_norm": lambda: parametrizations.spectral_norm(Layer()),
    # Recent releases of torch have no TorchScript.
    "scripted": lambda: getattr(torch.jit, "script", lambda module: module)(make_normalised()),
}


def make_normalised():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)).double()
