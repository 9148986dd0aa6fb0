"""The server's model in its two forms: Flower's arrays, and the flat vector that is stepped."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from flwr.app import ArrayRecord
from torch import nn

from fewsync.algorithms.interface import Algorithm, Round
from fewsync.core.errors import InputError
from fewsync.core.state import State, prefixed, under
from fewsync.flower.records import RecordError, from_record, to_record
from fewsync.flower.state_dict_map import StateDictMap
from fewsync.rounds.personal import personalise
from fewsync.rounds.server import Broadcast, Server


class GlobalModel:
    def __init__(
        self, algorithm: Algorithm, model: nn.Module, patterns: Sequence[str] = ()
    ) -> None:
        """Keeps the server's flat vector and Flower's arrays of the same model in step."""
        algorithm, self.personal, _ = personalise(algorithm, model, patterns)
        self.patterns = list(patterns)
        self.map = StateDictMap(model)
        self.arrays = to_record(model.state_dict())
        """The model as the clients get it."""
        self._sent, buffers = self.map.read(self.arrays)
        self.server = Server.start(algorithm, self._sent, buffers)
        """The server's `x` is a master copy, which keeps steps too small for half precision."""
        self._just_loaded = False

    def broadcast(self, round: Round) -> Broadcast:
        """Returns the broadcast as the clients get it, rounded to the model's dtypes."""
        return self.server.broadcast(round)._replace(x=self._sent)

    def commit(self, server: Server) -> None:
        self.map.add_buffers(server.buffers)
        self._set_server(server, like=self.arrays)

    def set_arrays(self, arrays: ArrayRecord) -> None:
        """Continues from `arrays`, since in Flower the caller holds the model between rounds.

        A weight that the caller has not changed keeps its full precision.
        """
        try:
            x, buffers = self.map.read(arrays)
        except RecordError as error:
            raise InputError(f"The arrays are not the model's state dict: {error}.") from error
        if self._just_loaded and not x.equal(self._sent):
            raise InputError("To resume, start from the arrays that load() returned.")
        server = self.server
        x = server.x.where(x == self._sent, x)
        if not server.steps:  # Before the first step, the server's state may depend on the model.
            server = Server.start(server.algorithm, x, buffers)
        self._set_server(replace(server, x=x, buffers=buffers), like=arrays)

    def is_still(self, arrays: ArrayRecord) -> bool:
        """Returns whether the weights and buffers equal those of `arrays`, bit for bit."""
        before, now = from_record(arrays), from_record(self.arrays)
        same = before.keys() == now.keys() and all(before[key].equal(now[key]) for key in now)
        return same and self.server.x.equal(self._sent)

    def checkpoint(self) -> tuple[State, dict[str, Any]]:
        server = self.server
        tensors = prefixed("arrays", from_record(self.arrays)) | prefixed("state", server.state)
        # The file sorts its tensors, and a client may rely on the order of the keys.
        fields = {"steps": server.steps, "keys": list(self.arrays)}
        return tensors | {"x": server.x}, fields | {"new_buffers": self.map.new_buffers}

    def resume(self, tensors: State, fields: Mapping[str, Any]) -> None:
        saved, state = under("arrays", tensors), under("state", tensors)
        names = [*fields["new_buffers"], *self.server.buffers.keys() & saved.keys()]
        self.map.add_buffers({name: saved[name] for name in names})
        arrays = to_record({key: saved[key] for key in fields["keys"]})
        buffers = self.map.read(arrays)[1]
        server = Server(self.server.algorithm, tensors["x"], buffers, state, fields["steps"])
        self._set_server(server, like=arrays)
        self._just_loaded = True

    def _set_server(self, server: Server, like: ArrayRecord) -> None:
        self.arrays = self.map.write(server.x, server.buffers, like)
        self._sent, buffers = self.map.read(self.arrays)
        self.server, self._just_loaded = replace(server, buffers=buffers), False
