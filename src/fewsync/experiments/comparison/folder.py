"""A comparison on disk."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fewsync.core.errors import InputError
from fewsync.core.files import replace_text
from fewsync.core.settings import check_same
from fewsync.experiments.comparison.plan import Method, Plan
from fewsync.experiments.comparison.reading import read_plan
from fewsync.experiments.config import read_file
from fewsync.experiments.runner import FREE

PLAN = "comparison.toml"


class ComparisonFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def final(self, method: Method, seed: int) -> Path:
        return self.path / "runs" / method.slug / f"seed-{seed}"

    def trial(self, method: Method, number: int) -> Path:
        return self.path / "tuning" / method.slug / f"trial-{number}"

    def stored_settings(self) -> dict[str, Any]:
        if not (self.path / PLAN).is_file():
            raise InputError(f"There is no comparison to resume in {self.path}: it has no {PLAN}.")
        return read_file(self.path / PLAN)

    def has_begun(self, method: Method) -> bool:
        return any((self.path / stage / method.slug).exists() for stage in ("tuning", "runs"))

    def begin(self, plan: Plan, fingerprints: Mapping[str, int]) -> None:
        """Record the plan. Over runs that are already here, it may only add to theirs."""
        recorded = self.path / "fingerprints.json"
        if not recorded.exists():
            if any(self.path.glob("*.json*")) or any(self.path.glob("runs/*")):
                raise InputError(f"{self.path} holds other work. Use another folder.")
            if (self.path / PLAN).exists():
                raise InputError(f"{self.path} has a {PLAN} of yours. Use another folder.")
        elif any(self.path.glob("*/*/*/run.json")):
            self._check_adds_to(read_plan(self.stored_settings()), plan)
            try:
                saved = json.loads(recorded.read_text(encoding="utf-8"))
            except ValueError as error:
                raise InputError(f"{recorded} is damaged: {error}") from error
            check_same(saved, saved | dict(fingerprints), self.path)
        replace_text(recorded, json.dumps(fingerprints, indent=2) + "\n")
        replace_text(self.path / PLAN, plan.to_toml())

    def write_tuning(self, tuning: Mapping[str, Any]) -> None:
        replace_text(self.path / "tuning.json", json.dumps(tuning, indent=2) + "\n")

    def _check_adds_to(self, stored: Plan, plan: Plan) -> None:
        begun = [method for method in stored.methods if self.has_begun(method)]
        if lost := {m.label for m in begun} - {m.label for m in plan.methods}:
            raise InputError(f"{self.path} also compares {min(lost)}. Keep it, or change --out.")
        if plan.seeds[: len(stored.seeds)] != stored.seeds:
            raise InputError(f"{self.path} has seeds {stored.seeds}. More can only follow those.")

        def identity(of: Plan) -> dict[str, Any]:
            shared = of.shared.model_dump(exclude=FREE | {"out"})
            methods = {m.label: m.as_written() for m in of.methods if self.has_begun(m)}
            return shared | of.tuning.model_dump() | methods

        check_same(identity(stored), identity(plan), self.path)
