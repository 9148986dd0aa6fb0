"""The `fewsync compare` command."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from fewsync.cli import flags
from fewsync.cli.messages import errors_as_messages, resumable, say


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
    seeds: Annotated[
        str | None,
        Option(
            metavar="N",
            help="The number of seeds, or a list of seeds such as 0,1,7. The default is 3.",
        ),
    ] = None,
    trials: Annotated[
        int | None,
        Option(
            help="The number of tuning runs for each method. The default is 15, or the size "
            "of your grid. With 0, nothing is tuned."
        ),
    ] = None,
    search: Annotated[
        str | None,
        Option(help="How tuning chooses the values to try: grid (the default) or random."),
    ] = None,
    model: flags.Model = None,
    dataset: flags.Dataset = None,
    data: flags.Data = None,
    target: flags.Target = None,
    client_column: flags.ClientColumn = None,
    task: flags.Task = None,
    sheet: flags.Sheet = None,
    encoding: flags.Encoding = None,
    header: flags.Header = None,
    clients: flags.Clients = None,
    clients_per_round: flags.ClientsPerRound = None,
    rounds: flags.Rounds = None,
    device: flags.Device = None,
    out: flags.Out = None,
    assignments: flags.Assignments = None,
    resume: flags.Resume = None,
    jobs: Annotated[
        int | None,
        Option(
            min=1,
            max=1024,
            help="The number of runs that train at once, each in its own process. The "
            "default is as many as the cores and memory allow.",
        ),
    ] = None,
    vary: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=A,B",
            help="Repeat the whole comparison for each value of a setting, such as "
            "local_steps=1,8. Repeat this flag to run every combination.",
        ),
    ] = None,
) -> None:
    """Tune algorithms equally, and compare them over seeds.

    Try `fewsync compare demo` first. To search your own values, use --set "lr=[0.01,0.1]". To
    change a setting for one method only, use --set fedadam.beta1=0.8. To continue an interrupted
    comparison, repeat the command with the same --out.

    An algorithm that you give as file.py:object is labelled with the file's name, or with its path
    if two files have the same name. Each file imports modules from its own folder. If one of your
    algorithm's settings has the same name as one of the command's, such as seed, then flags and
    TOML files set the command's setting.
    """
    arguments = dict(locals(), algorithms=",".join(algorithms or []) or None)
    from fewsync.experiments.comparison.configured import carry_out_plans, stored_settings
    from fewsync.experiments.comparison.reading import read_plans
    from fewsync.experiments.recipes import RECIPES
    from fewsync.experiments.resolving import parse_assignments, read_file
    from fewsync.experiments.runner import folder_for
    from fewsync.runs.comparison import ComparisonFolder

    with errors_as_messages():
        changes = flags.typed_settings(arguments)
        for assignment in vary or ():
            key, _, values = assignment.partition("=")
            changes |= parse_assignments([f"vary.{key.strip()}=[{values.strip().strip('[]')}]"])
        if resume is not None:
            flags.check_resumes_alone(source, out)
            plans = read_plans(stored_settings(ComparisonFolder(resume)), changes)
        elif source is not None and flags.is_recipe(source):
            plans = read_plans(RECIPES[source].settings, changes)
        else:
            plans = read_plans(read_file(Path(source)) if source else {}, changes)
        folder = resume or folder_for(plans[0][1].shared, "comparison")

        with resumable("compare", folder, ComparisonFolder(folder).has_plan):
            carry_out_plans(plans, folder, jobs, partial(say, err=True))

        from fewsync.reports import write_report

        report = write_report([folder])
    say(f"{report.summary}\n\nReport: {report.page}")
