"""The `fewsync compare` command."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fewsync.cli import flags
from fewsync.cli.messages import errors_as_messages, resumable, say
from fewsync.core.declarations import declarations
from fewsync.experiments.config import ComparisonSettings, Ranking


@flags.for_settings(*flags.OF_A_COMPARISON)
def compare(
    source: flags.Source = None,
    algorithms: Annotated[
        list[str] | None,
        Option(
            "--algorithms",
            "--algorithm",
            metavar="A,B",
            help="The algorithms to compare. Each is a built-in name, or module:object for "
            "your own. The default is fedavg,fedadam,fedadamom.",
        ),
    ] = None,
    *,
    assignments: flags.Assignments = None,
    resume: flags.Resume = None,
    vary: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=A,B",
            help="Repeat the whole comparison for each value of a setting, such as "
            "local_steps=1,8. Repeat this flag to run every combination.",
        ),
    ] = None,
    **given: Any,
) -> None:
    """Tune algorithms equally, and compare them over seeds.

    Try `fewsync compare demo` first. To search your own values, use --set "lr=[0.01,0.1]". To
    change a setting for one method only, use --set fedadam.beta1=0.8. The algorithms pooled and
    alone are references, which train on all the data in one place and on each client by itself.

    To continue a comparison, repeat the command with the same --out. If you have edited a method,
    only that method runs again.

    An algorithm that you give as file.py:object is labelled with the file's name, or with its path
    if two files have the same name. Each file imports modules from its own folder. If one of your
    algorithm's settings has the same name as one of the command's, such as seed, then flags and
    TOML files set the command's setting.
    """
    from fewsync.experiments.comparison.configured import carry_out_configured, stored_settings
    from fewsync.experiments.comparison.plan import check_baseline, stored_tuning
    from fewsync.experiments.comparison.reading import read_plans
    from fewsync.experiments.prepared import quiet
    from fewsync.experiments.recipes import RECIPES
    from fewsync.experiments.resolving import parse_assignments, read_file, resolve
    from fewsync.experiments.runner import folder_for
    from fewsync.runs.comparison import ComparisonFolder

    with errors_as_messages():
        jobs = ComparisonSettings(jobs=given.pop("jobs")).jobs
        ranking = Ranking(**{name: given.pop(name) for name in declarations(Ranking)})
        given["algorithms"] = ",".join(algorithms or []) or None
        changes = flags.typed_settings(given, assignments)
        for assignment in vary or ():
            key, _, values = assignment.partition("=")
            changes |= parse_assignments([f"vary.{key.strip()}=[{values.strip().strip('[]')}]"])
        base: Mapping[str, Any]
        if resume is not None:
            flags.check_resumes_alone(source, given["out"])
            base = stored_settings(ComparisonFolder(resume))
        elif source is not None and flags.is_recipe(source):
            base = RECIPES[source].settings
        else:
            base = read_file(Path(source)) if source else {}
        plans = read_plans(base, changes)
        folder = resume or folder_for(resolve(plans[0].shared), "comparison")
        if stored := stored_tuning(ComparisonFolder(folder)):
            with quiet():  # Any warning has just been shown.
                plans = read_plans(stored, base, changes)
        check_baseline(plans[0], ranking.baseline)

        with resumable("compare", folder, ComparisonFolder(folder).has_plan):
            carry_out_configured(plans, folder, jobs, partial(say, err=True))

        from fewsync.reports import write_report

        with ComparisonFolder(folder).exclusively():
            report = write_report([folder], **vars(ranking))
    say(f"{report.summary}\n\nReport: {report.page}")
