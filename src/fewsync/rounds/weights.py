"""The flat vector that an algorithm steps, tied to the parameters that a module computes with."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fewsync.core.errors import InputError
from fewsync.core.layout import layout_of

_ALIGNMENT = 64
"""The bytes to which torch aligns a tensor. Compiled kernels may count on it."""


def _with_own_storage(view: Tensor) -> Tensor:
    """The same memory. Savers take tensors of one storage to be tied, and keep only the first."""
    start = int(view.storage_offset()) * view.element_size()
    storage: torch.UntypedStorage = view.untyped_storage()[start : start + view.nbytes]
    return view.new_empty(0).set_(storage, 0, view.shape, view.stride())


class FlatWeights:
    """A parameter shares its memory with `y` where it could not tell the difference.

    One in half precision, with a memory format of its own, or whose place in `y` is not aligned,
    is `separate`. Call `push` after changing `y`, and `pull` after anything that may have changed
    the parameters, as a forward pass may. With `share` off all are separate, and keep their memory.
    """

    def __init__(self, parameters: Mapping[str, nn.Parameter], share: bool = True) -> None:
        self.layout = layout_of(parameters)
        self.parameters = list(parameters.values())
        self.y = self.layout.flatten(self.parameters)
        self.views = self.layout.views(self.y)
        self.separate: list[int] = []
        self._shared: list[tuple[int, Tensor]] = []
        for position, (parameter, view) in enumerate(zip(self.parameters, self.views, strict=True)):
            alike = parameter.dtype == view.dtype and parameter.is_contiguous()
            if share and alike and view.data_ptr() % _ALIGNMENT == 0:
                parameter.data = own = _with_own_storage(view)
                self._shared.append((position, own))
            else:
                self.separate.append(position)
        self._gradient: tuple[Tensor, list[Tensor]] | None = None

    def push(self) -> None:
        for position in self.separate:
            # Through `data`, so that a graph which the user has yet to differentiate survives.
            self.parameters[position].data.copy_(self.views[position])

    def pull(self) -> None:
        """Take in whatever was done to the parameters, such as loading, clamping or `.data = `."""
        for position, own in self._shared:
            parameter = self.parameters[position]
            if not parameter.is_set_to(own):
                self._take(position, parameter.data.clone())  # It may be a view of `own`.
                parameter.data = own
        for position in self.separate:
            self._take(position, self.parameters[position].data)

    def _take(self, position: int, values: Tensor) -> None:
        view = self.views[position]
        if values.shape != view.shape:
            raise InputError(
                f"{self.layout.names[position]} has changed its shape from {list(view.shape)} to "
                f"{list(values.shape)}. A trained parameter must keep its shape."
            )
        if values.dtype == view.dtype:
            view.copy_(values)
        else:  # Where it is only `y` rounded, the small steps that `y` holds are kept.
            torch.where(view.to(values.dtype) == values, view, values.to(view.dtype), out=view)

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def gradient(self) -> tuple[Tensor, list[Tensor]]:
        """The parameters' gradients in scratch space, flat and as views. A missing one is zero."""
        if self._gradient is None:
            flat = torch.empty_like(self.y)
            self._gradient = flat, self.layout.views(flat)
        for parameter, view in zip(self.parameters, self._gradient[1], strict=True):
            if parameter.grad is None:
                view.zero_()
            else:
                view.copy_(parameter.grad.detach().to_dense())
        return self._gradient
