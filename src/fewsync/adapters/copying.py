"""Copies a model so that the copy behaves like the original, even where `copy.deepcopy` fails."""

import copy
import threading
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from itertools import chain
from operator import is_
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fewsync.adapters.objective import Loss
from fewsync.adapters.objects import HOOKS
from fewsync.adapters.python_state import PythonState
from fewsync.core.torch_internals import pytree

_SCRIPTED = getattr(torch.jit, "ScriptModule", ())  # torch is removing TorchScript.


def copy_model(
    model: nn.Module,
    loss: Loss,
    place: Callable[[Tensor], Tensor] = lambda tensor: tensor.detach().clone(),
) -> tuple[nn.Module, Loss]:
    """Returns copies of a model and its loss. A loss that is not a module is returned as it is.

    `place` is called with each parameter and buffer, and returns the tensor that the copy uses.
    Tied tensors stay tied, and functions that close over the model are rebound to the copy.
    """
    both = model, loss if isinstance(loss, nn.Module) else None
    roots = [root for root in both if root is not None]
    modules = {id(part): part for root in roots for part in root.modules()}
    tensors = {id(t): t for root in roots for t in chain(root.parameters(), root.buffers())}
    own = modules.keys() | tensors.keys()

    # Objects outside the model that a loss reads or a hook writes to are shared, not copied.
    hooks = [h for part in modules.values() for kind in HOOKS for h in vars(part)[kind].values()]
    owners = [getattr(hook, "__self__", hook) for hook in hooks if not hasattr(hook, "func")]
    outside = PythonState(loss, *owners, stop_at=own).objects
    memo = {key: item for key, item in outside.items() if key not in own}
    plain = {key: tensor for key, tensor in tensors.items() if type(tensor.data) is Tensor}
    copied: dict[int, list[tuple[Tensor, Tensor]]] = {}
    for key, tensor in plain.items():
        same_memory = copied.setdefault(memory_of(tensor), [])
        tied = _view_among(same_memory, tensor)
        memo[key] = _like(tensor, place(tensor) if tied is None else tied.detach())
        same_memory.append((tensor, memo[key]))
    closures = {}
    for key, item in PythonState(*roots).objects.items():
        if isinstance(item, FunctionType) and (closure := _reopened(item, own)):
            closures[item] = memo[key] = closure
        elif isinstance(item, Tensor) and key not in memo:
            if (view := _view_among(copied.get(memory_of(item), []), item)) is not None:
                memo[key] = view
            elif not item.is_leaf:  # `weight_norm` and pruning leave such tensors.
                memo[key] = item.detach().clone()

    try:
        copies = copy.deepcopy(both, attempt := dict(memo))
    except (TypeError, RuntimeError, copy.Error):
        attributes = (value for part in modules.values() for value in vars(part).values())
        memo |= {id(value): value for value in attributes if _resists(value, memo | modules)}
        copies = copy.deepcopy(both, attempt := dict(memo))
    for function, closure in closures.items():
        _close(closure, function, lambda x: copy.deepcopy(x, attempt) if _is_among(x, own) else x)
    for key, tensor in tensors.items():
        if key in memo:
            vars(memo[key]).update(copy.deepcopy(vars(tensor), attempt))
    for key in attempt.keys() - memo.keys() if closures else ():
        _swap_functions(attempt[key], closures)
    for old, new in zip(model.modules(), copies[0].modules(), strict=True):
        if isinstance(old, _SCRIPTED):  # TorchScript copies its tensors without the memo.
            for name, held in chain(old._parameters.items(), old._buffers.items()):
                if held is not None:
                    setattr(new, name, memo[id(held)])
    return copies[0], loss if copies[1] is None else copies[1]


def _is_among(value: Any, own: Container[int]) -> bool:
    return id(value.__self__ if isinstance(value, MethodType) else value) in own


def _reopened(function: FunctionType, own: Container[int]) -> FunctionType | None:
    """Returns a copy of `function` with an empty cell wherever it closes over the model.

    Returns None if neither its closure nor its defaults refer to the model. `own` holds the `id` of
    each of the model's modules and tensors.
    """
    empty, old = CellType(), function.__closure__ or ()
    cells = [CellType() if c != empty and _is_among(c.cell_contents, own) else c for c in old]
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    if all(map(is_, cells, old)) and not any(_is_among(value, own) for value in defaults):
        return None
    new = FunctionType(function.__code__, function.__globals__, closure=tuple(cells))
    vars(new).update(vars(function))
    return new


def _close(new: FunctionType, old: FunctionType, copied: Callable[[Any], Any]) -> None:
    """Fills the empty cells and the defaults of `new` with copies of those of `old`."""
    for cell, was in zip(new.__closure__ or (), old.__closure__ or (), strict=True):
        if cell is not was:
            cell.cell_contents = copied(was.cell_contents)
    new.__defaults__ = tuple(map(copied, old.__defaults__ or ()))
    new.__kwdefaults__ = {name: copied(x) for name, x in (old.__kwdefaults__ or {}).items()}


def _swap_functions(copied: Any, closures: dict[FunctionType, FunctionType]) -> None:
    """Replaces each function that `copied` holds by its rebound copy in `closures`.

    From Python 3.14, `deepcopy` keeps a function without looking for it in the memo.
    """
    held = copied if isinstance(copied, dict | list) else getattr(copied, "__dict__", {})
    for place, value in list(held.items() if isinstance(held, dict) else enumerate(held)):
        if isinstance(value, FunctionType) and value in closures:
            held[place] = closures[value]


def memory_of(tensor: Tensor) -> int:
    """Returns a number that is equal for tensors that share their storage."""
    is_dense = tensor.layout == torch.strided and type(tensor.data) is Tensor
    return tensor.untyped_storage().data_ptr() if is_dense else id(tensor)


def _view_among(copied: list[tuple[Tensor, Tensor]], tensor: Tensor) -> Tensor | None:
    """If `tensor` is a view of a tensor that has been copied, returns the same view of the copy."""
    for old, new in copied if tensor.numel() else ():
        start = int(tensor.storage_offset() - old.storage_offset())
        if old.dtype == tensor.dtype and old.stride() == new.stride() and 0 <= start < old.numel():
            base = new.data if tensor.is_leaf else new
            return base.as_strided(tensor.shape, tensor.stride(), int(new.storage_offset()) + start)
    return None


def _like(tensor: Tensor, values: Tensor) -> Tensor:
    """Returns `values` with the class, the `requires_grad` and the gradient hooks of `tensor`."""
    # `as_subclass` would make a view, which keeps `values` alive once its memory is replaced.
    new = Tensor._make_subclass(type(tensor), values) if values.layout == torch.strided else values
    if tensor.requires_grad and tensor.is_leaf:
        new.requires_grad_()
        for hook in (tensor._backward_hooks or {}).values():
            new.register_hook(hook)
        for hook in (tensor._post_accumulate_grad_hooks or {}).values():
            new.register_post_accumulate_grad_hook(hook)
    return new


def _resists(value: Any, memo: dict[int, Any]) -> bool:
    """Returns whether `value` cannot be copied, as is the case for a lock or an open file."""
    try:
        copy.deepcopy(value, memo)
    except (TypeError, RuntimeError, copy.Error):
        return True
    return False


class Redirection(TorchFunctionMode):
    """Makes code that refers to the original model act on a replica instead.

    An example is a loss that closes over the model to add a penalty on its weights. Redirecting
    tensors would serve that loss, but not one that reads ``model.training``, or a term that
    `forward` left in ``model.penalty``. So the original's modules also borrow the replica's
    attributes while the user's code runs. A model that no code refers to is never touched.
    """

    lock = threading.RLock()

    def __init__(self, original: nn.Module, replica: nn.Module) -> None:
        super().__init__()
        parts = dict(replica.named_modules())
        self._modules = [(old, parts[n]) for n, old in original.named_modules() if n in parts]
        self._places = {
            id(tensor): (new, name)
            for old, new in self._modules
            for name, tensor in chain(old._parameters.items(), old._buffers.items())
            if tensor is not None
        }

    def is_needed_by(self, state: PythonState) -> bool:
        """Returns whether `state` reaches any module or tensor of the original model."""
        held = chain((id(old) for old, _ in self._modules), self._places)
        return not state.objects.keys().isdisjoint(held)

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Gives the original modules the replica's attributes, and redirects their tensors."""
        with self.lock, self:
            attributes = [vars(old) for old, _ in self._modules]
            try:
                for old, new in self._modules:
                    object.__setattr__(old, "__dict__", vars(new))
                yield
            finally:
                for (old, _), own in zip(self._modules, attributes, strict=True):
                    object.__setattr__(old, "__dict__", own)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        def redirected(tensor: Tensor) -> Any:
            return getattr(*self._places[id(tensor)]) if id(tensor) in self._places else tensor

        args, kwargs = pytree.tree_map_only(Tensor, redirected, (args, kwargs or {}))
        return func(*args, **kwargs)
