"""The flat vector that an algorithm steps, tied to the parameters that a module computes with."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from fewsync.core.errors import InputError
from fewsync.core.layout import layout_of

_ALIGNMENT = 64
"""torch aligns tensors to this many bytes, and compiled kernels may rely on that."""


def _with_own_storage(view: Tensor) -> Tensor:
    """Returns a tensor on the memory of `view`, but with a storage object of its own.

    Code that saves models treats tensors with one storage as tied, and keeps only the first.
    """
    start = int(view.storage_offset()) * view.element_size()
    storage: torch.UntypedStorage = view.untyped_storage()[start : start + view.nbytes]
    return view.new_empty(0).set_(storage, 0, view.shape, view.stride())


def _held_by(module: nn.Module) -> Iterator[Tensor]:
    for part in module.modules():
        for value in (*part.parameters(False), *part.buffers(recurse=False), *vars(part).values()):
            plain = type(value) in (Tensor, nn.Parameter)
            if plain and value.layout == torch.strided and not value.is_nested:
                yield value


def _overlapping(tensors: Sequence[Tensor]) -> set[int]:
    """Returns the indices of the tensors whose memory overlaps another's."""
    found: set[int] = set()
    end = last = 0
    for start, position in sorted((t.data_ptr(), i) for i, t in enumerate(tensors) if t.numel()):
        tensor = tensors[position]
        if start < end:
            found |= {last, position}
        reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        end, last = max((end, last), (start + (reach + 1) * tensor.element_size(), position))
    return found


class FlatWeights:
    """Holds a module's trainable parameters as one flat vector `y`, and keeps the two in step.

    Where it is safe, a parameter shares its memory with `y`. A parameter keeps its own memory, and
    is listed in `separate`, if it is in half precision, if it has its own memory format, if its
    offset in `y` is not aligned, or if `module` holds a view of it. With `share` off, all
    parameters are separate.

    Call `push` after changing `y`. Call `pull` after anything that may have changed the parameters,
    which includes a forward pass.
    """

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        share: bool = True,
        module: nn.Module | None = None,
    ) -> None:
        self.layout = layout_of(parameters)
        self.parameters = list(parameters.values())
        self.y = self.layout.flatten(self.parameters)
        self.views = self.layout.split(self.y)
        self.aliased = sorted(_overlapping(self.parameters))
        """The indices of parameters that share memory, as after ``b.data = a.data.t()``."""
        held = () if module is None else _held_by(module)
        viewed = _overlapping(list({id(t): t for t in (*self.parameters, *held)}.values()))
        self.separate: list[int] = []
        self._shared: list[tuple[int, Tensor]] = []
        for position, (parameter, view) in enumerate(zip(self.parameters, self.views, strict=True)):
            alike = parameter.dtype == view.dtype and parameter.is_contiguous()
            if share and alike and view.data_ptr() % _ALIGNMENT == 0 and position not in viewed:
                parameter.data = own = _with_own_storage(view)
                self._shared.append((position, own))
            else:
                self.separate.append(position)
        self._gradient: tuple[Tensor, list[Tensor]] | None = None

    def push(self) -> None:
        """Copies `y` into the parameters that do not share its memory."""
        for position in self.separate:
            # Write through `data`, so that a graph which the user has yet to differentiate stays
            # valid.
            self.parameters[position].data.copy_(self.views[position])

    def add_up_aliased_steps(self) -> None:
        """Applies the steps of all aliased parameters to the memory that they share.

        Call this after a step and before `push`.
        """
        pairs = [(self.parameters[i].data, self.views[i]) for i in self.aliased]
        for values, step in [(values, view - values) for values, view in pairs]:
            values.add_(step)
        for values, view in pairs:
            view.copy_(values)

    def pull(self) -> None:
        """Copies into `y` any change to the parameters, such as loading, clamping or `.data = `."""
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
            return
        rounded = view.to(values.dtype)
        # On a CPU, testing for a change is several times cheaper than `where`. On a GPU, the test
        # would make the host wait.
        if values.is_cpu and values.numel() and not (rounded - values).abs_().max():
            return
        # Where the parameter is just `y` rounded, keep `y`, which has the more precise value.
        torch.where(rounded == values, view, values.to(view.dtype), out=view)

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def gradient(self, scale: Tensor | None = None) -> tuple[Tensor, list[Tensor]]:
        """Returns the gradients divided by `scale`, as a flat vector and as views of it.

        A missing gradient counts as zero. The next call overwrites the result.
        """
        if self._gradient is None:
            flat = torch.empty_like(self.y)
            self._gradient = flat, self.layout.split(flat)
        for parameter, view in zip(self.parameters, self._gradient[1], strict=True):
            if parameter.grad is None:
                view.zero_()
            else:
                view.copy_(parameter.grad.detach().to_dense())
        if scale is not None:
            self._gradient[0].div_(scale.to(self.y.device))
        return self._gradient

    def free_scratch(self) -> None:
        self._gradient = None
