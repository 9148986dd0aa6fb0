"""A tensor that an algorithm sees as whole, although each rank of a site holds only a shard of it.

Any algorithm therefore gives the unsharded result, without knowing about shards. Each operation
takes the first of these ways that applies:

1. A view only records its shape, strides and offset in the whole vector.
2. An elementwise operation runs on each rank's own values.
3. A sum, mean, norm or extreme of all the values combines one number from each rank.
4. Any other operation gathers the values that it reads, and runs on every rank. Its result is a
   plain tensor. Muon's matrix products take this way, one matrix at a time.

The last way is always right, so the others only save time and memory. torch's DTensor cannot serve
here, since it has no placement for a vector that joins the shards of many parameters.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeGuard

import torch
from torch import Tensor

from fewsync.core.errors import InputError
from fewsync.core.torch_internals import pytree
from fewsync.distributed.spread import Cut, Shards, Spread

aten = torch.ops.aten

_ELEMENTWISE = {
    *(aten.clone, aten._to_copy, aten.copy_, aten.fill_, aten.zero_, aten.masked_fill_),
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like, aten.where),
}
"""The elementwise operations that torch does not tag as pointwise."""
_NEW = {aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full}
_REDUCTIONS = {
    *(aten.sum, aten.mean, aten.linalg_vector_norm, aten.amax, aten.amin, aten.any, aten.all),
    *(aten.max.default, aten.min.default),
}


class Sharded(Tensor):
    """A view, with the given shape, strides and offset, of a vector that is spread over `shards`.

    All the ranks must apply the same operations in the same order.
    """

    spread: Spread
    shards: Shards
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: type["Sharded"],
        spread: Spread,
        shards: Shards,
        shape: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
        offset: int | None = None,
    ) -> "Sharded":
        shape, like = [spread.size] if shape is None else shape, spread.local
        self = Tensor._make_wrapper_subclass(
            cls, shape, strides, offset, dtype=like.dtype, device=like.device
        )
        self.spread, self.shards = spread, shards
        return self

    @cached_property
    def span(self) -> Spread:
        """The part of the vector from this view's first value to its last."""
        steps = zip(self.shape, self.stride(), strict=True)
        length = 1 + sum((n - 1) * step for n, step in steps) if self.numel() else 0
        start = int(self.storage_offset()) if length else 0
        return self.spread.part(start, start + length)

    def whole(self) -> Tensor:
        """Returns a plain copy of this tensor, on every rank."""
        return self.shards.collect(self.span).as_strided(self.shape, self.stride())

    def zeros(self, cuts: Sequence[Cut]) -> "Sharded":
        """Returns a vector of zeros that is divided among the same ranks by these `cuts`."""
        local = self.spread.local.new_zeros(sum(cut.held(self.shards.shard) for cut in cuts))
        return Sharded(Spread(local, tuple(cuts), self.shards.shard), self.shards)

    def _with(self, local: Tensor) -> "Sharded":
        """Returns a new tensor that is divided as this one is, and has these `local` values."""
        return Sharded(Spread(local, self.span.cuts, self.shards.shard), self.shards, self.shape)

    def refusal(self, action: str) -> InputError:
        return InputError(f"{self.shards.algorithm} {action}, so it cannot train a sharded model.")

    def data_ptr(self) -> int:
        """Returns a number that, like an address, is equal for views that start at one value."""
        return (id(self.spread) << 48) + int(self.storage_offset())

    def tolist(self) -> Any:
        return self.whole().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Returns a copy of the whole tensor, which is read-only since a change would be lost."""
        array = self.whole().numpy(force=force)
        array.flags.writeable = False
        return array

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Sharded(shape={list(self.shape)}, local={self.span.local})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if torch.Tag.inplace_view in op.tags:
            raise args[0].refusal(f"reshapes a vector in place, with {op.overloadpacket.__name__}")
        if op.is_view:
            return _view(op, *args, **kwargs)
        if op.overloadpacket in _NEW:
            return _new(op, *args, **kwargs)
        if op is aten.equal.default:
            return args[0].shape == args[1].shape and bool((args[0] == args[1]).all())
        if op is aten.dot.default:
            return (args[0] * args[1]).sum()
        written = _written(op, args, kwargs)
        if torch.Tag.pointwise in op.tags or op.overloadpacket in _ELEMENTWISE:
            result = _elementwise(op, args, kwargs, written)
        elif {op, op.overloadpacket} & _REDUCTIONS and not written:
            result = _reduced(op, *args, **kwargs)
        return _gathered(op, args, kwargs, written) if result is NotImplemented else result


def local_values(tensor: Tensor) -> Tensor:
    """Returns this rank's values of a tensor that may be `Sharded`."""
    return tensor.span.local if isinstance(tensor, Sharded) else tensor


def _written(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """Returns the tensors that `op` changes."""
    given = [
        args[i] if i < len(args) else kwargs.get(argument.name)
        for i, argument in enumerate(op._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]
    return [leaf for leaf in pytree.tree_leaves(given) if isinstance(leaf, Tensor)]


def _is_run(tensor: Tensor) -> TypeGuard[Sharded]:
    """Returns whether `tensor` is a run of a sharded vector's values.

    A single value does not count, so that a step count such as ``zeros_like(x[..., :1])`` is plain.
    """
    return isinstance(tensor, Sharded) and tensor.numel() > 1 and tensor.is_contiguous()


def _view(op: Any, tensor: Sharded, *args: Any, **kwargs: Any) -> Any:
    def wrapped(view: Tensor) -> Sharded:
        spread, offset = tensor.spread, int(view.storage_offset())
        if view.itemsize != tensor.itemsize:
            raise tensor.refusal(f"views a vector's bytes as {view.dtype}")
        if view.dtype != tensor.dtype:
            spread = replace(spread, local=spread.local.view(view.dtype))
        return Sharded(spread, tensor.shards, view.shape, view.stride(), offset)

    vector = torch.empty(tensor.spread.size, dtype=tensor.dtype, device="meta")
    outline = vector.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return pytree.tree_map_only(Tensor, wrapped, op(outline, *args, **kwargs))


def _new(op: Any, like: Sharded, shape: Sequence[int], *args: Any, **kwargs: Any) -> Any:
    local = like.span.local
    if _is_run(like) and tuple(shape) == like.shape:
        return like._with(op(local, local.shape, *args, **kwargs))
    return op(local, shape, *args, **kwargs)


def _elementwise(op: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
    operands = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    lead = next(filter(_is_run, [*written, *operands]), None)
    if lead is None:
        return NotImplemented
    shape, span = lead.shape, lead.span

    def is_alike(tensor: Tensor) -> bool:
        return _is_run(tensor) and tensor.shape == shape and tensor.span.cuts == span.cuts

    def broadcasts(tensor: Tensor) -> bool:
        pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
        return tensor.dim() <= len(shape) and all(n in (1, full) for n, full in pairs)

    def own_values(tensor: Tensor) -> Tensor:
        if is_alike(tensor):
            return local_values(tensor)
        whole = tensor.whole() if isinstance(tensor, Sharded) else tensor
        if whole.numel() == 1:
            return whole.view(1) if whole.dim() else whole
        return span.select(whole.expand(shape).reshape(-1), span.shard)

    if not (all(map(is_alike, written)) and all(map(broadcasts, operands))):
        return NotImplemented
    result = _called(op, args, kwargs, Tensor, own_values)
    if written:
        return written[0] if len(written) == 1 else tuple(written)
    return pytree.tree_map_only(Tensor, lead._with, result)


def _reduced(op: Any, tensor: Sharded, *args: Any, **kwargs: Any) -> Any:
    counts_nonzeros = op.overloadpacket is aten.linalg_vector_norm and args[:1] == (0,)
    # In half precision, rounding each rank's partial result would change the total.
    if not _is_run(tensor) or counts_nonzeros or tensor.dtype in (torch.float16, torch.bfloat16):
        return NotImplemented
    span = tensor.span
    # A tiny tensor shows whether the operation reduces over every axis that is longer than 1.
    partial = op(span.local.new_ones([min(n, 2) for n in tensor.shape]), *args, **kwargs)
    if partial.numel() > 1:
        return NotImplemented
    shape = [1] * tensor.dim()
    shape[tensor.shape.index(max(tensor.shape))] = -1
    if len(span.local):
        partial = op(span.local.view(shape), *args, **kwargs)
    partials = tensor.shards.by_shard(partial.view(()))
    counts = {shard: n for shard in range(len(partials)) if (n := span.held(shard))}
    partials = partials[list(counts)]
    if op.overloadpacket is aten.mean:
        partials *= partials.new_tensor([n * len(counts) / span.size for n in counts.values()])
    return op(partials.view(shape), *args, **kwargs)


def _gathered(op: Any, args: Any, kwargs: Any, written: list[Tensor]) -> Any:
    copies: dict[int, Tensor] = {}

    def whole(tensor: Sharded) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor.whole()
        return copies[id(tensor)]

    result = _called(op, args, kwargs, Sharded, whole)
    originals = {id(whole(t)): t for t in written if isinstance(t, Sharded)}
    for tensor in originals.values():
        if whole(tensor).shape != tensor.shape:
            raise tensor.refusal(f"resizes a vector, as the out= of {op.overloadpacket.__name__}")
        span = tensor.span
        span.local.copy_(span.select(whole(tensor).as_strided([span.size], [1]), span.shard))
    return pytree.tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def _called(op: Any, args: Any, kwargs: Any, kind: type, convert: Callable[[Any], Tensor]) -> Any:
    args, kwargs = pytree.tree_map_only(kind, convert, (args, kwargs))
    return op(*args, **kwargs)
