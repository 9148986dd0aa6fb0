"""`fewsync run`."""

import shlex
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from fewsync.cli.reporting import errors_as_messages, say
from fewsync.core.errors import InputError

if TYPE_CHECKING:
    from fewsync.experiments.config import RunConfig
    from fewsync.simulation.result import Result


def run(
    file: Annotated[
        Path | None, Argument(help="A TOML file of settings. Flags override it.", metavar="[FILE]")
    ] = None,
    algorithm: Annotated[str | None, Option(help="A name, or module:object.")] = None,
    model: Annotated[str | None, Option(help="A name, or module:function.")] = None,
    dataset: Annotated[str | None, Option(help="A data set's name.")] = None,
    data: Annotated[str | None, Option(help="A folder or archive that holds it.")] = None,
    clients: Annotated[int | None, Option(help="How many clients share the data.")] = None,
    clients_per_round: Annotated[int | None, Option(help="How many train in a round.")] = None,
    rounds: Annotated[int | None, Option(help="The round to stop at.")] = None,
    seed: Annotated[int | None, Option(help="Decides every random draw.")] = None,
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N.")] = None,
    out: Annotated[str | None, Option(help="A new folder for the run.")] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Any setting, such as lr=0.05. Repeatable."),
    ] = None,
    resume: Annotated[
        Path | None, Option(metavar="DIR", help="Carry on a run. Add --rounds to extend it.")
    ] = None,
) -> None:
    """Train a model across simulated clients.

    With no arguments, FedAdamom trains on the built-in digits. `fewsync list` shows the names and
    the settings that you can choose from.
    """
    from fewsync.experiments.config import parse_assignments, read_file, resolve
    from fewsync.experiments.runner import CONFIG, folder_for, run_config, stored_config

    flags = {
        "algorithm": algorithm,
        "model": model,
        "dataset": dataset,
        "data": data,
        "clients": clients,
        "clients_per_round": clients_per_round,
        "rounds": rounds,
        "seed": seed,
        "device": device,
        "out": out,
    }
    with errors_as_messages():
        changes = parse_assignments(assignments or [])
        changes |= {name: value for name, value in flags.items() if value is not None}
        if resume is None:
            config = resolve(read_file(file) if file else {}, changes)
            folder = folder_for(config)
        elif file is None:
            config, folder = stored_config(resume, changes), resume
        else:
            raise InputError("A resumed run uses its own configuration, so leave the file out.")

        # A scheduler's SIGTERM leaves a resumable run, as Ctrl-C does.
        handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            result = run_config(config, folder, resume=resume is not None, progress=True)
        except KeyboardInterrupt:
            hint = f" Carry on with: fewsync run --resume {shlex.quote(str(folder))}"
            say(f"Interrupted.{hint if (folder / CONFIG).exists() else ''}", err=True)
            raise typer.Exit(130) from None
        finally:
            signal.signal(signal.SIGTERM, handler)
    say(_summary(config, result, folder))


def _summary(config: "RunConfig", result: "Result", folder: Path) -> str:
    from rich.filesize import decimal

    history = result.history
    lines = {
        "run": f"{config.algorithm} on {config.dataset}, {config.clients} clients",
        "rounds": f"{len(history)} in {sum(record['seconds'] for record in history):.1f} s of "
        f"training, on the {result.engine} engine",
    }
    final = history[result.round - 1]
    if result.round < len(history):
        lines["model"] = f"from round {result.round}, which had the lowest validation loss"
    for split in ("validation", "test"):
        if f"{split}_accuracy" in final:
            lines[f"{split} accuracy"] = f"{final[f'{split}_accuracy']:.2%}"
        if f"{split}_loss" in final:
            lines[f"{split} loss"] = f"{final[f'{split}_loss']:.4f}"
    up, down = (decimal(sum(r[key] for r in history)) for key in ("bytes_up", "bytes_down"))
    lines |= {"traffic": f"{up} up, {down} down", "saved in": str(folder)}
    width = max(map(len, lines))
    return "\n".join(f"{name:<{width}}  {text}" for name, text in lines.items())
