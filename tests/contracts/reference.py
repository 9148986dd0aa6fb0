"""Plain loops, which share no code with any driver."""

import math
from dataclasses import replace
from statistics import fmean

import torch
from torch import nn

from fewsync.algorithms import Algorithm, Gradient, Round, Upload, model_layout
from tests.support import flat


def assert_same(found, expected, tolerance=1e-9):
    torch.testing.assert_close(dict(found), dict(expected), rtol=tolerance, atol=tolerance)


def _weights(job):
    by_examples = job.weighting == "examples" and not job.algorithm.counts_equally
    return [len(targets) if by_examples else 1 for _, targets in job.clients]


def _mean(job, states):
    sizes = _weights(job)
    mean = {}
    for name, first in states[0].items():
        wide = torch.promote_types(first.dtype, torch.float64)
        value = sum(s[name].to(wide) * n for s, n in zip(states, sizes, strict=True)) / sum(sizes)
        is_whole = not (first.is_floating_point() or first.is_complex())
        mean[name] = (value.round() if is_whole else value).to(first.dtype)
    return mean


def _model_with(job, state):
    model = job.make_model()
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, value in state.items():
        if name in parameters:
            parameters[name].data.copy_(value)
        else:
            path, _, key = name.rpartition(".")
            model.get_submodule(path).register_buffer(key, value.clone())
    return model


def fedavg(job, lr=0.1, upload=None):
    """`torch.optim.SGD` and state dicts. `upload` may alter the change of each parameter."""
    state = job.make_model().state_dict()
    for number in range(job.rounds):
        ends = []
        for inputs, targets in job.clients:
            model = _model_with(job, state)
            optimizer = torch.optim.SGD(model.parameters(), lr=lr * job.lr_decay**number)
            for _ in range(job.steps):
                optimizer.zero_grad()
                job.loss(model(inputs), targets).backward()
                optimizer.step()
            for name, parameter in model.named_parameters() if upload else ():
                parameter.data = state[name] + upload(parameter.data - state[name])
            ends.append(model.state_dict())
        state = _mean(job, ends)
    return state


class _Autograd(Gradient):
    def __init__(self, job, model, data):
        self.function, self.model, self.data, self.is_first = job.loss, model, data, True

    def __call__(self, at):
        model = self.model
        nn.utils.vector_to_parameters(at.clone(), model.parameters())
        # Only a step's first gradient moves the buffers.
        buffers = {} if self.is_first else {n: b.clone() for n, b in model.named_buffers()}
        self.is_first = False
        output = torch.func.functional_call(model, buffers, self.data[0])
        self.value = self.function(output, self.data[1])
        return nn.utils.parameters_to_vector(torch.autograd.grad(self.value, model.parameters()))

    @property
    def loss(self):
        return self.value.detach()[None]


def _facts(job, index, model, x):
    inputs, targets = job.clients[index]
    nn.utils.vector_to_parameters(x.clone(), model.parameters())
    loss = job.loss(model.eval()(inputs), targets).detach()[None]
    model.train()
    size = x.new_tensor([len(targets)])
    return {"client": torch.tensor([index]), "examples": size, "full_loss": loss}


def any_algorithm(job):
    """The algorithm's hooks, called in the documented order."""
    layout = model_layout(model := job.make_model())
    algorithm = job.algorithm.with_layout(layout)
    x, buffers = flat(model), dict(model.named_buffers())
    state, memories = algorithm.init_server(x), [algorithm.init_memory(x) for _ in job.clients]
    for number in range(job.rounds):
        lr = algorithm.lr * job.lr_decay**number
        round = Round(number + 1, lr, algorithm.weight_decay, layout=layout)
        received, uploads, ends = algorithm.broadcast(state, round), [], []
        for i, data in enumerate(job.clients):
            model = _model_with(job, buffers)
            own = replace(round, facts=_facts(job, i, model, x)) if algorithm.asks_for else round
            worker = algorithm.start(x.clone(), x, received, memories[i], own)
            for _ in range(algorithm.step_limit(round) or job.steps):
                algorithm.step(worker, _Autograd(job, model, data))
            uploads.append(algorithm.finish(worker))
            memories[i] = worker.memory
            ends.append(dict(model.named_buffers()))
        round = replace(round, clients=len(job.clients))
        if type(algorithm).apply_uploads is Algorithm.apply_uploads:
            algorithm.apply(x, state, _mean(job, uploads), round)
        else:
            each = map(Upload, range(len(uploads)), _weights(job), uploads)
            algorithm.apply_uploads(x, state, list(each), round)
        buffers = _mean(job, ends)
    nn.utils.vector_to_parameters(x, model.parameters())
    return model.state_dict() | buffers


def largest_quantised(values, density, bits):
    """In plain Python, a chunk at a time."""
    sent = [0.0] * len(values)
    for start in range(0, len(values), 4096):
        chunk = dict(enumerate(values[start : start + 4096].tolist(), start))
        kept = sorted(chunk, key=lambda i: -abs(chunk[i]))[: math.ceil(density * len(chunk))]
        middle = fmean(abs(chunk[i]) for i in kept)
        larger = {i for i in kept if abs(chunk[i]) > middle}
        groups = {None: [[i] for i in kept], 1: [kept], 2: [larger, set(kept) - larger]}[bits]
        for group in filter(None, groups):
            size = fmean(abs(chunk[i]) for i in group)
            for i in group:
                sent[i] = math.copysign(size, chunk[i]) if chunk[i] else 0.0
    return torch.tensor(sent, dtype=values.dtype)


def sparseloco(job, make_optimizer):
    """Each client has a model and a torch optimizer of its own."""
    settings, models = job.algorithm, [job.make_model() for _ in job.clients]
    optimizers = [make_optimizer(model.parameters()) for model in models]
    x = flat(models[0])
    errors = [torch.zeros_like(x) for _ in models]
    for _ in range(job.rounds):
        uploads = []
        for i, (inputs, targets) in enumerate(job.clients):
            start = x + settings.retain * errors[i]
            nn.utils.vector_to_parameters(start.clone(), models[i].parameters())
            for _ in range(job.steps):
                optimizers[i].zero_grad()
                job.loss(models[i](inputs), targets).backward()
                optimizers[i].step()
            error = settings.error_decay * errors[i] + flat(models[i]) - start
            sent = largest_quantised(error, settings.density, settings.bits)
            errors[i] = error - sent
            uploads.append({"sent": sent})
        x = x + settings.server_lr * _mean(job, uploads)["sent"]
    nn.utils.vector_to_parameters(x, models[0].parameters())
    return models[0].state_dict()
