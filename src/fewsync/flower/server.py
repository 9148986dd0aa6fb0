"""The server's model and state, and its step."""

from collections.abc import Mapping
from typing import Any

import torch
from flwr.app import ArrayRecord
from torch import Tensor, nn

from fewsync.algorithms.interface import Algorithm, Round
from fewsync.core.buffers import changed_buffers
from fewsync.core.errors import InputError
from fewsync.core.state import State, cloned, prefixed, under
from fewsync.flower.model_map import ModelMap
from fewsync.flower.records import RecordError, from_record, to_record


class Server:
    def __init__(self, algorithm: Algorithm, model: nn.Module) -> None:
        self.algorithm, self.map = algorithm, ModelMap(model)
        self.arrays = to_record(model.state_dict())
        """The model as the clients get it."""
        self.sent, self.buffers = self.map.read(self.arrays)
        self.x = self.sent
        """The master copy of `sent`, which keeps the steps too small for a half-precision model."""
        self.state = algorithm.init_server(self.x)
        self.steps = 0
        self._just_loaded = False

    def adopt(self, arrays: ArrayRecord) -> None:
        """Carry on from `arrays`, since in Flower the caller holds the model between rounds."""
        try:
            given, buffers = self.map.read(arrays)
        except RecordError as error:
            raise InputError(f"The arrays are not the model's state dict: {error}.") from error
        if self._just_loaded and not given.equal(self.sent):
            raise InputError("To resume, start from the arrays that load() returned.")
        self._just_loaded = False
        self._publish(self.x.where(given == self.sent, given), buffers, like=arrays)
        if not self.steps:  # The first state may depend on the first model.
            self.state = self.algorithm.init_server(self.x)

    def step(self, mean: State, round: Round) -> bool:
        """Apply the mean update, unless the result is not finite. Returns whether it was."""
        x, state = self.x.clone(), cloned(self.state)
        self.algorithm.apply(x, state, under("upload", mean), round)
        if not torch.stack([value.sum() for value in (x, *state.values())]).isfinite().all():
            return False
        self._publish(x, changed_buffers(self.buffers, under("buffer", mean)), like=self.arrays)
        self.state, self.steps, self._just_loaded = state, self.steps + 1, False
        return True

    def pack(self) -> tuple[State, dict[str, Any]]:
        tensors = prefixed("arrays", from_record(self.arrays)) | prefixed("state", self.state)
        # The file sorts its tensors, and a client may rely on the order of the keys.
        return tensors | {"x": self.x}, {"steps": self.steps, "keys": list(self.arrays)}

    def unpack(self, tensors: State, fields: Mapping[str, Any]) -> None:
        saved = under("arrays", tensors)
        arrays = to_record({key: saved[key] for key in fields["keys"]})
        self._publish(tensors["x"], self.map.read(arrays)[1], like=arrays)
        self.state, self.steps, self._just_loaded = under("state", tensors), fields["steps"], True

    def _publish(self, x: Tensor, buffers: State, like: ArrayRecord) -> None:
        self.x, self.arrays = x, self.map.write(x, buffers, like)
        self.sent, self.buffers = self.map.read(self.arrays)
