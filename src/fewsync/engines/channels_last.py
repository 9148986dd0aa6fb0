"""Runs convolutions channels-last. On a CPU, that speeds up convolutions, and pools even more."""

from collections.abc import Container, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fewsync.adapters.randomness import Randomness
from fewsync.adapters.replica import Template
from fewsync.engines.trace import Unsupported

_SEES_LAYOUT = {"as_strided", "stride", "is_contiguous", "data_ptr", "untyped_storage", "resize_"}
_RESHAPES = {"view": "reshape", "view_as": "reshape_as", "reshape": None, "reshape_as": None}
_RESHAPES |= {"flatten": None, "ravel": None, "contiguous": None}
_IMPRECISE = F.batch_norm, F.group_norm
"""On channels-last input, torch sums these functions' statistics in float32, and can be 10% off for
flat images."""


class ChannelsLast(TorchFunctionMode):
    """Converts the input of each 2D convolution to channels-last, while the user's own code runs.

    The layout can change a result only if a reshape copies where it used to make a view, and one of
    the two tensors is then changed in place. `check` detects that case.
    """

    def __init__(self, as_written: Container[Any]) -> None:
        super().__init__()
        self._as_written = as_written
        self._copies: list[tuple[Tensor, int]] = []

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if func is torch.conv2d and args and args[0].dim() == 4:
            # `contiguous` would leave a one-channel image, and all that follows, channels-first.
            args = args[0].to(memory_format=torch.channels_last), *args[1:]
        elif func in self._as_written and _is_channels_last(args[0]):
            result = func(args[0].contiguous(), *args[1:], **kwargs or {})
            return result.contiguous(memory_format=torch.channels_last)
        elif name in _SEES_LAYOUT and _is_channels_last(args[0]):
            raise Unsupported(f"the model looks at a tensor's layout, with {name}")
        elif name in _RESHAPES and args and not args[0].is_contiguous():
            if any(isinstance(argument, torch.dtype) for argument in args):
                raise Unsupported("the model views a tensor as another dtype")
            result = getattr(Tensor, _RESHAPES[name] or name)(*args, **kwargs or {})
            if result.data_ptr() != args[0].data_ptr():
                self._copies += [(tensor, tensor._version) for tensor in (args[0], result)]
            return result
        return func(*args, **kwargs or {})

    def check(self) -> None:
        """Raises `Unsupported` if a tensor that a reshape copied, or its copy, has changed."""
        copies, self._copies = self._copies, []
        if any(tensor._version != version for tensor, version in copies):
            raise Unsupported("the model changes a reshaped tensor in place")


def _is_channels_last(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.dim() == 4 and not tensor.is_contiguous()


@contextmanager
def channels_last(
    within: AbstractContextManager[Any], as_written: Container[Any] = _IMPRECISE
) -> Iterator[None]:
    """Enters the context `within`, and runs convolutions channels-last.

    The functions in `as_written` still get their input channels-first.
    """
    with within, ChannelsLast(as_written) as mode:
        yield
    mode.check()


def gains_from_channels_last(template: Template, rows: int) -> bool:
    """Returns whether channels-last should be faster for batches of `rows` examples.

    It speeds up the work on activations, but has to reorder the filters at every step.
    """
    filters = (part.weight for part in template.model.modules() if isinstance(part, nn.Conv2d))
    weights = sum(parameter.nbytes for parameter in template.model.parameters())
    touched = weights + template.activation_bytes * rows
    # The values of a draw such as `randn_like` depend on the layout.
    is_plain = template.randomness is not Randomness.GLOBAL
    return is_plain and 0 < 10 * sum(weight.nbytes for weight in filters) < touched
