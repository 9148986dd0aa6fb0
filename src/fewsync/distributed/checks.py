"""Checks that refuse the models, algorithms and options that `LocalOptimizer` cannot support."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from fewsync.algorithms.interface import NO_FORWARD, Algorithm, adds_to_loss, takes_uploads
from fewsync.core.errors import InputError
from fewsync.core.layout import trainable_parameters

_SHARDING = {"ShardedTensor", "FlatParameter", "FullyShardedDataParallel"}
_FOR_A_SERVER = {
    "privacy": "every rank holds the server, and so would see the sum before its noise. Use "
    "fewsync.flower.Strategy, whose server stands apart. Nor can an optimizer run the DP-SGD of "
    'Privacy(unit="example"), since it sees only the gradient of a whole batch.',
    "aggregator": "ranks sum their updates on the way, and trust one another. Use "
    "fewsync.flower.Strategy, whose server sees each update.",
    "attack": "hostile clients are for simulate.",
    "lora": "its rules are for simulate. For ffa, freeze lora_A. For fedsa, pass "
    'personal=["*lora_B.*"].',
    "client_test": "each rank can score its own model, within shared_model().",
}


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(
            "LocalOptimizer takes the model itself, not its parameters, since buffers are "
            "synchronised too. For groups, pass param_groups=[...]."
        )
    # Compare class names, because importing these classes takes a second.
    kinds = {type(part) for part in (*model.modules(), *model.parameters())}
    if found := _SHARDING & {base.__name__ for kind in kinds for base in kind.__mro__}:
        raise InputError(
            f"The model is sharded by {min(found)}, which LocalOptimizer cannot read. Shard it "
            "with torch.distributed.fsdp.fully_shard instead."
        )
    if len({parameter.device for parameter in trainable_parameters(model).values()}) > 1:
        raise InputError("LocalOptimizer needs all trainable parameters on one device.")


def check_same_trainable(model: nn.Module, known: Mapping[str, nn.Parameter]) -> None:
    """Refuses a change in which parameters train, since the server's state has a fixed layout."""
    identities = set(map(id, known.values()))
    changes = [f"{name} was frozen" for name, p in known.items() if not p.requires_grad] or [
        f"{name} was unfrozen, added or replaced"
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and id(parameter) not in identities
    ]
    if changes:
        raise InputError(
            f"{changes[0]} after the LocalOptimizer was made. To change which parameters train, "
            "call finish(), make the change, and make a new LocalOptimizer. With a Trainer, make "
            "the change between two calls of train(). To change a parameter's values, assign to "
            "its data. If you shard the model, do so before you make any optimizer."
        )


def check_algorithm(algorithm: Algorithm, ranks: int) -> None:
    if adds_to_loss(algorithm):
        raise InputError(NO_FORWARD)
    if algorithm.asynchrony and algorithm.asynchrony.concurrency not in (None, ranks):
        raise InputError("A sync waits for every rank, so concurrency is for simulations only.")


def check_group(group: Mapping[str, Any], known: set[nn.Parameter], own_rule: bool) -> None:
    if any(parameter.requires_grad and parameter not in known for parameter in group["params"]):
        raise InputError(
            "A parameter group holds a tensor that was not one of the model's trainable parameters "
            "when the optimizer was made, so it would never be synchronised."
        )
    if own_rule and (others := {"betas", "beta1", "beta2", "eps", "lam", "momentum"} & set(group)):
        raise InputError(
            f"A parameter group can set lr and weight_decay, but not {', '.join(sorted(others))}. "
            "For more, give the groups to a torch optimizer, and pass that as inner=."
        )


def check_lighthouse(algorithm: Algorithm, group: object) -> None:
    name = type(algorithm).__name__
    if algorithm.needs_everyone or algorithm.pools_memory or takes_uploads(algorithm):
        raise InputError(f"{name} counts on a fixed set of workers, so it cannot take lighthouse=.")
    if group is not None:
        raise InputError(
            "With lighthouse=, the lighthouse says who takes part, so leave out group=. Start each "
            "site by itself, and give all of its ranks to fully_shard or DistributedDataParallel."
        )


def check_personal(**others: object) -> None:
    for name, value in others.items():
        if value not in (None, 0):
            raise InputError(f"personal= does not combine with {name}=. Leave out one of them.")


def refuse(options: Mapping[str, object]) -> None:
    """Raises an error that explains why `LocalOptimizer` does not take an option of `simulate`."""
    for name, value in options.items():
        if name not in _FOR_A_SERVER:
            raise TypeError(f"LocalOptimizer got an unexpected keyword argument {name!r}")
        if value is not None:
            raise InputError(f"LocalOptimizer takes no {name}=: {_FOR_A_SERVER[name]}")


class Bypass:
    """Detects a script that calls `step` on the inner optimizer, whose ranks would never sync."""

    def __init__(self, inner: Optimizer | None) -> None:
        self._steps = 0
        self._hook = None if inner is None else inner.register_step_post_hook(self._count)

    def _count(self, *_: Any) -> None:
        self._steps += 1

    def stop_counting(self) -> None:
        """Stops watching. Call this when the `LocalOptimizer` steps, which shows it is in use."""
        if self._hook is not None:
            self._hook.remove()
        self._steps, self._hook = 0, None

    def check(self) -> None:
        if self._steps > 1:  # `torch.distributed.checkpoint` takes one, to make the state.
            raise InputError(
                f"The inner optimizer took {self._steps} steps and the LocalOptimizer took none, "
                "so each rank has trained alone. Call step() on the LocalOptimizer instead."
            )
