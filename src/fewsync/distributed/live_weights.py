"""The flat vector that an algorithm steps, tied to the parameters that the user's loop trains."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from fewsync.core.layout import layout_of


def _with_own_storage(view: Tensor) -> Tensor:
    """The same memory. Savers take tensors of one storage to be tied, and keep only the first."""
    start = int(view.storage_offset()) * view.element_size()
    storage: torch.UntypedStorage = view.untyped_storage()[start : start + view.nbytes]
    return view.new_empty(0).set_(storage, 0, view.shape, view.stride())


class LiveWeights:
    """A parameter becomes a view of `y` where it can, so that neither is ever copied to the other.

    One in half precision, or with a memory format of its own, keeps its storage. Its part of `y`
    is then a master copy, which `push` and `pull` keep in step with it.
    """

    def __init__(self, parameters: Mapping[str, nn.Parameter]) -> None:
        self.layout = layout_of(parameters)
        self.parameters = list(parameters.values())
        self.y = self.layout.flatten(self.parameters)
        self.views = self.layout.views(self.y)
        self.mastered = {
            position
            for position, parameter in enumerate(self.parameters)
            if parameter.dtype != self.y.dtype or not parameter.is_contiguous()
        }
        self._versions = {
            position: self.parameters[position]._version for position in self.mastered
        }
        self._gradient: tuple[Tensor, list[Tensor]] | None = None
        self.pull()

    @torch.no_grad()
    def pull(self, everything: bool = False) -> None:
        """Take in whatever the user has done to the parameters, such as loading or clamping."""
        for position, (parameter, view) in enumerate(zip(self.parameters, self.views, strict=True)):
            if position not in self.mastered:
                if parameter.data_ptr() != view.data_ptr():
                    parameter.data = _with_own_storage(view.copy_(parameter))
            elif everything or parameter._version != self._versions[position]:
                torch.where(view.to(parameter.dtype) == parameter, view, parameter, out=view)

    @torch.no_grad()
    def push(self) -> None:
        for position in self.mastered:
            self._versions[position] = (
                self.parameters[position].copy_(self.views[position])._version
            )

    def remainders(self) -> dict[int, Tensor]:
        """What the master copies hold beyond the parameters, which a model's state dict lacks."""
        return {p: self.views[p] - self.parameters[p].detach() for p in self.mastered}

    def gradient(self, scale: Tensor | None) -> tuple[Tensor, Sequence[Tensor]]:
        """The parameters' gradients over `scale`, flat and as views. A missing one is zero."""
        if self._gradient is None:
            flat = torch.empty_like(self.y)
            self._gradient = flat, self.layout.views(flat)
        flat, views = self._gradient
        targets, sources = [], []
        for parameter, view in zip(self.parameters, views, strict=True):
            if parameter.grad is None:
                view.zero_()
            else:
                targets.append(view)
                sources.append(parameter.grad.detach().to_dense())
        if targets:
            torch._foreach_copy_(targets, sources)
        return flat if scale is None else flat.div_(scale.to(flat.device)), views
