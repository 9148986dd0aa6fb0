"""Reads a model that `fully_shard` has sharded, and ties its shards to one `Sharded` vector.

Nothing here imports torch's DTensor or FSDP before it has met one, since that takes a second.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fewsync.core.errors import InputError
from fewsync.core.layout import layout_of
from fewsync.distributed.sharded import Sharded
from fewsync.distributed.spread import Cut, Shards, Spread
from fewsync.rounds.weights import FlatWeights


def mesh_of(tensor: Tensor) -> Any:
    """Returns the device mesh of a DTensor, and None for any other tensor."""
    return getattr(tensor, "device_mesh", None)


def local_of(tensor: Any) -> Tensor:
    """Returns this rank's shard of a DTensor, and any other tensor as it is."""
    local: Tensor = tensor if mesh_of(tensor) is None else tensor._local_tensor
    return local


def sharded_axes(dtensor: Any) -> list[int | None]:
    """Returns the axis that each dimension of the mesh shards, or None where it replicates."""
    return [None if each.is_replicate() else each.dim for each in dtensor.placements]


def settled(tensor: Any) -> Any:
    """Returns `tensor`, with any sum that a DTensor still owes, as after a norm, carried out."""
    if mesh_of(tensor) is None or not any(each.is_partial() for each in tensor.placements):
        return tensor
    return as_dtensor(
        tensor.full_tensor(), tensor.shape, mesh_of(tensor), [None] * len(tensor.placements)
    )


def unwrapped(model: nn.Module) -> nn.Module:
    """Returns the model without any DistributedDataParallel wrapper."""
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model


def reshard(model: nn.Module) -> None:
    """Frees any whole parameters, which a forward pass with no backward pass leaves in the model.

    The next forward pass would otherwise use them, and miss any change to the shards.
    """
    for module in model.modules():
        if "FSDPModule" in (base.__name__ for base in type(module).__mro__):
            module.reshard()  # type: ignore[operator]


def check_sharding(model: nn.Module, mesh: Any) -> None:
    """Refuses a model unless its parameters are sharded along one and the same dimension of `mesh`.

    A frozen parameter may also be a plain tensor.
    """
    dimensions: dict[tuple[int, ...], str] = {}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if (own := mesh_of(tensor)) is None:
            if tensor.requires_grad and isinstance(tensor, nn.Parameter):
                raise InputError(
                    f"{name} is not sharded, so the site's ranks would each train their own copy. "
                    "Call fully_shard on the whole model too, after its layers."
                )
            continue
        placements: Sequence[Any] = tensor.placements  # type: ignore[attr-defined]
        along = tuple(i for i, placement in enumerate(placements) if not placement.is_replicate())
        is_simple = len(along) < 2 and all(type(placements[i]).__name__ == "Shard" for i in along)
        dimensions.setdefault(along, name)
        is_alike = len(dimensions) == 1 and own.mesh.tolist() == mesh.mesh.tolist()
        if not (is_simple and is_alike and isinstance(tensor, nn.Parameter)):
            raise InputError(
                f"{name} has the placements {placements} on the ranks {own.mesh.tolist()}. "
                "LocalOptimizer takes a model whose parameters fully_shard has all sharded over "
                "one mesh, and does not support tensor or expert parallelism."
            )
        if tensor.device.type != mesh.device_type:
            raise InputError(
                f"{name} is on the {tensor.device.type} device, unlike its mesh. Give the "
                "parameters their values first, and leave out CPUOffloadPolicy."
            )


def shard_index(dtensor: Any) -> int:
    """Returns the number of the shard that this rank holds."""
    places = zip(dtensor.device_mesh.get_coordinate(), sharded_axes(dtensor), strict=True)
    return next((place for place, axis in places if axis is not None), 0)


def cut_of(dtensor: Any) -> Cut:
    """Returns how a DTensor's values are divided, which is as `torch.chunk` divides one axis."""
    shape, counts = (
        dtensor.shape,
        zip(dtensor.device_mesh.shape, sharded_axes(dtensor), strict=True),
    )
    shards, axis = next(((n, axis) for n, axis in counts if axis is not None), (1, 0))
    length, inner = (shape[axis] if shape else 1), math.prod(shape[axis + 1 :])
    bounds = tuple(min(i * -(-length // shards), length) * inner for i in range(shards + 1))
    return Cut(shape.numel(), max(1, length * inner), bounds)


def as_sharded(tensor: Tensor, shards: Shards) -> Tensor:
    """Returns a `Sharded` or a plain tensor on the memory of `tensor`, which may be a DTensor."""
    if mesh_of(tensor) is None:
        return tensor
    local = local_of(tensor).detach()
    if all(axis is None for axis in sharded_axes(tensor)):
        return local
    return Sharded(Spread(local.view(-1), (cut_of(tensor),), shards.shard), shards, tensor.shape)


def as_dtensor(
    values: Tensor, shape: Sequence[int], mesh: Any, axes: Sequence[int | None]
) -> Tensor:
    """Returns a DTensor of this whole `shape`, whose shard on this rank is a view of `values`."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    local = list(shape)
    for shards, place, axis in zip(mesh.shape, mesh.get_coordinate(), axes, strict=True):
        if axis is not None:
            most = -(-shape[axis] // shards)
            local[axis] = min(most, max(0, shape[axis] - place * most))
    placements = [Replicate() if axis is None else Shard(axis) for axis in axes]
    strides = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(
        values.view(local), mesh, placements, shape=torch.Size(shape), stride=strides
    )


def whole_state_dict(model: nn.Module, keeps: bool) -> dict[str, Tensor]:
    """Gathers a sharded model's state dict, which a rank returns on the CPU if it `keeps` it."""
    wholes: dict[int, Tensor] = {}
    state = model.state_dict(keep_vars=True)
    for key, tensor in {id(tensor): tensor for tensor in state.values()}.items():
        whole = tensor.detach() if mesh_of(tensor) is None else tensor.detach().full_tensor()
        wholes[key] = whole.cpu() if keeps else whole.new_empty(0)
    return {name: wholes[id(tensor)] for name, tensor in state.items()}  # Tied weights stay tied.


def shard_on_load(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook for `load_state_dict`, with which a sharded model can load whole tensors."""
    reshard(model)
    for name, parameter in model.named_parameters(prefix.rstrip("."), remove_duplicate=False):
        whole, mesh = state.get(name), mesh_of(parameter)
        if mesh and whole is not None and not mesh_of(whole) and whole.shape == parameter.shape:
            index = cut_of(parameter).selector(shard_index(parameter), whole.device)
            state[name] = as_dtensor(
                whole.reshape(-1)[index], whole.shape, mesh, sharded_axes(parameter)
            )


class ShardedWeights(FlatWeights):
    """`FlatWeights` whose vector `y` is `Sharded`, and whose `views` are DTensors.

    FSDP pads and owns the parameters' memory, so none of them shares its memory with `y`.
    """

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], model: nn.Module, shards: Shards
    ) -> None:
        self.layout, self.parameters = layout_of(parameters), list(parameters.values())
        own = {name: nn.Parameter(local_of(p).detach()) for name, p in parameters.items()}
        self._local, self._model = FlatWeights(own, share=False), model
        cuts = tuple(map(cut_of, self.parameters))
        self.y = Sharded(Spread(self._local.y, cuts, shards.shard), shards)
        self.views = self._views_of(self.y)
        self.aliased, self.separate, self._gradient = [], self._local.separate, None

    def _views_of(self, vector: Tensor) -> list[Tensor]:
        assert isinstance(vector, Sharded)
        pieces = zip(self.parameters, self._local.layout.split(vector.spread.local), strict=True)
        return [as_dtensor(piece, p.shape, mesh_of(p), sharded_axes(p)) for p, piece in pieces]

    def push(self) -> None:
        self._current().push()

    def pull(self) -> None:
        self._current().pull()

    def gradient(self, scale: Tensor | None = None) -> tuple[Tensor, list[Tensor]]:
        if self._gradient is None:
            flat = torch.empty_like(self.y)
            self._gradient = flat, self._views_of(flat)
        return super().gradient(scale)

    def _current(self) -> FlatWeights:
        """Returns the weights of this rank's shards, which FSDP may have moved in memory."""
        reshard(self._model)
        for own, parameter in zip(self._local.parameters, self.parameters, strict=True):
            own.data = local_of(parameter)
        return self._local
