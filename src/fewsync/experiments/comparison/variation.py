"""Expands `vary` into its combinations of values.

The comparison is repeated for each, in a subfolder.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from fewsync.core.errors import InputError
from fewsync.runs.comparison import ComparisonFolder, VariedSetting

_MAX_COMBINATIONS, _MAX_NAME_LENGTH = 200, 60


class Combination(NamedTuple):
    """One combination of the values of `vary`, and the form in which it is stored."""

    values: dict[str, Any]
    stored: VariedSetting


class Variation(NamedTuple):
    """All the combinations of `vary`, with their parent folder and the TOML of the whole plan."""

    folder: ComparisonFolder
    combinations: Sequence[Combination]
    toml: str

    def check_adds_to_stored(self) -> None:
        stored = self.folder.read_varied()
        if not stored and self.folder.has_plan():
            raise InputError(f"{self.folder.path} holds a plan without vary. Use another folder.")
        if not stored:
            self.folder.check_no_other_work()
        planned = {each.stored.folder for each in self.combinations}
        for setting in stored:
            has_runs = ComparisonFolder(self.folder.path / setting.folder).has_runs()
            if has_runs and setting.folder not in planned:
                raise InputError(
                    f"{self.folder.path} also has {setting.folder}. Keep it, or use another folder."
                )

    def write(self, is_private: bool) -> None:
        self.folder.write_varied(self.toml, [each.stored for each in self.combinations], is_private)


def shown(value: Any) -> Any:
    """Returns a plain value as it is, and any other as a short text without a memory address."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{key}: {shown(each)}' for key, each in value.items())}}}"
    if isinstance(value, list | tuple | range):
        return f"[{', '.join(str(shown(each)) for each in value)}]"
    if is_dataclass(value) and not isinstance(value, type):
        given = ((f, shown(getattr(value, f.name))) for f in fields(value))
        changed = (f"{f.name}={each}" for f, each in given if each != shown(f.default))
        return f"{type(value).__name__}({', '.join(changed)})"
    return getattr(value, "__name__", type(value).__name__)


def crossed(vary: Any) -> list[Combination]:
    """Returns every combination of the values in `vary`.

    An empty `vary` gives one combination, which has no subfolder.
    """
    if not isinstance(vary, Mapping) or not all(isinstance(key, str) for key in vary):
        raise InputError(
            f"vary gives each setting's values, as local_steps = [1, 8], not {vary!r}."
        )
    axes = {key: _named(key, values) for key, values in vary.items()}
    if (count := math.prod(map(len, axes.values()))) > _MAX_COMBINATIONS:
        raise InputError(f"vary may make {_MAX_COMBINATIONS} combinations, not {count}.")
    combinations = []
    for pairs in product(*axes.values()):
        names = {key: name for key, (name, _) in zip(axes, pairs, strict=True)}
        values = {key: value for key, (_, value) in zip(axes, pairs, strict=True)}
        folder = ",".join(f"{_slug(key)}={_slug(names[key])}" for key in sorted(names))
        combinations.append(Combination(values, VariedSetting(folder=folder, values=names)))
    return combinations


def _named(key: str, values: Any) -> list[tuple[Any, Any]]:
    if isinstance(values, Mapping):
        pairs = [(shown(name), value) for name, value in values.items()]
    elif isinstance(values, list | tuple | range | np.ndarray):
        pairs = [(shown(value), value) for value in values]
    else:
        pairs = []
    if not pairs:
        raise InputError(f"To vary {key}, give values such as [1, 8], not {values!r}.")
    if len({_slug(name) for name, _ in pairs}) < len(pairs):
        names = [name for name, _ in pairs]
        raise InputError(f"The values of {key} need different names, in a dict: not {names}.")
    return pairs


def _slug(name: Any) -> str:
    text = f"{name:.12g}" if isinstance(name, float) else str(name).lower()
    return re.sub(r"[^\w.-]+", "_", text).strip("_.")[:_MAX_NAME_LENGTH]
