"""Finds out how a loss uses class labels, by watching its calls of cross-entropy."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fewsync.core.errors import InputError

_SIGNATURES = {function: inspect.signature(function) for function in (F.cross_entropy, F.nll_loss)}


class Classification(NamedTuple):
    """The arguments of one call of `F.cross_entropy` or `F.nll_loss`."""

    scores: Tensor
    labels: Tensor
    class_weights: Tensor | None
    ignored: int
    reduction: str

    @property
    def classes(self) -> int:
        return self.scores.shape[min(1, self.scores.dim() - 1)]

    def is_on(self, targets: Any) -> bool:
        """Returns whether the labels are the batch's `targets`, apart from their shape."""
        if not isinstance(targets, Tensor) or targets.numel() != self.labels.numel():
            return False
        return targets.flatten().to(self.labels).equal(self.labels.flatten())

    def denominator(self) -> Tensor:
        """Returns what the loss's mean divides by: the total weight of the labels that count."""
        counted = self.labels != self.ignored
        if self.class_weights is None:
            return counted.sum().double()
        return self.class_weights[self.labels[counted]].double().sum()

    def check_probabilities(self, targets: Tensor) -> None:
        """Raises `InputError` if float `targets` are not class probabilities.

        This guards the default loss. Cross-entropy would accept any numbers, but the model would
        not learn to predict them.
        """
        if not targets.is_floating_point() or targets.shape[1:] != self.scores.shape[1:]:
            return
        totals = targets.sum(min(1, targets.dim() - 1))
        # A row of zeros is padding.
        if (targets < 0).any() or (((totals - 1).abs() > 0.01) & (totals != 0)).any():
            raise InputError(
                "The targets are not class probabilities, which the default loss, cross-entropy, "
                "needs. Pass loss=F.mse_loss for a regression, or "
                "loss=F.binary_cross_entropy_with_logits if an example has several labels. To use "
                "cross-entropy all the same, pass loss=nn.CrossEntropyLoss()."
            )

    def check_labels(self, labels: Tensor, name: str) -> None:
        """Raises `InputError` if one of `labels` is neither a class nor the ignored label."""
        low, high = (bound.item() for bound in labels.aminmax())
        if low < 0 or high >= self.classes:
            wrong = labels[((labels < 0) | (labels >= self.classes)) & (labels != self.ignored)]
            if len(wrong):
                raise InputError(
                    f"There is a label {wrong[0].item()} in {name}, but the model has "
                    f"{self.classes} outputs, for labels 0 to {self.classes - 1}."
                )


class LabelWatch(TorchFunctionMode):
    """Records each call of cross-entropy, and passes it to `check` before the call runs."""

    def __init__(self, check: Callable[[Classification], None] | None = None) -> None:
        super().__init__()
        self._check = check
        self.calls: list[Classification] = []

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is F.cross_entropy or func is F.nll_loss:
            bound = _SIGNATURES[func].bind(*args, **kwargs or {})
            bound.apply_defaults()
            names = "input", "target", "weight", "ignore_index", "reduction"
            call = Classification(*(bound.arguments[name] for name in names))
            if isinstance(call.scores, Tensor) and isinstance(call.labels, Tensor):
                self.calls.append(call)
                if self._check is not None and call.scores.dim():
                    self._check(call)
        return func(*args, **kwargs or {})
