"""Who trains each workload, and at which of its settings."""

from collections.abc import Collection
from typing import NamedTuple

from benchmarks.speed.workloads import Workload

TITLES = {
    "plain": "plain loop",
    "pfl": "pfl",
    "blazefl": "BlazeFL",
    "fedjax": "FedJAX",
    "fewsync": "fewsync",
}
PEER_VARIANTS = {
    "pfl": ("serial", "processes"),
    "blazefl": ("serial", "threads", "processes"),
    "fedjax": ("jit", "pmap"),
}
ENGINES = ("loop", "tuned", "batched", "compiled")

# The variants that won, or came within the noise of winning, in short runs on two cores. "serial"
# gives one client all the cores; the others give each core a client.
_SMALL_MODEL = {"pfl": ("processes",), "blazefl": ("serial", "threads"), "fedjax": ("jit",)}
_LARGE_MODEL = {"pfl": ("processes",), "blazefl": ("threads",), "fedjax": ("jit",)}
BEST_VARIANTS = {
    "many-small": _SMALL_MODEL,
    "device-cnn": _LARGE_MODEL | {"fedjax": ("pmap",)},
    # Five clients leave one of two cores idle for a third of the round, so "serial" can win.
    "paper-cnn": _LARGE_MODEL | {"blazefl": ("serial", "threads"), "fedjax": ()},
    "own-module": _SMALL_MODEL,
    "own-module-adam": _SMALL_MODEL,
    "scaffold-clip": _SMALL_MODEL,
    "embedding": _SMALL_MODEL,
    "femnist-cnn": _LARGE_MODEL | {"fedjax": ("pmap",)},
    "shakespeare-lstm": _LARGE_MODEL | {"fedjax": ("pmap",)},
    "resnet18": _LARGE_MODEL | {"fedjax": ()},
    # Short runs found no clear winner here. FedJAX cannot run it: see `_obstacle`.
    "resnet18-bn": _LARGE_MODEL
    | {"pfl": ("serial", "processes"), "blazefl": ("serial", "threads")},
    "transformer": _LARGE_MODEL,
    "bert-lora": _LARGE_MODEL | {"pfl": ("serial", "processes"), "fedjax": ("jit", "pmap")},
    "vit-tiny": _LARGE_MODEL,
    "paper-resnet18": _LARGE_MODEL | {"fedjax": ()},
}
TOO_SLOW = "left out, as it takes two to three times as long; `--all-variants` runs it"


class Contender(NamedTuple):
    library: str
    variant: str = ""

    def __str__(self) -> str:
        return TITLES[self.library] + (f" ({self.variant})" if self.variant else "")


def line_up(
    workload: Workload,
    libraries: Collection[str],
    device: str,
    *,
    all_variants: bool,
    engines: bool,
) -> dict[Contender, str | None]:
    """Map each contender to the reason that it cannot run, or to None if it can."""
    # Which variant wins is known only for the CPU.
    variants = PEER_VARIANTS if all_variants or device != "cpu" else BEST_VARIANTS[workload.name]
    contenders: dict[Contender, str | None] = {Contender("plain"): None}
    for peer, names in variants.items():
        if not names:
            contenders[Contender(peer)] = TOO_SLOW
        for name in names:
            contenders[Contender(peer, name)] = _obstacle(Contender(peer, name), workload, device)
    for engine in ("", *ENGINES) if engines else ("",):
        contenders[Contender("fewsync", engine)] = None
    return {each: reason for each, reason in contenders.items() if each.library in libraries}


def _obstacle(contender: Contender, workload: Workload, device: str) -> str | None:
    if device != "cpu" and contender.variant in ("processes", "pmap"):
        return "this benchmark uses one GPU, and sets this variant up for CPU cores alone"
    if contender.library == "fedjax" and workload.model == "resnet18-bn":
        return "its models have no state in which to keep BatchNorm's running statistics"
    is_blazefl_pool = contender.library == "blazefl" and contender.variant != "serial"
    if is_blazefl_pool and workload.optimizer != "sgd":
        return "its training loop has SGD built in"
    return None
