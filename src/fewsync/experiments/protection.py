"""Builds the privacy, the aggregator and the attack from a configuration's flat settings."""

from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import TYPE_CHECKING, Any

from fewsync import robust
from fewsync.core.errors import InputError, unknown_name
from fewsync.experiments.user_code import imported
from fewsync.experiments.variants import with_settings
from fewsync.robust.attacks import Attack
from fewsync.robust.rules import RobustRule, as_rule
from fewsync.rounds.privacy import Privacy

if TYPE_CHECKING:
    from fewsync.experiments.config import RunConfig

RULES: dict[str, type[RobustRule]] = {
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


def privacy_of(config: "RunConfig") -> Privacy | None:
    """Returns the `Privacy` that the `privacy_*` settings describe, or None if none is set."""
    given = _under("privacy", config)
    if given and ("epsilon" in given) == ("noise_multiplier" in given):
        raise InputError(
            "Privacy needs either privacy_epsilon or privacy_noise_multiplier, and not both."
        )
    return Privacy(**given) if given else None


def aggregator_of(config: "RunConfig") -> RobustRule | None:
    """Returns the robust aggregator that the settings describe, or None for the mean."""
    name, given = config.aggregator or "mean", _under("aggregator", config)
    if name == "mean":
        _check_takes(None, "aggregator", name, given)
        return None
    if ":" not in name and name not in RULES:
        raise unknown_name("aggregator", name, ["mean", *RULES])
    found = RULES.get(name) or imported(name)
    if isinstance(found, type) and issubclass(found, RobustRule):
        _check_takes(found, "aggregator", name, given)
        return found(**given)
    if (rule := as_rule(found)) is None:
        raise InputError(f"{name} is None, and so no aggregator.")
    held = {setting.name: None for setting in fields(rule)}
    _check_takes(type(rule), "aggregator", name, held | given)
    return with_settings(rule, given)


def attack_of(config: "RunConfig") -> Attack | None:
    """Returns the attack that the settings describe, or None if there is no attack."""
    given = _under("attack", config)
    _check_takes(ATTACKS.get(config.attack or ""), "attack", config.attack or "none", given)
    if config.attack is None:
        return None
    if isinstance(count := given["clients"], int):
        if not 0 <= count <= (config.clients or 10**6):
            raise InputError(f"attack_clients must be from 0 to all the clients, not {count}.")
        given["clients"] = range(count)
    return ATTACKS[config.attack](**given)


def with_noise_fixed(config: "RunConfig") -> "RunConfig":
    """Returns `config` with its target ε replaced by the noise multiplier of the full run.

    A shorter run, such as a trial, then has the same noise as the run that it stands in for.
    """
    privacy, clients = privacy_of(config), config.clients
    if privacy is None:
        return config
    assert clients is not None
    if not 0 < (cohort := config.clients_per_round or clients) <= clients:
        return config  # The run will refuse it.
    multiplier = privacy.multiplier(cohort / clients, config.rounds)
    return config.model_copy(
        update={"privacy_epsilon": None, "privacy_noise_multiplier": multiplier}
    )


def _under(subject: str, config: "RunConfig") -> dict[str, Any]:
    start = f"{subject}_"
    return {n.removeprefix(start): v for n, v in config if n.startswith(start) and v is not None}


def _check_takes(cls: type | None, subject: str, name: str, given: Mapping[str, Any]) -> None:
    settings = fields(cls) if cls else ()
    for key in given.keys() - {setting.name for setting in settings}:
        raise InputError(f"{subject} is {name}, which has no {subject}_{key}.")
    for setting in settings:
        is_needed = setting.default is MISSING and setting.default_factory is MISSING
        if is_needed and setting.name not in given:
            raise InputError(f"{subject} is {name}, which needs {subject}_{setting.name}.")
