"""Records a comparison's plans in its folder, and reconciles them with the runs that it holds.

A change to what all methods share is refused. A change to one method sets that method's runs aside,
so that only that method runs again.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fewsync.core.errors import InputError
from fewsync.core.files import present_in
from fewsync.experiments.comparison.experiment import Experiment, Source
from fewsync.experiments.comparison.plan import Plan, PlannedMethod, check_adds_to
from fewsync.experiments.comparison.search import has_spans
from fewsync.experiments.comparison.variation import Variation
from fewsync.migration import comparisons as format1
from fewsync.runs.comparison import ComparisonFolder
from fewsync.runs.descriptions import read_header
from fewsync.runs.files import HEADER
from fewsync.simulation.fingerprint import (
    CALLBACKS,
    Fingerprints,
    check_unchanged,
    fingerprint,
    with_latest,
)

_METHOD = "the method "


def code_fingerprints(plan: Plan, source: Source) -> dict[str, int]:
    """Returns the fingerprints of the shared code, and of all that each method's runs depend on."""
    found = source.shared_fingerprints(plan)
    for method in plan.methods:
        # These searches spread the whole budget at once, so another budget means other trials.
        is_spread = has_spans(method.space) or plan.tuning.search == "random"
        budget = plan.tuning.trials if is_spread and not method.is_open else None
        own = source.method_fingerprint(plan, method)
        found[_METHOD + method.slug] = fingerprint([method.label, own, list(method.space), budget])
    return found


@contextmanager
def recorded_plans(
    experiments: Sequence[Experiment],
    found: Sequence[dict[str, int]],
    variation: Variation | None,
    path: Path,
    tell: Callable[[str], None],
) -> Iterator[None]:
    """Checks and writes each plan, with the fingerprints `found` for it.

    If any plan is refused, nothing is written or moved. Other processes may work in the folder
    during the block, if they have the same plans. When the block ends, the code's latest
    fingerprints are stored too.
    """
    with ExitStack() as stack:
        with ComparisonFolder(path).exclusively():
            has_company = stack.enter_context(present_in(path))
            if variation is not None:
                variation.check_adds_to_stored()
                _mark_if_mixed(experiments, variation.folder)
            for experiment, now in zip(experiments, found, strict=True):
                if has_company and not _is_as_stored(experiment, now):
                    raise InputError(
                        f"Another process is using {path}, with another plan or other code. "
                        "Processes that share a folder must all be given the same comparison."
                    )
            if not has_company:
                _record(experiments, found, variation, tell)
        try:
            yield
        finally:
            for each in experiments:
                now = code_fingerprints(each.plan, each.source)
                with each.folder.exclusively():
                    stored = each.folder.read_fingerprints()
                    if (latest := with_latest(stored, now)) != stored:
                        each.folder.write_fingerprints(latest)


def _is_as_stored(experiment: Experiment, now: dict[str, int]) -> bool:
    folder, source = experiment.folder, experiment.source
    if not folder.has_plan() or source.stored_terms(folder) != source.terms(experiment.plan):
        return False
    stored = folder.read_fingerprints()
    return all(value in stored.get(name, ()) for name, value in now.items() if name != CALLBACKS)


def _record(
    experiments: Sequence[Experiment],
    found: Sequence[dict[str, int]],
    variation: Variation | None,
    tell: Callable[[str], None],
) -> None:
    reviews = [_reviewed(each, now) for each, now in zip(experiments, found, strict=True)]
    if variation is not None:
        variation.write(all(experiment.privacy is not None for experiment in experiments))
    for each, (fingerprints, edited) in zip(experiments, reviews, strict=True):
        if edited:
            labels = ", ".join(method.label for method in edited)
            place = each.folder.set_aside([method.slug for method in edited])
            tell(f"Changed, and so to be run again: {labels}. The earlier runs are in {place}.")
        if edited or not each.plan.tuning.trials:
            each.folder.forget_tuning()
        toml = each.source.to_toml(each.plan)
        each.folder.write_plan(toml, fingerprints, each.privacy is not None)


def _reviewed(
    experiment: Experiment, now: dict[str, int]
) -> tuple[Fingerprints, list[PlannedMethod]]:
    """Returns the fingerprints to store, and the methods that have changed since their runs.

    Raises `InputError` if anything else has changed.
    """
    plan, source, folder = experiment.plan, experiment.source, experiment.folder
    fresh = {name: [value] for name, value in now.items()}
    folder.check_no_other_work()
    if not folder.has_runs():
        return fresh, []
    stored, terms = source.stored_terms(folder), source.terms(plan)
    begun = [method for method in plan.methods if folder.has_begun(method.slug)]
    if format1.is_format_1(saved := folder.read_fingerprints()):
        labels = format1.edited(saved, source.format_1_fingerprints(plan), folder.path)
        labels |= format1.replanned(stored, terms, plan)
        edited, saved = [method for method in begun if method.label in labels], {}
    else:
        edited = [m for m in begun if now[_METHOD + m.slug] not in saved.get(_METHOD + m.slug, ())]
    kept = [method for method in begun if method not in edited]
    check_adds_to(stored, terms, folder, [method.slug for method in kept])
    shared = {n: value for n, value in now.items() if not n.startswith((CALLBACKS, _METHOD))}
    check_unchanged(saved, shared, folder.path)
    source.check_stored_runs(plan, folder)
    for method in edited:
        experiment.check_starts(method)
    # A method that the plan has dropped keeps its fingerprint, so that it can come back.
    renewed = {_METHOD + method.slug for method in plan.methods if method not in kept}
    return fresh | {name: each for name, each in saved.items() if name not in renewed}, edited


def _mark_if_mixed(experiments: Sequence[Experiment], folder: ComparisonFolder) -> None:
    """Marks private experiments as not private, if another one has no secret noise.

    One run without privacy reveals what the others in the folder protect. If the folder already
    holds private runs, this raises `InputError` instead.
    """
    protected = [each for each in experiments if each.privacy and not each.privacy.repeatable]
    if len(protected) == len(experiments):
        return
    for experiment in protected:
        runs = (header.parent for header in experiment.folder.path.glob(f"*/*/*/{HEADER}"))
        if any(not read_header(run).not_private for run in runs):
            raise InputError(
                f"{folder.path} holds private runs, and a run without privacy would make it unsafe "
                "to share. Use another folder."
            )
        experiment.is_mixed = True
