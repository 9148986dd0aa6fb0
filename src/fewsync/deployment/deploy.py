"""Checks that a configuration can run at real sites, and writes a folder for each side."""

import re
import secrets
import shutil
import tempfile
import textwrap
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from modulefinder import ModuleFinder
from pathlib import Path
from typing import Any

import tomli_w

from fewsync.algorithms.interface import takes_uploads
from fewsync.core.errors import InputError, unknown_name
from fewsync.core.version import FORMAT, __version__
from fewsync.data.encoder import Encoder
from fewsync.data.holdout import in_client_order
from fewsync.data.schema import read_schema, schema_text
from fewsync.deployment.credentials import CERTIFICATE, new_certificate, new_site_key
from fewsync.deployment.study import (
    CODE,
    SCHEMA,
    SETTINGS,
    START,
    STUDY,
    Description,
    host_and_port,
    options_of,
)
from fewsync.experiments.baselines import BASELINES
from fewsync.experiments.config import NAMING_CODE, RunConfig, anchored
from fewsync.experiments.problem import read_options
from fewsync.experiments.resolving import algorithm_of, merged, read_file, resolve
from fewsync.experiments.runner import config_text
from fewsync.experiments.trained import (
    has_public_encoder,
    read_encoder,
    starting_encoder,
    weights_file,
)
from fewsync.experiments.user_code import home_of, imported, is_code
from fewsync.models.catalog import MODELS
from fewsync.robust.aggregators import as_aggregator
from fewsync.rounds.combiner import least_cohort
from fewsync.rounds.privacy import NOT_PRIVATE
from fewsync.runs.descriptions import config_path, has_config, read_config
from fewsync.runs.discovery import runs_inside

SERVER = "server"
MIN_SECURE_SITES, _MAX_SITES = 3, 1000
_OF_A_SIMULATION = (
    *("dataset", "data", "data_version", "recipe", "out", "tensorboard", "checkpoint_every"),
    *("clients", "max_clients", "partition", "dirichlet_alpha", "shards_per_client"),
    *("client_test_share", "device", "workers", "memory_budget"),
)
"""The settings that say where a simulation's clients come from, or which machine it runs on."""

_SERVER_README = """\
# The server of the study {name}

Install fewsync {version} with `pip install "fewsync[deploy]=={version}"`. Open the port of
{address} to the sites, which are {sites}. Then run this command in this folder:

    fewsync serve . --out RUN

It waits for the sites, trains, and exits when the study ends. If it is interrupted, repeat the
command. `fewsync report RUN` and `fewsync predict RUN` then work as they do for a simulation.

Keep `server.key` secret. Do not edit the other files, since the sites check them against theirs.
"""
_SITE_README = """\
# The site {site} in the study {name}

Install fewsync {version} with `pip install "fewsync[deploy]=={version}"`. Then run this command in
this folder, with the path of your own data:

    fewsync join . --data YOUR_DATA

It connects to {address}, and listens on no port. It exits when the study ends, and leaves the
trained model in `model/`. If it is interrupted, repeat the command. To check your data in advance,
without connecting, add `--check`.

Your rows never leave this machine. `sent.jsonl` lists every message that does, and they hold:

{sent}

This site runs only fewsync itself{code}. `settings.toml` says how it trains. Do not edit these
files, since they must equal the server's. Keep `site.key` and `private/` secret, and keep this
folder until the study has ended.
"""


def _sent_by_a_site(config: RunConfig, has_schema: bool, is_secure: bool) -> str:
    """Returns the README's list of what a site sends."""
    privacy, sent = options_of(config).example_privacy, []
    if not has_schema:
        sent.append(
            "A summary of your data: its column names, counts, means, sums of squares and "
            "categories. Whatever covers fewer than 5 rows is withheld. `--check` shows it."
        )
    if is_secure:
        sent.append(
            "Each round's update to the model, masked so that the server learns only the sum over "
            "all the sites. The command prints a fingerprint of the sites' keys. Compare it with "
            "the other sites by telephone, and stop the command if they see another."
        )
    else:
        sent.append("Each round's update to the model, which the server sees as it is.")
    if privacy is None:
        sent.append("Your number of examples, your training loss, and scores on your test rows.")
    elif privacy.repeatable:
        sent.append(f"An ε that is {NOT_PRIVATE}, since anyone can subtract the noise.")
    else:
        sent.append(
            "The ε that you have spent, and your noise multiplier. This site trains with DP-SGD, "
            "so its updates are differentially private for each example. Those two figures reveal "
            "your number of examples. No loss and no score is sent."
        )
    return "\n".join(textwrap.fill(f"- {each}", 100, subsequent_indent="  ") for each in sent)


def deploy(
    source: Path | None,
    changes: Mapping[str, Any],
    sites: Sequence[str],
    address: str,
    out: Path,
    secure_sums: bool | None,
) -> list[str]:
    """Writes a study into `out`, and returns notes about it.

    `source` is a run's folder or a TOML file, whose settings `changes` override. `secure_sums` is
    None for the default, which is to use them whenever there are enough sites.
    """
    host, sites = host_and_port(address)[0], _checked_names(sites)
    if host in ("0.0.0.0", "::"):
        raise InputError(
            f"The sites cannot connect to {host}. Give the name or the address under which they "
            "know the server. `fewsync serve --listen` can then listen on every interface."
        )
    config, encoder, notes = _configuration(source, changes)
    is_secure = len(sites) >= MIN_SECURE_SITES if secure_sums is None else secure_sums
    _check_runs_at_sites(config, len(sites), is_secure)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists, and may hold a study's keys. Use another --out.")
    about = Description(
        format_version=FORMAT,
        name=out.resolve().name,
        id=secrets.token_hex(16),
        address=address,
        sites=sites,
        secure_sums=is_secure,
    )
    out.parent.mkdir(parents=True, exist_ok=True)
    # The study appears whole or not at all, in a folder that only its owner can open.
    with tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent) as temporary:
        (staged := Path(temporary, "study")).mkdir(0o700)
        (server := staged / SERVER).mkdir(0o700)
        _write_shared_files(server, config, encoder)
        keys = {}
        for site in sites:
            shutil.copytree(server, staged / site)
            keys[site] = new_site_key(staged / site)
        certificate = new_certificate(server, host)
        _write_own_files(server, about.model_copy(update={"public_keys": keys}), certificate)
        sent = _sent_by_a_site(config, encoder is not None, is_secure)
        for site in sites:
            own = about.model_copy(update={"site": site})
            _write_own_files(staged / site, own, certificate, sent)
        staged.replace(out)
    if (privacy := options_of(config).privacy) and privacy.repeatable:
        notes.append(
            f"The study is {NOT_PRIVATE}, since anyone can work out its noise from its seed. For "
            "real data, deploy it with --set privacy_repeatable=false."
        )
    if not is_secure:
        why = "With two sites, a sum would hide nothing. " * (secure_sums is None)
        notes.append(f"{why}The study has no secure sums, so the server sees each site's update.")
    return notes


def _checked_names(sites: Sequence[str]) -> list[str]:
    if not 2 <= len(sites) <= _MAX_SITES:
        raise InputError(f"--sites needs from 2 to {_MAX_SITES:,} names, such as cork,oslo,york.")
    taken = {SERVER}
    for site in sites:
        if not re.fullmatch(r"\w[\w .'()&+-]{0,99}", site) or site.endswith("."):
            raise InputError(f"{site!r} cannot be a site's name, since it must name a folder too.")
        if site.casefold() in taken:
            raise InputError(f"The name {site!r} is taken, by another site or by the server.")
        taken.add(site.casefold())
    return in_client_order(sites)


def _configuration(
    source: Path | None, changes: Mapping[str, Any]
) -> tuple[RunConfig, Encoder | None, list[str]]:
    """Returns the study's settings, its encoder if that is known in advance, and notes."""
    is_run = source is not None and source.is_dir()
    base = {} if source is None else _settings_of_run(source) if is_run else read_file(source)
    given, notes = merged(base, changes), []
    if unused := [name for name in _OF_A_SIMULATION if name in merged(changes)]:
        raise InputError(f"{unused[0]} is a setting of simulations, and a study does not use it.")
    if "algorithms" in given or "methods" in given:
        raise InputError(f"{source} is a comparison. Run it, and deploy one of its runs' folders.")
    if given.get("dataset") or given.get("partition", "natural") != "natural":
        notes.append("The simulation dealt its examples out, whereas each site will use its own.")
    settings = {name: value for name, value in given.items() if name not in _OF_A_SIMULATION}
    config = resolve(settings, {"data": "the sites' own"}).located()
    read_options(replace(config, schema=None))  # for its checks

    run = source if is_run and "schema" not in changes else None
    if run is not None:
        encoder: Encoder | None = read_encoder(run)
    elif config.schema is not None:
        encoder = read_schema(config.schema)
    else:
        encoder = starting_encoder(config.start_from) if config.start_from else None
    origin = str(run) if run else None if config.schema else config.start_from
    if options_of(config).privacy and (not encoder or (origin and not has_public_encoder(origin))):
        raise InputError(
            "A private study needs a schema, since scales and categories that came from the sites' "
            "data would give it away. Draft one from public or made-up data with `fewsync schema`, "
            "and add: --set schema=schema.toml"
        )
    if encoder is None:
        notes.append("The study will build its schema from the sites' counts, sums and categories.")
    elif run is not None:
        if any(name in changes for name in ("target", "task", "ignore")):
            raise InputError(f"The schema of {source} fixes the columns. Add: --set schema=none")
        notes.append(
            f"Every site gets the scales and categories of {source}. To build them from the sites' "
            "summaries instead, add: --set schema=none"
        )
    return config, encoder, notes


def _settings_of_run(folder: Path) -> dict[str, Any]:
    if runs := runs_inside(folder):
        raise InputError(f"{folder} holds several runs. Name one of them, such as {runs[0]}.")
    if not has_config(folder):
        raise InputError(
            f"{folder} is not a run that the fewsync command made. Give such a run, or a TOML file "
            'of settings, in which model = "file.py:function" can name your own model.'
        )
    return anchored(read_config(folder), config_path(folder).parent)


def _check_runs_at_sites(config: RunConfig, sites: int, is_secure: bool) -> None:
    """Refuses, by name, whatever has no meaning at real sites or cannot take secure sums."""
    options, algorithm = options_of(config), algorithm_of(config)
    options.check_client_count(sites)
    if config.model is not None and not is_code(config.model) and config.model not in MODELS:
        raise unknown_name("model", config.model, MODELS)
    cohort = options.clients_per_round or sites
    refused = {
        f"{config.algorithm} is a baseline of simulations": config.algorithm in BASELINES,
        "attack is for simulations": options.attack is not None,
        "the rules of lora= are for simulations": options.lora is not None,
        "patience needs scores, which a private study does not send": (
            options.patience and options.privacy
        ),
        "patience needs a validation_share": options.patience and not config.validation_share,
        f"clients_per_round is {cohort}, but there are {sites} sites": cohort > sites,
        f"the aggregator needs more than {cohort} sites a round": (
            (rule := as_aggregator(options.aggregator)) and cohort < least_cohort(rule)
        ),
        "secure sums need three sites, since each of two could work out the other's update": (
            is_secure and sites < MIN_SECURE_SITES
        ),
    }
    for reason in filter(refused.get, refused):
        raise InputError(f"This cannot be a study: {reason}.")
    needs_single = "needs each site's own update"
    leaves_out = "leaves sites out of a round"
    insecure = {
        f"the aggregator {config.aggregator} {needs_single}": options.aggregator is not None,
        f"{type(algorithm).__name__} {needs_single}": takes_uploads(algorithm),
        f"clients_per_round {leaves_out}": cohort < sites,
        f"the sampler {leaves_out}": options.sampler is not None,
        f"drop_rate {leaves_out}": options.drop_rate > 0,
    }
    for reason in filter(insecure.get, insecure) if is_secure else ():
        raise InputError(
            f"With secure sums, the server sees only the sum over all the sites, but {reason}. "
            "Change that setting, or add --no-secure-sums to let the server see each update."
        )


def _write_shared_files(folder: Path, config: RunConfig, encoder: Encoder | None) -> None:
    """Writes what every side has: the settings, and the schema, weights and code that they name."""
    written = tomllib.loads(config_text(replace(config, schema=None)))
    settings = {name: value for name, value in written.items() if name not in _OF_A_SIMULATION}
    if encoder is not None:
        (folder / SCHEMA).write_text(schema_text(encoder, {}, preface=""), encoding="utf-8")
        settings["schema"] = SCHEMA
    if config.start_from:
        shutil.copyfile(weights_file(config.start_from), folder / START)
        settings["start_from"] = START
    homes: dict[Path, str] = {}
    for key in NAMING_CODE:
        if is_code(reference := settings.get(key, "")):
            imported(reference)  # for its checks
            if (home := home_of(reference)) is not None:
                place = homes.setdefault(home, f"{CODE}/{key}")
                settings[key] = _copied_code(reference, home, folder, place)
    (folder / SETTINGS).write_text(tomli_w.dumps(settings), encoding="utf-8")


def _copied_code(reference: str, home: Path, folder: Path, place: str) -> str:
    """Copies the user's module, and the modules in its `home` that it imports, to `place`.

    Returns the reference to the copy. Installed packages are not copied.
    """
    module, _, name = reference.rpartition(":")
    finder = ModuleFinder([str(home)])
    if is_file := module.endswith(".py") or (home / f"{module}.py").is_file():
        file = Path(module).name.removesuffix(".py") + ".py"
        finder.run_script(str(home / file))
    else:
        finder.import_hook(module)
    for path in (Path(f) for each in finder.modules.values() if (f := vars(each)["__file__"])):
        (copy := folder / place / path.relative_to(home)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    return f"{place}/{file}:{name}" if is_file else reference


def _write_own_files(folder: Path, about: Description, certificate: bytes, sent: str = "") -> None:
    (folder / CERTIFICATE).write_bytes(certificate)
    described = about.model_dump(exclude_defaults=True)
    (folder / STUDY).write_text(tomli_w.dumps(described), encoding="utf-8")
    text = (_SITE_README if about.site else _SERVER_README).format_map(
        described
        | {
            "version": __version__,
            "sites": ", ".join(about.sites),
            "sent": sent,
            "code": f", and the Python files in `{CODE}/`" * (folder / CODE).exists(),
        }
    )
    (folder / "README.md").write_text(text, encoding="utf-8")
