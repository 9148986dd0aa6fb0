"""The `fewsync deploy`, `fewsync serve` and `fewsync join` commands."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fewsync.cli import flags
from fewsync.cli.messages import errors_as_messages, interruptible, say
from fewsync.cli.run import summary
from fewsync.core.errors import InputError
from fewsync.experiments.config import names_in


@contextmanager
def _with_flower(command: str) -> Iterator[None]:
    hint = " Repeat the command to carry on." * (command != "deploy")
    with errors_as_messages(), interruptible(lambda: hint):
        if find_spec("flwr") is None:
            raise InputError(f"fewsync {command} needs an extra: pip install 'fewsync[deploy]'")
        os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
        yield


def _tell(text: str) -> None:
    say(text, err=True)


@flags.for_settings("target", "client_column", "task", "rounds", "seed", "model", "algorithm")
def deploy(
    source: Annotated[
        Path | None,
        Argument(
            metavar="RUN|FILE",
            help="The folder of a run to repeat at real sites, or a TOML file of settings. Flags "
            "override its settings.",
        ),
    ] = None,
    *,
    sites: Annotated[
        str,
        Option(
            metavar="A,B,C",
            help="The names of the sites. To repeat a simulation, use the names of its clients.",
        ),
    ],
    address: Annotated[
        str, Option(metavar="HOST:PORT", help="The address at which the sites reach the server.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The new folder for the study.")],
    secure_sums: Annotated[
        bool | None,
        Option(
            help="Whether the server learns only the sum of the sites' updates. This is the "
            "default for three or more sites."
        ),
    ] = None,
    assignments: flags.Assignments = None,
    **given: Any,
) -> None:
    """Prepare a study, which trains at real sites.

    This writes one folder for the server and one for each site, with the settings, your own code,
    a TLS certificate and a key. It reads no data. Then run `fewsync serve` on the server, and
    `fewsync join` at each site. If --model names your own function, that function is called with no
    arguments, or with (input_shape, outputs) if it requires arguments.
    """
    with _with_flower("deploy"):
        from fewsync.deployment.deploy import SERVER, deploy

        names, changes = names_in(sites), flags.typed_settings(given, assignments)
        for note in deploy(source, changes, names, address, out.expanduser(), secure_sums):
            _tell(note)
    say(
        f"Saved in {out}. Send each site only its own folder, which holds its secret key.\n"
        f"On the server, run:  fewsync serve {shlex.quote(str(out / SERVER))}\n"
        f"At each site, run:   fewsync join {shlex.quote(str(out / names[0]))} --data FILE"
    )


def serve(
    folder: Annotated[
        Path, Argument(metavar="FOLDER", help="The server's folder, which `fewsync deploy` wrote.")
    ],
    out: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="The folder for the results. The default is runs/ and the name of the study.",
        ),
    ] = None,
    listen: Annotated[
        str | None,
        Option(
            metavar="HOST:PORT",
            help="The address to listen on, if the study's address is not this machine's own, as "
            "behind a router. The default is the study's address.",
        ),
    ] = None,
) -> None:
    """Run the server of a study.

    The server waits for every site, trains, and exits when the study ends. Its results are an
    ordinary run folder, for `fewsync report` and `fewsync predict`. If the server is interrupted or
    killed, repeat the command, and the study goes on to the same result.
    """
    with _with_flower("serve"):
        from fewsync.deployment.server import serve
        from fewsync.deployment.study import Study, host_and_port

        study = Study.read(folder, {}, is_site=False)
        out = (out or Path("runs", study.about.name)).expanduser()
        config, result = serve(study, out, host_and_port(listen or study.address), _tell)
    say(summary(config, result, out))


@flags.for_settings("sheet", "encoding", "device")
def join(
    folder: Annotated[
        Path, Argument(metavar="FOLDER", help="This site's folder, which `fewsync deploy` wrote.")
    ],
    *,
    data: Annotated[
        str,
        Option(metavar="PATH", help="This site's own data, in any form that `fewsync run` takes."),
    ],
    min_rows: Annotated[
        int,
        Option(
            metavar="N",
            min=5,
            help="The site withholds any category, statistic or score that covers fewer of its "
            "rows than this.",
        ),
    ] = 5,
    check: Annotated[
        bool,
        Option("--check", help="Only check the data, and show the summary that would be sent."),
    ] = False,
    **given: Any,
) -> None:
    """Take part in a study, as one of its sites.

    The site checks its data, connects to the server, trains, and exits when the study ends. It
    listens on no port. It leaves the trained model in its folder, with a log of all that it sent.
    If the site is interrupted or killed, repeat the command.
    """
    with _with_flower("join"):
        from fewsync.deployment import site
        from fewsync.deployment.study import Study

        study = Study.read(folder, flags.typed_settings(given, None), is_site=True)
        say((site.check if check else site.join)(study, data, min_rows, _tell))
