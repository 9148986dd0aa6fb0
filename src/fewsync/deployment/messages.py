"""What the server and the sites send each other: JSON and named tensors, and never code."""

import json
from dataclasses import dataclass, field
from typing import Any, cast

import safetensors.torch
import torch
from flwr.app import ConfigRecord, RecordDict
from torch import nn

from fewsync.algorithms.interface import Round
from fewsync.core.layout import Layout, structure_of
from fewsync.core.state import State, prefixed, under
from fewsync.core.storage import checksum
from fewsync.engines.accumulator import Stat
from fewsync.engines.engine import Sent
from fewsync.rounds.server import Broadcast
from fewsync.simulation.state import Weights

CHUNK_BYTES = 4 << 20
AVERAGED = [Stat.LOSS, Stat.SQUARED_DISTANCE, Stat.CLIPPED]
"""The statistics of which a secure sum gives the server the weighted mean."""
MAX_SUMMED = 2.0**30
"""The largest statistic, or value of an update, that a site can put into a secure sum."""


@dataclass(frozen=True)
class Content:
    """The content of one of the server's requests, or of a site's reply."""

    kind: str
    """A request's kind names the method of `Site` that answers it. The reply has the same kind,
    unless it is "ungreeted" or "diverged"."""
    fields: dict[str, Any] = field(default_factory=dict)
    tensors: State = field(default_factory=dict)
    unchanged: list[str] = field(default_factory=list)
    """The names of further tensors, which the site already holds from an earlier request."""

    def to_record(self) -> RecordDict:
        text = bytearray(json.dumps([self.kind, self.fields, self.unchanged]).encode())
        copies = {
            f"tensor/{name}": v.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, v in self.tensors.items()
        }
        data = safetensors.torch.save(copies | {"json": torch.frombuffer(text, dtype=torch.uint8)})
        # Each of Flower's objects takes a request, and a `ConfigRecord` is one where an array is 3.
        starts = range(0, len(data), CHUNK_BYTES)
        return RecordDict({str(n): ConfigRecord({"": data[n : n + CHUNK_BYTES]}) for n in starts})

    @classmethod
    def from_record(cls, record: RecordDict) -> "Content":
        chunks = (cast(bytes, record.config_records[n][""]) for n in sorted(record, key=int))
        tensors = safetensors.torch.load(b"".join(chunks))
        kind, fields, unchanged = json.loads(tensors["json"].numpy().tobytes())
        return cls(kind, fields, under("tensor", tensors), unchanged)


def model_identity(model: nn.Module) -> list[Any]:
    """Returns hashes of what is never sent of a model, and so must be built alike everywhere."""
    return [structure_of(model), checksum(p for p in model.parameters() if not p.requires_grad)]


def weights_as_tensors(weights: Weights) -> State:
    return {"x": weights.x} | prefixed("buffer", weights.buffers)


def weights_in(tensors: State) -> Weights:
    return Weights(tensors["x"], under("buffer", tensors))


def sent_as_content(sent: Sent, fields: dict[str, Any]) -> Content:
    """Returns a request to train from `sent`, with further `fields`."""
    (x, buffers, received, clip), round = sent
    tensors = weights_as_tensors(Weights(x, buffers)) | prefixed("received", received)
    rates = [round.number, round.lr, round.weight_decay, round.staleness]
    clipping = {} if clip is None else {"clip": clip}
    return Content("train", fields | {"rates": rates}, tensors | clipping)


def sent_in(request: Content, layout: Layout) -> Sent:
    """Returns what `sent_as_content` was given."""
    tensors = request.tensors
    broadcast = Broadcast(*weights_in(tensors), under("received", tensors), tensors.get("clip"))
    number, lr, weight_decay, staleness = request.fields["rates"]
    return Sent(broadcast, Round(number, lr, weight_decay, staleness, layout=layout))
