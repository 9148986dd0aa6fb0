"""Builds the arguments of a run that are objects, such as its privacy, from flat settings.

A key such as `privacy_clip` or `aggregator_faulty` sets the field of that name. The keys come from
the classes, so a field that is added to one of those needs no change here.
"""

from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from typing import Any, cast

from fewsync import robust
from fewsync.core.declarations import Declaration, Help, documented_arguments
from fewsync.core.errors import InputError, unknown_name
from fewsync.experiments.config import is_of_part
from fewsync.experiments.user_code import imported, is_code
from fewsync.experiments.variants import with_settings
from fewsync.robust.aggregators import RobustRule, as_aggregator
from fewsync.robust.attacks import Attack
from fewsync.rounds.lora import LoRA
from fewsync.rounds.privacy import Privacy, checked_privacy
from fewsync.simulation.samplers import PowerOfChoice

SAMPLERS: dict[str, type] = {"power-of-choice": PowerOfChoice}
AGGREGATORS: dict[str, type[RobustRule]] = {
    "median": robust.Median,
    "trimmed-mean": robust.TrimmedMean,
    "krum": robust.Krum,
    "geometric-median": robust.GeometricMedian,
}
ATTACKS: dict[str, type[Attack]] = {
    "label-flip": robust.LabelFlip,
    "sign-flip": robust.SignFlip,
    "little-is-enough": robust.LittleIsEnough,
    "mimic": robust.Mimic,
}
_CLASSES: dict[str, Mapping[str, type]] = {
    "privacy": {"privacy": Privacy},
    "sampler": SAMPLERS,
    "aggregator": {"any aggregator but mean": RobustRule, **AGGREGATORS},
    "attack": {"any attack": robust.LabelFlip, **ATTACKS},
    "lora": {"lora": LoRA},
}
_PER_METHOD = ("sampler", "aggregator", "lora", "privacy_clip", "privacy_adaptive")
"""Methods may differ in these, since they change neither the threat nor the ε."""
_MAX_HOSTILE = 10**6


def part_declarations() -> dict[str, Declaration]:
    """Returns each flat key, with the help from the docstring of the first class that has it."""
    found: dict[str, Declaration] = {}
    for part, classes in _CLASSES.items():
        for name, cls in classes.items():
            for field in fields(cls):
                key, text = f"{part}_{field.name}", documented_arguments(cls)[field.name]
                help = Help(f"For {name}: {text}", per_method=key.startswith(_PER_METHOD))
                default = None if field.default is MISSING else field.default
                found.setdefault(key, Declaration(field.type, default, help))
    del found["lora_rule"]  # The key `lora` itself names the rule.
    return found


def assembled(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `settings` as `simulate` takes them, with objects in place of the flat keys."""
    return {name: value for name, value in settings.items() if not is_of_part(name)} | {
        "privacy": privacy_of(settings),
        "sampler": _sampler_of(settings),
        "aggregator": _aggregator_of(settings),
        "attack": _attack_of(settings),
        "lora": _lora_of(settings),
    }


def privacy_of(settings: Mapping[str, Any]) -> Privacy | None:
    """Returns the `Privacy` that `settings` describe, or None if the run is not private."""
    given = _under("privacy", settings)
    if (privacy := checked_privacy(settings.get("privacy"))) is not None:
        return with_settings(privacy, given)
    if given and ("epsilon" in given) == ("noise_multiplier" in given):
        raise InputError(
            "Privacy needs either privacy_epsilon or privacy_noise_multiplier, and not both."
        )
    return Privacy(**given) if given else None


def _sampler_of(settings: Mapping[str, Any]) -> Any:
    found, given = settings.get("sampler"), _under("sampler", settings)
    if found is None or found == "uniform":
        _check_takes(None, "sampler", "uniform", given)
        return None
    name = found if isinstance(found, str) else type(found).__name__
    if isinstance(found, str):
        if not is_code(name) and name not in SAMPLERS:
            raise unknown_name("sampler", name, ["uniform", *SAMPLERS])
        found = SAMPLERS.get(name) or imported(name)
    if isinstance(found, type):
        _check_takes(found if is_dataclass(found) else None, "sampler", name, given)
        found, given = found(**given), {}
    if not callable(found):
        raise InputError(f"{name} is not a function, so it cannot be the sampler.")
    _check_takes(
        type(found) if is_dataclass(found) else None, "sampler", name, given, is_built=True
    )
    return with_settings(found, given)


def _aggregator_of(settings: Mapping[str, Any]) -> RobustRule | None:
    found, given = settings.get("aggregator"), _under("aggregator", settings)
    if found is None or found == "mean":
        _check_takes(None, "aggregator", "mean", given)
        return None
    name = found if isinstance(found, str) else type(found).__name__
    if isinstance(found, str):
        if not is_code(name) and name not in AGGREGATORS:
            raise unknown_name("aggregator", name, ["mean", *AGGREGATORS])
        found = AGGREGATORS.get(name) or imported(name)
        if isinstance(found, type) and issubclass(found, RobustRule):
            _check_takes(found, "aggregator", name, given)
            return found(**given)
    if (aggregator := as_aggregator(found)) is None:
        raise InputError(f"{name} is None, so it cannot be the aggregator.")
    _check_takes(type(aggregator), "aggregator", name, given, is_built=True)
    return with_settings(aggregator, given)


def _attack_of(settings: Mapping[str, Any]) -> Any:
    name, given = settings.get("attack"), _under("attack", settings)
    if not isinstance(name, str):
        _check_takes(None, "attack", "none", given)
        return name
    if name not in ATTACKS:
        raise unknown_name("attack", name, ATTACKS)
    _check_takes(ATTACKS[name], "attack", name, given)
    if type(count := given["clients"]) is int:
        if not 0 <= count <= (settings.get("clients") or _MAX_HOSTILE):
            raise InputError(f"attack_clients must be from 0 to all the clients, not {count}.")
        given["clients"] = range(count)
    return ATTACKS[name](**given)


def _lora_of(settings: Mapping[str, Any]) -> Any:
    found, given = settings.get("lora"), _under("lora", settings)
    if isinstance(found, str):
        found = LoRA(cast(Any, found))
    if found is None:
        _check_takes(None, "lora", "none", given)
    return with_settings(found, given) if isinstance(found, LoRA) else found


def _under(part: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    start = f"{part}_"
    return {n.removeprefix(start): value for n, value in settings.items() if n.startswith(start)}


def _check_takes(
    cls: type | None, part: str, name: str, given: Mapping[str, Any], is_built: bool = False
) -> None:
    """Refuses a setting that `cls` lacks, and the lack of one that it requires."""
    own = fields(cls) if cls else ()
    for key in given.keys() - {field.name for field in own}:
        raise InputError(f"{part} is {name}, which has no {part}_{key}.")
    for field in () if is_built else own:
        if field.default is field.default_factory is MISSING and field.name not in given:
            raise InputError(f"{part} is {name}, which needs {part}_{field.name}.")
