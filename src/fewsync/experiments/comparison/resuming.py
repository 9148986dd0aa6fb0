"""Carrying on with a comparison: over runs that exist, a plan may only add to theirs."""

from collections.abc import Mapping
from typing import Any

from fewsync.core.errors import InputError
from fewsync.core.settings import check_same
from fewsync.experiments.comparison.plan import ComparisonPlan
from fewsync.experiments.comparison.reading import read_plan
from fewsync.experiments.config import anchored
from fewsync.experiments.dry_run import quiet
from fewsync.experiments.runner import FREE
from fewsync.runs.comparison import ComparisonFolder
from fewsync.runs.files import settings_in


def stored_settings(folder: ComparisonFolder) -> dict[str, Any]:
    settings = anchored(folder.read_plan(), folder.path)
    with quiet(), settings_in(folder.plan_path):
        read_plan(settings)
    return settings


def record_plan(
    folder: ComparisonFolder, plan: ComparisonPlan, fingerprints: Mapping[str, int]
) -> None:
    folder.check_no_other_work()
    if folder.has_runs():
        with quiet():
            _check_adds_to(read_plan(stored_settings(folder)), plan, folder)
        saved = folder.read_fingerprints()
        check_same(saved, saved | dict(fingerprints), folder.path)
    folder.write_plan(plan.to_toml(), fingerprints)


def _check_adds_to(stored: ComparisonPlan, plan: ComparisonPlan, folder: ComparisonFolder) -> None:
    begun = [method for method in stored.methods if folder.has_begun(method.slug)]
    if lost := {m.label for m in begun} - {m.label for m in plan.methods}:
        raise InputError(f"{folder.path} also compares {min(lost)}. Keep it, or change --out.")
    if plan.seeds[: len(stored.seeds)] != stored.seeds:
        raise InputError(f"{folder.path} has seeds {stored.seeds}. More can only follow those.")

    def identity(of: ComparisonPlan) -> dict[str, Any]:
        # Where merge_clients matters, the data's fingerprint shows it.
        shared = of.shared.model_dump(exclude=FREE | {"out", "merge_clients"})
        methods = {m.label: m.as_written() for m in of.methods if folder.has_begun(m.slug)}
        return shared | of.tuning.model_dump() | methods

    check_same(identity(stored), identity(plan), folder.path)
