"""Tracks the user's model during a run, including what callbacks and schedules change in it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from enum import Enum
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fewsync.adapters.batch import Batch
from fewsync.adapters.copying import copy_model
from fewsync.adapters.objective import Loss, Objective
from fewsync.adapters.python_state import PythonState
from fewsync.adapters.replica import Template
from fewsync.algorithms.interface import Algorithm
from fewsync.core.buffers import set_buffers, shared_buffers
from fewsync.core.errors import InputError
from fewsync.core.layout import parameter_layout, trainable_parameters
from fewsync.core.state import State, cloned, is_dense
from fewsync.engines.probe import probe
from fewsync.simulation.options import Options
from fewsync.simulation.state import Changes, Weights

Answer = TypeVar("Answer")

KEEP_IN_THE_MODEL = (
    "Keep such a value in an attribute of the model or the loss, as a number or a tensor, and "
    "start a new run."
)


class Unsaveable(Exception):
    """Raised when a value cannot be stored as tensors and JSON. The message names the value."""


class _Attributes:
    """Reads and writes the values of one model and its loss that training leaves alone.

    A callback may change these values. They are each module's Python attributes, its frozen
    parameters, and any buffers that are not sent to the server. Each value is named by its path,
    such as ``model.head.temperature``.
    """

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        self._roots = {"model": model} | ({"loss": loss} if isinstance(loss, nn.Module) else {})

    def _modules(self) -> Iterator[tuple[str, nn.Module]]:
        seen: set[nn.Module] = set()
        for prefix, root in self._roots.items():
            yield from root.named_modules(seen, prefix)

    def unsent_buffers(self) -> dict[str, Tensor]:
        return {
            f"{path}.{name}": buffer
            for path, module in self._modules()
            for name, buffer in module._buffers.items()
            if buffer is not None
            if path.startswith("loss") or name in module._non_persistent_buffers_set
        }

    def values(self) -> dict[str, Any]:
        found: dict[str, Any] = self.unsent_buffers()
        for path, module in self._modules():
            own = {n: v for n, v in vars(module).items() if n not in ("_buffers", "_parameters")}
            for name, parameter in module._parameters.items():
                if parameter is not None and not parameter.requires_grad:
                    own[name] = parameter
            found |= {f"{path}.{name}": value for name, value in own.items()}
        return found

    def snapshots(self) -> dict[str, PythonState]:
        modules = {id(module) for _, module in self._modules()}
        return {
            name: PythonState(value, stop_at=modules, with_code=False, with_contents=True)
            for name, value in self.values().items()
        }

    def assign(self, values: Mapping[str, Any]) -> None:
        modules = dict(self._modules())
        for key, value in values.items():
            path, _, name = key.rpartition(".")
            if isinstance(held := getattr(modules[path], name, None), Tensor):
                if isinstance(held, nn.Parameter):
                    held.data = value.detach().to(held.device)
                    continue
                value = value.to(held.device) if isinstance(value, Tensor) else value
            setattr(modules[path], name, value)


class RunModel:
    """The run's copy of the user's model, kept up to date with changes to the model and the loss.

    `template.model` is the copy that callbacks see, and that the user gets back. A change to that
    copy, or to an attribute of the caller's own model, takes effect in the next round.
    """

    def __init__(
        self, original: nn.Module, algorithm: Algorithm, options: Options, frozen: frozenset[str]
    ) -> None:
        """Copies the model. The parameters named in `frozen` are frozen in the copy alone."""
        self._original, self._loss, self._frozen = original, options.loss, frozen
        trainable_parameters(original)  # It refuses lazy parameters, which cannot be copied.
        self._loaded: State = {}
        """The values that the server last gave to frozen weights."""
        model, loss = self._new_copy()
        self._layout = parameter_layout(model)
        self.template = Template(
            model, loss, Objective(options.loss), options.autocast, original, options.metrics or {}
        )
        self._functions = [
            f for f in (options.augment, options.lr_schedule, options.sampler) if f is not None
        ]
        self._others = self._functions + [algorithm] * (not PythonState(algorithm).is_stock)
        self._gradients = [(p, p.grad, _version(p.grad)) for p in original.parameters()]
        self._callers_buffers = cloned(shared_buffers(original))
        self._changed: set[str] = set()
        """The attributes that have changed since the run began."""
        self._callers: set[str] = set()
        """The attributes and buffers that have changed in the caller's own model and loss."""
        self._encoded: Changes | None = None
        self.is_whole = True
        """False once a callback has changed which parameters train, so the weights no longer fit.
        """
        self.has_changed_outside = False
        """Whether a callback has changed a global or a closure that the user's code reads."""
        self._has_changed_weights = False
        self._is_outdated = self._is_fresh = False
        self._remember()

    @property
    def is_as_given(self) -> bool:
        """Whether nothing has been changed, so that the run could start again as it first did."""
        return not (self._changed or self.has_changed_outside or self._has_changed_weights)

    @property
    def has_changed_callers(self) -> bool:
        """Whether the caller's loss, a global or a closure has changed, which outlasts the run."""
        return self.has_changed_outside or any(name.startswith("loss.") for name in self._callers)

    def _new_copy(self) -> tuple[nn.Module, Loss]:
        model, loss = copy_model(self._original, self._loss)
        for name in self._frozen:
            model.get_parameter(name).requires_grad_(False)
        set_buffers(model, self._loaded)
        return model, loss

    def load_frozen(self, weights: State) -> None:
        """Writes `weights` into the frozen parameters of those names, on every device.

        Replicas, traces and compiled code all read that very memory, so none of them goes out of
        date. The write goes through `data`, so it is not mistaken for a callback's change.
        """
        self._loaded = weights
        for name, values in weights.items():
            parameter = self.template.model.get_parameter(name)
            parameter.data.copy_(values)
            for (key, _), placed in self.template.frozen.items():
                if key == id(parameter) and placed.data_ptr() != parameter.data_ptr():
                    placed.copy_(values)

    def _pairs(self) -> tuple[_Attributes, _Attributes]:
        return _Attributes(self._original, self._loss), _Attributes(*self._copy())

    def _copy(self) -> tuple[nn.Module, Any]:
        return self.template.model, self.template.loss

    def _snapshot(self) -> PythonState:
        roots = (
            self._original,
            self._loss,
            *self._copy(),
            *(self._unsent() if self._has_unsent else ()),
        )
        return PythonState(*roots, with_contents=True)

    def _unsent(self) -> list[Tensor]:
        return [buffer for each in self._pairs() for buffer in each.unsent_buffers().values()]

    def _remember(self) -> None:
        self._has_unsent = bool(self._unsent())  # A buffer that is added shows in the snapshot.
        self._state = self._snapshot()
        self._attributes = [each.snapshots() for each in self._pairs()]

    def _take_changes(self) -> bool:
        """Brings the copy up to date. Returns whether a value outside the modules has changed."""
        before, now = self._state, self._snapshot()
        is_outside = not now.is_same_outside(before)
        if now.is_same_inside(before):
            # A stateful model changes such values itself, and its replicas are new for each client.
            self._state = now
            self._is_outdated |= is_outside and not self.template.is_stateful
            return is_outside
        callers, own = (
            {name for name in old.keys() | new.keys() if old.get(name) != new.get(name)}
            for old, new in zip(
                self._attributes, map(_Attributes.snapshots, self._pairs()), strict=True
            )
        )
        self._check_layout(self._original)
        self._check_layout(self.template.model)
        if callers:
            values = _Attributes(*self._copy()).values()
            kept = {
                name: values[name] for name in ((self._changed | own) - callers) & values.keys()
            }
            model, loss = self._new_copy()
            _Attributes(model, loss).assign(kept)
            self.template = replace(self.template, model=model, loss=loss)
        self._changed |= callers | own
        self._callers |= callers
        self._is_outdated, self._encoded = True, None
        self._remember()
        return is_outside

    def _check_layout(self, model: nn.Module) -> None:
        layout = self._layout
        before = dict(zip(layout.names, layout.shapes, strict=True))
        now = {name: p.shape for name, p in model.named_parameters() if p.requires_grad}
        if model is self._original:
            now = {name: shape for name, shape in now.items() if name not in self._frozen}
        if list(now.items()) != list(before.items()):
            self.is_whole = model is not self.template.model
            name = min(dict(now.items() ^ before.items()) or now)
            raise InputError(
                f"{name} has been frozen, unfrozen, added, removed or resized during the run. The "
                "algorithm's state is laid out for the parameters that trained at the start, so "
                "those cannot change. Train in stages: change result.model, and simulate again."
            )

    def has_changed(self) -> bool:
        """Returns whether replicas and graphs are out of date. If they are, call `probe` again."""
        if not self._is_fresh:
            self._take_changes()
        self._is_fresh = False
        return self._is_outdated

    def probe(self, batch: Batch, device: torch.device) -> None:
        """Runs the model on `batch` to update what `template` knows about it."""
        self.template = probe(self.template, batch, device)
        self.check_untouched()
        self._remember()
        self._is_outdated = False

    def check_untouched(self) -> None:
        """Raises `InputError` if gradients have reached the caller's original model.

        That happens if the loss or a hook refers to the original in a way that `Redirection`
        misses.
        """
        if any(p.grad is not grad or _version(grad) != was for p, grad, was in self._gradients):
            for parameter, grad, _ in self._gradients:
                parameter.grad = grad
            raise InputError(
                "The loss or a hook differentiates the parameters of the original model, while a "
                "copy is what trains. Write loss(output, target, model), which is given that copy."
            )

    def at(self, weights: Weights) -> nn.Module:
        """Loads `weights` into the run's copy of the model, and returns that copy."""
        model = self.template.model
        self._layout.write(weights.x, self._trained(model))
        set_buffers(model, weights.buffers)
        return model

    def as_given(self) -> Tensor:
        """Returns the trainable weights of the caller's own model, as one vector."""
        return self._layout.flatten(self._trained(self._original))

    def _trained(self, model: nn.Module) -> list[Tensor]:
        parameters = dict(model.named_parameters())
        return [parameters[name] for name in self._layout.names]

    def show(
        self, weights: Weights, callback: Callable[[nn.Module], Answer]
    ) -> tuple[Answer, Weights, bool]:
        """Calls `callback` on the model in eval mode, so that scoring it changes nothing.

        Returns the callback's result, the weights after the call, and whether the callback changed
        anything.
        """
        if self.template.is_stateful:
            self._take_changes()
        model, functions = self.at(weights), PythonState(*self._others)
        modes, attributes = [(part, part.training) for part in model.modules()], self._attributes
        model.eval()
        try:
            answer = callback(model)
        finally:
            model.train(modes[0][1])  # A module may do more in `train` than set its flag.
            for part, mode in modes:
                if part.training != mode:
                    part.training = mode
        is_outside = self._take_changes()
        changed = self._changed_weights(model, weights)
        if functions != PythonState(*self._others):
            is_outside = self._is_outdated = True
        self._has_changed_weights |= changed is not None
        self.has_changed_outside |= is_outside
        self._is_fresh = not self._functions  # No other user code runs before the next round.
        has_acted = is_outside or changed is not None or attributes is not self._attributes
        return answer, changed or weights, has_acted

    def _changed_weights(self, model: nn.Module, shown: Weights) -> Weights | None:
        x, layout = shown.x, self._layout
        pairs = list(zip(self._trained(model), layout.split(x), strict=True))
        if not all(_is_same(new, old) for new, old in pairs):
            self._check_layout(model)
            # A half-precision weight that was left alone keeps its finer value.
            now = layout.flatten(new for new, _ in pairs).to(x)
            x = x.where(now == layout.flatten(old.to(new.dtype) for new, old in pairs), now)
        buffers: State = {}
        if shown.buffers:
            callers = shared_buffers(self._original)
            for name, was in self._callers_buffers.items():
                if name in callers and not _is_same(callers[name], was):
                    self._callers_buffers[name] = callers[name].clone()
                    # If training has changed a buffer, an edit to the caller's copy is ignored.
                    if name in shown.buffers and _is_same(was, shown.buffers[name]):
                        buffers[name] = callers[name]
                        self._callers.add(f"model.{name}")
                        self._encoded = None
            for name, new in (shared_buffers(model) | dict(model.named_parameters())).items():
                if name in shown.buffers and not _is_same(new, shown.buffers[name]):
                    buffers[name] = new
        if x is shown.x and not buffers:
            return None
        placed = {n: b.detach().to(shown.buffers[n], copy=True) for n, b in buffers.items()}
        return Weights(x, shown.buffers | placed)

    def changes(self) -> Changes:
        """Returns a copy of what has changed since the run began, for `restore`."""
        if self._encoded is None:
            tensors: State = {}
            buffers = {f"model.{name}": b for name, b in self._callers_buffers.items()}
            callers, own = (each.values() for each in self._pairs())
            parts = {"callers": (buffers | callers, self._callers), "own": (own, self._changed)}
            try:
                # A deleted attribute becomes `...`, which `_to_json` refuses as unsaveable.
                data = {
                    part: {n: _to_json(values.get(n, ...), n, tensors) for n in sorted(names)}
                    for part, (values, names) in parts.items()
                }
                self._encoded = cloned(tensors), data
            except Unsaveable as what:
                self._encoded = {}, {"unsaved": str(what)}
        others = {"weights": self._has_changed_weights, "outside": self.has_changed_outside}
        return self._encoded[0], self._encoded[1] | others

    def restore(self, tensors: Mapping[str, Tensor], changes: Mapping[str, Any]) -> None:
        """Applies the `changes` of a stored run or another rank, or raises `Unsaveable`."""
        if "unsaved" in changes:
            raise Unsaveable(changes["unsaved"])
        self._has_changed_weights |= changes.get("weights", False)
        self.has_changed_outside |= changes.get("outside", False)
        # Restore the caller's objects too, since a callback may build on their values, as with
        # `+=`.
        for number, part in enumerate(("callers", "own")):
            if data := changes.get(part):
                attributes = self._pairs()[number]
                held = attributes.values()
                attributes.assign({n: _from_json(v, held.get(n), tensors) for n, v in data.items()})
                self._take_changes()
        self._callers_buffers = cloned(shared_buffers(self._original))
        self._callers |= changes.get("callers", {}).keys()
        self._changed |= changes.get("own", {}).keys()
        self._encoded = None


def _is_same(new: Tensor, old: Tensor) -> bool:
    """Returns whether `new` equals `old` after `old` is cast to its dtype. NaN equals NaN."""
    old = old.to(new)
    return new.equal(old) or (new.shape == old.shape and new.allclose(old, 0, 0, equal_nan=True))


def _version(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor._version


def _to_json(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Returns `value` as JSON.

    Its tensors are added to `tensors`, and the JSON holds their keys.
    """
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or type(value) in (bool, int, float, str):
        return value
    is_array = isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    if is_array or (isinstance(value, Tensor) and is_dense(value)):
        key = str(len(tensors))
        tensors[key] = torch.from_numpy(value.copy()) if is_array else value.detach()
        return {"array" if is_array else "tensor": key}
    if type(value) in (list, tuple):
        return {type(value).__name__: [_to_json(each, name, tensors) for each in value]}
    if type(value) is dict:
        return {"dict": [_to_json(pair, name, tensors) for pair in value.items()]}
    if _is_record(value):
        return {"object": {n: _to_json(v, name, tensors) for n, v in vars(value).items()}}
    raise Unsaveable(name)


def _is_record(value: Any) -> bool:
    """Returns whether `value` is a plain object with only scalar attributes, like a config."""
    fields = getattr(value, "__dict__", {})
    is_plain = not (callable(value) or isinstance(value, Iterable | Enum))
    return is_plain and bool(fields) and all(np.isscalar(v) or v is None for v in fields.values())


def _from_json(data: Any, held: Any, tensors: Mapping[str, Tensor]) -> Any:
    """Reverses `_to_json`. An object cannot be rebuilt, so its fields are written into `held`."""
    if not isinstance(data, dict):
        return data
    ((kind, contents),) = data.items()
    if kind in ("tensor", "array"):
        copy = tensors[contents].clone()
        return copy if kind == "tensor" else copy.cpu().numpy()
    if kind == "object":
        if not _is_record(held):
            raise Unsaveable("an object that the model did not have at first")
        vars(held).update(contents)
        return held
    return {"list": list, "tuple": tuple, "dict": dict}[kind](
        _from_json(each, None, tensors) for each in contents
    )
