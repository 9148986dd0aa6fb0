"""Rewrites of a convolutional model's graph that compute the same function faster on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from fewsync.simulation.replica import Replica

# Functions that never decrease, so that the largest input gives the largest output.
_RISING_MODULES = (nn.ReLU, nn.ReLU6, nn.Tanh, nn.Sigmoid)
_RISING_CALLS = (F.relu, torch.relu, F.relu6, torch.tanh, torch.sigmoid, "relu", "tanh", "sigmoid")


def convolution_bytes(module: nn.Module) -> int:
    return sum(part.weight.nbytes for part in module.modules() if isinstance(part, nn.Conv2d))


def rewrite(replica: Replica, trace: bool) -> None:
    """Run convolutions channels-last and, if `trace`, pool before activations.

    Either can fail or, through tracing, change what an unusual model computes. The caller checks.
    """
    if trace:
        graph = _Tracer().trace(replica.module)
        modules = dict(replica.module.named_modules())
        for node in list(graph.nodes):
            if node.op == "call_method" and node.target == "view":
                node.target = "reshape"  # `view` refuses channels-last tensors.
            elif _is_max_pool(node, modules):
                _pool_first(node, modules)
        traced = fx.GraphModule(replica.module, graph)
        if {id(b) for b in traced.buffers()} & _own_buffers(replica.module):
            raise ValueError("a traced copy would keep buffers apart from the model's")
        replica.forward = traced
    for part in replica.module.modules():
        if isinstance(part, nn.Conv2d):
            part.register_forward_pre_hook(_channels_last)


class _Tracer(fx.Tracer):
    # Makes a `forward` that reads or changes a buffer show up in the graph.
    proxy_buffer_attributes = True


def _own_buffers(module: nn.Module) -> set[int]:
    """The buffers of the user's own modules, which tracing dissolves. torch's layers stay whole."""
    own = (part for part in module.modules() if not fx.Tracer().is_leaf_module(part, ""))
    return {id(buffer) for part in own for buffer in part.buffers(recurse=False)}


def _channels_last(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    # `contiguous` would leave a one-channel image, and so all that follows it, channels-first.
    return tuple(x.to(memory_format=torch.channels_last) if x.dim() == 4 else x for x in args)


def _is_max_pool(node: fx.Node, modules: dict[str, nn.Module]) -> bool:
    if node.op == "call_module":
        pool = modules[str(node.target)]
        return type(pool) is nn.MaxPool2d and not pool.return_indices
    return node.target is F.max_pool2d and not node.kwargs.get("return_indices")


def _pool_first(pool: fx.Node, modules: dict[str, nn.Module]) -> None:
    """pool(relu(x)) becomes relu(pool(x)), which activates a quarter as many values."""
    activation = pool.all_input_nodes[0]
    if activation.op == "call_module":
        rises = type(modules[str(activation.target)]) in _RISING_MODULES
    else:
        rises = activation.op.startswith("call") and activation.target in _RISING_CALLS
    if not rises or len(activation.users) > 1 or len(activation.all_input_nodes[0].users) > 1:
        return
    source = activation.all_input_nodes[0]
    pool.replace_all_uses_with(activation)
    pool.replace_input_with(activation, source)
    activation.replace_input_with(source, pool)
    pool.append(activation)
