"""`fewsync compare`."""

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
        Option("--algorithms", "--algorithm", metavar="A,B", help="Names, or module:object."),
    ] = None,
    seeds: Annotated[str | None, Option(metavar="N", help="A count, or a list: 0,1,7.")] = None,
    trials: Annotated[int | None, Option(help="Each method's tuning budget. 0 for none.")] = None,
    search: Annotated[str | None, Option(help="grid or random.")] = None,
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
        int | None, Option(min=1, max=1024, help="Runs at once. Else as cores and memory allow.")
    ] = None,
    vary: Annotated[
        list[str] | None,
        Option(metavar="KEY=A,B", help="Repeat it for each value, as local_steps=1,8. Repeatable."),
    ] = None,
) -> None:
    """Tune algorithms equally, and compare them over seeds.

    Try `fewsync compare demo`. Use --set "lr=[0.01,0.1]" to search your own values, and
    --set fedadam.beta1=0.8 for one method. Repeat a command with the same --out to carry on.

    A method in a file is labelled by the file's name, or by its path where two share a name. Each
    imports the modules in its own folder. If its algorithm has a setting with the name of one of
    the command's, such as seed, flags and files set the command's.
    """
    arguments = dict(locals(), algorithms=",".join(algorithms or []) or None)
    from fewsync.experiments.comparison.configured import carry_out_plans, stored_settings
    from fewsync.experiments.comparison.reading import read_plans
    from fewsync.experiments.config import parse_assignments, read_file
    from fewsync.experiments.recipes import RECIPES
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
