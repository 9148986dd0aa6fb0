"""A study, as the folder of its server or of one of its sites describes it."""

import hashlib
import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, ValidationError

from fewsync.core.errors import InputError
from fewsync.core.version import __version__
from fewsync.data.encoder import Encoder
from fewsync.data.schema import read_schema
from fewsync.experiments.config import RunConfig
from fewsync.experiments.resolving import algorithm_of, read_file, resolve
from fewsync.experiments.runner import training_options
from fewsync.runs.descriptions import read_toml
from fewsync.simulation.options import Options

STUDY, SETTINGS, SCHEMA, START, CODE = (
    *("study.toml", "settings.toml", "schema.toml", "start.safetensors", "code"),
)
OF_ONE_MACHINE = ("sheet", "encoding", "device", "workers", "memory_budget")
"""The settings that each site may choose for itself."""


class Description(BaseModel):
    """The contents of study.toml."""

    model_config = ConfigDict(extra="forbid", strict=True)

    format_version: int
    name: str
    id: str
    address: str
    sites: list[str]
    """The sites' names, in the order in which a simulation would number them as clients."""
    secure_sums: bool
    site: str | None = None
    """The site whose folder this is, or None in the server's folder."""
    public_keys: dict[str, str] = {}
    """In the server's folder, the key by which it knows each site."""


def options_of(config: RunConfig) -> Options:
    """Returns the options of training that `config` gives, as `simulate` would use them."""
    options = Options(**training_options(config))
    return replace(options, weighting="uniform") if algorithm_of(config).counts_equally else options


def host_and_port(address: str) -> tuple[str, int]:
    """Splits ``HOST:PORT``, in which an IPv6 host has square brackets."""
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and parts.netloc == address and not set(" @") & {*address}:
            return parts.hostname.encode("idna").decode(), parts.port
    except ValueError:
        pass
    raise InputError(f"An address is HOST:PORT, such as server.example.org:9092, not {address!r}.")


@dataclass(frozen=True)
class Study:
    """One side's copy of a study."""

    folder: Path
    about: Description
    config: RunConfig

    @classmethod
    def read(cls, folder: Path, own: Mapping[str, Any], is_site: bool) -> "Study":
        """Reads a folder that `deploy` wrote. `own` holds the settings of this machine alone."""
        folder = folder.expanduser().resolve()
        command, other = ("join", "serve") if is_site else ("serve", "join")
        if not (folder / STUDY).is_file():
            hint = f" Name one of the folders in it, as in: fewsync {command} {folder}/"
            hint += "SITE" if is_site else "server"
            raise InputError(
                f"{folder} has no {STUDY}."
                + (
                    hint
                    if (folder / "server" / STUDY).is_file()
                    else " `fewsync deploy` writes it."
                )
            )
        try:
            about = Description.model_validate(read_toml(folder / STUDY))
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(
                f"In {folder / STUDY}, {problem['loc'][0]}: {problem['msg']}."
            ) from None
        if (about.site is not None) != is_site:
            whose = f"the site {about.site}" if about.site else "the server"
            raise InputError(f"{folder} belongs to {whose}. Use it with `fewsync {other}`.")
        if is_site and about.site not in about.sites:
            raise InputError(f"In {folder / STUDY}, {about.site!r} is not one of the sites.")
        sys.path[:0] = map(str, sorted(folder.glob(f"{CODE}/*")))  # for the user's own packages
        return cls(folder, about, resolve(read_file(folder / SETTINGS), {"data": about.name}, own))

    @property
    def address(self) -> str:
        return self.about.address

    @property
    def public_keys(self) -> dict[str, str]:
        return self.about.public_keys

    @cached_property
    def declared_encoder(self) -> Encoder | None:
        """The encoder of the study's schema, or None if that is built from the sites' summaries."""
        return None if self.config.schema is None else read_schema(self.config.schema)

    @cached_property
    def identity(self) -> dict[str, str]:
        """Hashes of all that the server and the sites must share, under their names in messages."""
        about, folder = self.about, self.folder
        shared = {n: v for n, v in read_toml(folder / SETTINGS).items() if n not in OF_ONE_MACHINE}
        parts = {
            "the version of fewsync": __version__.encode(),
            STUDY: json.dumps([about.id, about.sites, about.secure_sums]).encode(),
            SETTINGS: json.dumps(shared, sort_keys=True).encode(),
            SCHEMA: repr(self.declared_encoder).encode(),
            START: (folder / START).read_bytes() if self.config.start_from else b"",
        }
        for path in folder.glob(f"{CODE}/**/*.py"):  # A transfer may have changed line endings.
            parts[path.relative_to(folder).as_posix()] = b"\n".join(path.read_bytes().splitlines())
        return {name: hashlib.sha256(data).hexdigest() for name, data in parts.items()}

    def differences(self, identity: Mapping[str, str]) -> str:
        """Returns the names of the parts in which another side's `identity` differs, or ""."""
        names = sorted(self.identity.keys() | identity.keys())
        return ", ".join(name for name in names if self.identity.get(name) != identity.get(name))
