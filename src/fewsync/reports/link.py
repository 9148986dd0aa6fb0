"""Estimates the time that a run would take over a network."""

import re
from dataclasses import dataclass

import numpy as np

from fewsync.core.errors import InputError
from fewsync.reports.history import Array
from fewsync.reports.runs import StoredRun

DEFAULT_LINK = "100 Mbit/s, 20 ms"

_LINK = re.compile(
    r"""(?P<rate>\d+(\.\d+)?) \s* (?P<prefix>[kmgt]?) (?P<unit>bits?|bytes?|b) (/s(ec)?|ps)?
        ([\s,;]+ (?P<delay>\d+(\.\d+)?) \s* (?P<delay_unit>ms|s|us|µs))?""",
    re.VERBOSE | re.IGNORECASE,
)
_PREFIXES = {"": 1e0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_SECONDS = {"s": 1.0, "ms": 1e-3}


@dataclass(frozen=True)
class LinkModel:
    """The network link that each client is assumed to have."""

    bits_per_second: float
    round_trip: float
    """The round-trip time, in seconds."""

    @classmethod
    def parse(cls, text: str) -> "LinkModel":
        found = _LINK.fullmatch(text.strip())
        if found is None or not 0 < float(found["rate"]) < 1e15:
            raise InputError(
                "A link is a rate with its unit, and perhaps a round-trip time, such as "
                f'"100Mbit" or "1 Gbit/s, 20 ms", not {text!r}.'
            )
        in_bytes = found["unit"] == "B" or found["unit"].lower().startswith("byte")
        rate = float(found["rate"]) * _PREFIXES[found["prefix"].lower()] * (8 if in_bytes else 1)
        delay_unit = _SECONDS.get((found["delay_unit"] or "s").lower(), 1e-6)
        return cls(rate, float(found["delay"] or 0) * delay_unit)

    def __str__(self) -> str:
        prefix = max(_PREFIXES, key=lambda p: _PREFIXES[p] * (_PREFIXES[p] <= self.bits_per_second))
        rate = self.bits_per_second / _PREFIXES[prefix]
        text = f"{rate:g} {prefix.upper().replace('K', 'k')}bit/s"
        return f"{text}, {1e3 * self.round_trip:g} ms" if self.round_trip else text

    def explained(self) -> str:
        return (
            f"A model, not a measurement. Each client has its own link of {self}, and all work at "
            "once. A round takes one round trip, the time to move one client's download and "
            "upload, and one client's share of the simulator's training time. No client is slow, "
            "and the server's link is never full."
        )

    def seconds(self, run: StoredRun) -> Array:
        """Returns the modelled duration of each round of `run`."""
        costs = run.history.costs
        reported = np.maximum(1, costs["participants"] + costs["dropped"])
        # `bytes_down` includes clients that dropped out, so remove their expected share.
        received = costs["bytes_down"] * (1 - float(run.settings.get("drop_rate", 0)))
        transfer = 8 * (received + costs["bytes_up"]) / self.bits_per_second
        return np.asarray(self.round_trip + (transfer + costs["seconds"]) / reported)
