"""A `Trainer` whose ranks take local steps."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Literal

import transformers
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers.optimization import GreedyLR

from fewsync.algorithms.interface import Algorithm
from fewsync.algorithms.local_steps import for_inner_optimizer
from fewsync.core.errors import InputError
from fewsync.distributed.inner import InnerState
from fewsync.distributed.optimizer import LocalOptimizer
from fewsync.huggingface.accelerator import Accelerator, PreparedOptimizer
from fewsync.huggingface.own_rule import parameter_groups
from fewsync.huggingface.rank_state import load_rank_state, save_rank_state
from fewsync.rounds.compress import Compression


class _KeepUp(transformers.TrainerCallback):
    """Counts the steps that other sites took while this one was away, so that all end together."""

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        schedule = parts["lr_scheduler"]
        while state.global_step < min(parts["optimizer"].steps, state.max_steps):
            state.global_step += 1
            if not isinstance(schedule, (ReduceLROnPlateau, GreedyLR)):
                schedule.step()
        if state.global_step >= state.max_steps:
            control.should_training_stop = True


class Trainer(transformers.Trainer):
    """`transformers.Trainer` with a `LocalOptimizer` in place of DistributedDataParallel.

    Evaluation and saved models use the model of the last sync. Training ends with a sync, so every
    rank then holds the same model. Any argument that is not listed here is the base class's.

    Args:
        algorithm: Such as ``fewsync.DiLoCo()``.
        sync_every: Optimizer steps between syncs, or "auto".
        inner: Whether Trainer's optimizer takes the local steps, or the algorithm's worker rule.
        inner_state: As for `LocalOptimizer`.
        compression: As for `LocalOptimizer`.
        overlap: As for `LocalOptimizer`.
        timeout: As for `LocalOptimizer`.
        lighthouse: As for `LocalOptimizer`. A site that joins late takes up the run's step count
            and schedule.
    """

    def __init__(
        self,
        *args: Any,
        algorithm: Algorithm,
        sync_every: int | Literal["auto"],
        inner: bool = True,
        inner_state: InnerState | None = None,
        compression: Compression | None = None,
        overlap: int = 0,
        timeout: float | None = None,
        lighthouse: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        # Accelerate's own class is written into the base class, with no way to choose another.
        self.accelerator.__class__ = Accelerator
        # Each rank's loss is a mean over its own tokens. A global count would be sent every step.
        self.args.average_tokens_across_devices = False

        self._algorithm, self._inner, self._given_optimizer = algorithm, inner, self.optimizer
        self._local_options: dict[str, Any] = {
            "sync_every": sync_every,
            "inner_state": inner_state,
            "compression": compression,
            "overlap": overlap,
            "timeout": timeout,
            "lighthouse": lighthouse,
        }
        if lighthouse is not None:
            self.add_callback(_KeepUp())
        self._unfinished: LocalOptimizer | None = None
        self._check_local_steps()

    def _check_local_steps(self) -> None:
        if isinstance(self.optimizer, LocalOptimizer):
            raise InputError("Trainer makes the LocalOptimizer. Pass only its inner optimizer.")
        if self._inner:
            try:
                for_inner_optimizer(self._algorithm)
            except InputError as error:
                raise InputError(
                    f"{error} The inner optimizer is the one of TrainingArguments. To step by the "
                    "algorithm's own rule, pass inner=False."
                ) from None
        elif self.optimizer or self.lr_scheduler or self.optimizer_cls_and_kwargs:
            raise InputError("With inner=False, the optimizer that was given would go unused.")

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        # Not in `create_optimizer`, which subclasses replace to choose an optimizer of their own.
        if isinstance(self.optimizer, PreparedOptimizer):
            self.optimizer = self._given_optimizer  # The weights may have changed since that run.
        model: Any = self.model
        if self._inner:
            self.create_optimizer()
            steps: dict[str, Any] = {"inner": self.optimizer}
        else:
            decayed = set(self.get_decay_parameter_names(model))
            steps = {"param_groups": parameter_groups(model, decayed, self._algorithm, self.args)}
        self._unfinished = LocalOptimizer(model, self._algorithm, **self._local_options, **steps)
        self.optimizer = self._unfinished
        return super()._prepare_for_training(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if self.control.should_training_stop:
            self._finish()  # now, so that the last evaluation and checkpoint have every step
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._finish()  # The epochs can run out before the steps do.
        return super()._finalize_training(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _finish(self) -> None:
        if self._unfinished is not None:
            self._unfinished.finish()
            self._unfinished = None

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with self._shared_model():
            return super().evaluation_loop(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with self._shared_model():
            super().save_model(*args, **kwargs)

    def _shared_model(self) -> AbstractContextManager[Any]:
        # After training the model is left as it is: it may be the best one, and not the last.
        return nullcontext() if self._unfinished is None else self._unfinished.shared_model()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        save_rank_state(self.accelerator, Path(output_dir), self.lr_scheduler)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            load_rank_state(self.accelerator, Path(checkpoint), self.lr_scheduler)

    def _save_scaler(self, output_dir: str) -> None:
        """Each rank's is in its own file. Rank 0's, if saved here, would be loaded over them."""
