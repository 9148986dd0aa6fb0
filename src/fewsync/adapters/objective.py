"""Works out how to pass a batch to a model, and how to get the loss from its output."""

import inspect
import logging
import warnings
from collections.abc import Callable, Container, Hashable, Iterator, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import torch.nn.functional as F
from torch import Tensor, nn

from fewsync.adapters.batch import TARGET_KEYS, Batch, forward_signature
from fewsync.adapters.labels import Classification, LabelWatch
from fewsync.core.buffers import set_buffers
from fewsync.core.errors import InputError
from fewsync.core.seeding import GeneratorStates

logger = logging.getLogger("fewsync")

Loss: TypeAlias = Callable[..., Tensor]
"""A function that is called as ``loss(output, target)`` or ``loss(output, target, model)``."""


class Convention(NamedTuple):
    """One way to call a model and a loss on batches of some structure."""

    inputs: Literal["whole", "positional", "keywords", "only"]
    """How `forward` gets the inputs: as one argument, unpacked by position, unpacked by keyword, or
    as the only tensor of a dict."""
    keys: tuple[Any, ...]
    """The keys of the dict's entries that are passed, for "keywords" and "only"."""
    labels: str | None = None
    """The name of the argument in which `forward` gets the targets, if it gets them."""
    loss: Literal["given", "logits", "own"] = "given"
    """Whether the loss is applied to the output as given, is applied to the output's logits, or is
    the model's own."""


class Objective:
    """Calls a model and its loss on a batch.

    The signature of `forward` and the structure of the batch usually leave only one way to make
    those calls, which is called a `Convention`. They leave several in these cases, and then the
    first one that works is kept:

    - `forward` takes ``*args`` or ``**kwargs``, as that of `torch.compile` or any wrapper does.
    - The inputs fit in two ways. For example, ``forward(x)`` may want ``{"x": ...}`` or its tensor.
    - `forward` may take the targets, and only its output shows whether it then returns a loss.

    An objective holds no model, so the copies of a model can share one.
    """

    def __init__(self, loss: Loss) -> None:
        self.is_default = loss is F.cross_entropy
        self._model_argument = _model_argument(loss)
        self._calls: dict[Hashable, Convention] = {}
        self._said: set[str] = set()

    @property
    def takes_model(self) -> bool:
        return self._model_argument is not None

    def __call__(self, model: nn.Module, loss: Loss, batch: Batch) -> tuple[Any, Tensor]:
        """Returns the model's output on `batch`, and the loss."""
        if (call := self._calls.get(batch.nesting)) is None:
            return self._first_call(model, loss, batch)
        inputs, targets = batch.pair()
        args, kwargs = _arguments(call, inputs, targets)
        output = model(*args, **kwargs)
        return output, self.loss_of(call, model, loss, output, targets)

    def call_for(self, batch: Batch) -> Convention:
        """Returns how the model is called on `batch`. A batch of that structure must have run."""
        return self._calls[batch.nesting]

    def loss_of(
        self, call: Convention, model: nn.Module, loss: Loss, output: Any, targets: Any
    ) -> Tensor:
        """Returns the scalar loss of the model's `output`, under the convention `call`."""
        if call.loss == "own":
            value = own_loss(output)
            if value is None and targets is not None:  # It may compute a loss only in training.
                value = loss(logits_of(output), targets)
        elif self._model_argument is None:
            value = loss(logits_of(output) if call.loss == "logits" else output, targets)
        else:
            value = loss(output, targets, **{self._model_argument: model})
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise TypeError("loss(output, target) must return one number, the batch's mean.")
        return value.reshape(()) if value.dim() else value

    def _first_call(self, model: nn.Module, loss: Loss, batch: Batch) -> tuple[Any, Tensor]:
        inputs, targets = batch.pair()
        buffers = {name: buffer.detach().clone() for name, buffer in model.named_buffers()}
        generators = GeneratorStates(*{parameter.device for parameter in model.parameters()})
        errors: list[Exception] = []
        for call in self._conventions(model, inputs, targets):
            args, kwargs = _arguments(call, inputs, targets)
            try:
                with LabelWatch(partial(self._check, targets)), warnings.catch_warnings():
                    # Losses only warn when they broadcast [N, 1] against [N], which is never meant.
                    warnings.filterwarnings("error", "Using a target size")
                    output = model(*args, **kwargs)
                    if call.loss == "own" and own_loss(output) is None:
                        raise TypeError("the model returns no loss of its own")
                    value = self.loss_of(call, model, loss, output, targets)
            except InputError:
                raise
            except Exception as error:
                errors.append(error)
                set_buffers(model, buffers)
                generators.restore()
            else:
                self._calls[batch.nesting] = call
                self._note_guesses(call, batch)
                return output, value
        if not isinstance(inputs, dict):
            # A convention that does not suit the model raises TypeError, which is seldom the cause.
            raise next((e for e in errors if not isinstance(e, TypeError)), errors[0])
        raise _no_way(inputs, batch.target_key, targets, errors) from errors[0]

    def _conventions(self, model: nn.Module, inputs: Any, targets: Any) -> list[Convention]:
        """Returns the ways to call the model and its loss on this batch, the likeliest first.

        Only those that fit the signature of `forward` are listed. The model is not run.
        """
        signature = forward_signature(model)
        named = signature.parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in named.values())
        free = [key for key in TARGET_KEYS if not (isinstance(inputs, dict) and key in inputs)]
        labels = next((key for key in free if key in named), "labels" if takes_any else None)
        ways: list[tuple[str | None, Any]]
        if targets is None:
            ways = [(None, "own" if self.is_default else "given")]
        elif labels is None:
            ways = [(None, "logits" if self.is_default else "given")]
        elif self.is_default:
            # An optional parameter with a name such as `y` need not be meant for the targets.
            ways = [] if "labels" in named else [(None, "given")]
            ways += [(labels, "own"), (None, "logits"), (labels, "logits")]
        elif getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            # Without the labels, some of these models would decode their own inputs.
            ways = [(labels, "given"), (None, "given")]
        else:
            ways = [(None, "given"), (labels, "given")]
        calls = (f._replace(labels=n, loss=how) for f in _forms(inputs, named) for n, how in ways)
        allowed = [call for call in calls if _binds(signature, call, inputs)]
        # If the signature allows nothing, the plainest call will raise an error that says why.
        return allowed or [Convention("whole", ())]

    def _check(self, targets: Any, call: Classification) -> None:
        if not call.is_on(targets):
            return
        soft = call.labels.is_floating_point()
        if call.classes == 1 or (soft and call.scores.dim() == targets.dim() == 1):
            raise InputError(
                "The model has one output for each example, and cross-entropy over one class "
                "teaches nothing. Pass loss=F.binary_cross_entropy_with_logits for two classes, or "
                "loss=F.mse_loss for a regression."
            )
        if self.is_default:
            call.check_probabilities(call.labels)

    def _note_guesses(self, call: Convention, batch: Batch) -> None:
        if batch.target_key not in (None, *TARGET_KEYS):
            self._say(f'{batch.target_key!r} is taken for the targets, as no key is "labels".')
        if call.keys:
            inputs = batch.pair()[0].items()
            if unused := [k for k, v in inputs if k not in call.keys and isinstance(v, Tensor)]:
                self._say(f"the model's forward does not take {unused}, so they go unused.")

    def _say(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            logger.warning("fewsync: %s", line)


def _model_argument(loss: Loss) -> str | None:
    """Returns the name of the parameter through which `loss` takes the model, or None.

    That parameter comes after the first two, and either has no default or is ``model=None``.
    """
    try:
        signature = inspect.signature(loss.forward if isinstance(loss, nn.Module) else loss)
    except (TypeError, ValueError):  # A built-in function has no signature.
        return None
    for parameter in list(signature.parameters.values())[2:]:
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY) and (
            parameter.default is parameter.empty
            or (parameter.name == "model" and parameter.default is None)
        ):
            return parameter.name
    return None


def _forms(inputs: Any, named: Container[str]) -> Iterator[Convention]:
    if isinstance(inputs, dict):
        tensors = [key for key, value in inputs.items() if isinstance(value, Tensor)]
        forms = [
            Convention("keywords", tuple(key for key in inputs if key in tensors or key in named)),
            Convention("whole", ()),
            Convention("keywords", tuple(key for key in inputs if key in named)),
            *([Convention("only", tuple(tensors))] if len(tensors) == 1 else []),
        ]
        yield from dict.fromkeys(form for form in forms if form.keys or form.inputs == "whole")
        return
    if isinstance(inputs, tuple | list) and not isinstance(inputs, nn.utils.rnn.PackedSequence):
        yield Convention("positional", ())
    yield Convention("whole", ())


def _arguments(call: Convention, inputs: Any, targets: Any) -> tuple[Any, dict[str, Any]]:
    labels = {call.labels: targets} if call.labels else {}
    if call.inputs == "keywords":
        return (), {key: inputs[key] for key in call.keys} | labels
    if call.inputs == "positional":
        return inputs, labels
    return (inputs if call.inputs == "whole" else inputs[call.keys[0]],), labels


def _binds(signature: inspect.Signature, call: Convention, inputs: Any) -> bool:
    args, kwargs = _arguments(call, inputs, None)
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _no_way(inputs: dict[Any, Any], key: Any, targets: Any, errors: list[Exception]) -> InputError:
    causes = "; ".join(list(dict.fromkeys(str(error).strip().rstrip(".") for error in errors))[:3])
    if targets is None:
        advice = 'No key holds targets: call them "labels" (for a language model, its input_ids)'
    else:
        advice = f"The targets are {'given apart' if key is None else repr(key)}"
    return InputError(
        f"The model and loss fail on a batch with the keys {list(inputs)}: {causes}. {advice}. "
        "The other keys go to forward by name; or give a collate_fn that returns (inputs, targets)."
    )


def logits_of(output: Any) -> Any:
    """Returns the logits in a Hugging Face model's output, or else the output itself."""
    if isinstance(output, Mapping):
        return output.get("logits", output)
    return getattr(output, "logits", output)


def own_loss(output: Any) -> Any:
    """Returns the output's `loss` or its only scalar, or None if the model computed no loss."""
    if isinstance(output, Mapping):
        return output.get("loss")
    if hasattr(output, "loss"):
        return output.loss
    parts = output if isinstance(output, tuple | list) else [output]
    scalars = [part for part in parts if isinstance(part, Tensor) and not part.dim()]
    return scalars[0] if len(scalars) == 1 else None


def start_training(model: nn.Module) -> None:
    """Puts `model` in training mode, unless its root already is.

    A layer that the user put in eval mode within a training model stays so, as in a plain loop.
    """
    if not model.training:
        model.train()


def warn_of_dropout_left_off(model: nn.Module) -> None:
    """Warns if `model` is in training mode, but a layer with dropout is in eval mode.

    This happens when an adapter, such as LoRA, wraps a model that `from_pretrained` left in eval
    mode.
    """

    def drops(layer: nn.Module) -> bool:
        rates = [rate for name, rate in vars(layer).items() if "dropout" in name]
        rates += [layer.p] if isinstance(layer, nn.modules.dropout._DropoutNd) else []
        return any(isinstance(rate, float) and rate > 0 for rate in rates)

    off = [name for name, layer in model.named_modules() if not layer.training and drops(layer)]
    if model.training and off:
        logger.warning(
            "fewsync: dropout is off in %s%s, which is in eval mode. To turn it on, call "
            "model.train() first.",
            off[0],
            f" and {len(off) - 1} more" if len(off) > 1 else "",
        )
