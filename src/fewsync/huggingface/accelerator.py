"""An `Accelerator` that leaves all communication in training to a `LocalOptimizer`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import accelerate  # type: ignore[import-untyped]
import torch.distributed as dist
from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]
from torch import nn
from torch.optim import Optimizer

from fewsync.core.errors import InputError
from fewsync.distributed.optimizer import LocalOptimizer
from fewsync.huggingface.rank_state import load_rank_state, save_rank_state


class PreparedOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """Accelerate's wrapper, through which `finish`, `shared_model` and the rest can be reached."""

    _last_shown = (-1, -1)
    """The run's steps at the last sync, and in all, when `shared_model` was last used."""

    def shared_model(self) -> AbstractContextManager[nn.Module]:
        """As `LocalOptimizer.shared_model`, but refuse to show one model at two different steps.

        Two equal scores would look as if training had stalled, and early stopping would end it.
        """
        optimizer: LocalOptimizer = self.optimizer
        (synced, steps), shown = self._last_shown, (optimizer._synced_steps, optimizer.steps)
        if shown[0] == synced and shown[1] > steps:
            raise InputError(
                f"The ranks have not synced since shared_model() was used at step {steps}, so it "
                f"would show the same model at step {shown[1]}. Call optimizer.sync() on every "
                "rank first, or evaluate less often than sync_every."
            )
        self._last_shown = shown
        return optimizer.shared_model()

    @property
    def step_was_skipped(self) -> bool:
        # Accelerate goes by whether the scaler called `step`, which here it always does.
        return bool(self.optimizer._skipped)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.optimizer, name)


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """`accelerate.Accelerator` for a script whose optimizer is a `fewsync.LocalOptimizer`.

    `prepare` shards the data and sets up mixed precision as usual, but it does not wrap the model
    in DistributedDataParallel. `save_state` and `load_state` keep each rank's own state. The
    arguments are those of `accelerate.Accelerator`.

    The prepared optimizer has the methods of `LocalOptimizer`. Call ``optimizer.sync()`` before you
    evaluate or call `save_pretrained`, so that the model has every rank's steps. To use the model
    of the last sync instead, do so within ``with optimizer.shared_model():``.

    Examples:
        >>> import torch, fewsync.huggingface
        >>> accelerator = fewsync.huggingface.Accelerator(cpu=True)
        >>> model = torch.nn.Linear(4, 1)
        >>> inner = torch.optim.AdamW(model.parameters())
        >>> optimizer = fewsync.LocalOptimizer(model, fewsync.DiLoCo(), sync_every=4, inner=inner)
        >>> model, optimizer = accelerator.prepare(model, optimizer)
        >>> for batch in torch.randn(8, 2, 4):
        ...     optimizer.zero_grad()
        ...     accelerator.backward(model(batch).square().mean())
        ...     optimizer.step()
        >>> optimizer.finish()
        >>> optimizer.stats.syncs
        2
    """

    # `Trainer` gives this class to an accelerator that exists already, so it has no `__init__`.
    _optimizers: list[PreparedOptimizer]

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        """Move the model and set up mixed precision, with no distributed wrapper."""
        # Despite its name, evaluation mode leaves out the distributed wrapper and nothing else.
        return super().prepare_model(model, device_placement, evaluation_mode=True)

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        """Shard a loader, with `dispatch_batches` off unless it was set.

        Rank 0 would otherwise broadcast every batch of an iterable data set. Each rank therefore
        reads the whole of such a set and keeps its share, so the order must be the same on all.
        """
        if self.dataloader_config.dispatch_batches is None:
            self.dataloader_config.dispatch_batches = False
        return super().prepare_data_loader(*args, **kwargs)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        """Wrap a `LocalOptimizer`. Any other is refused, since its ranks would never sync."""
        if isinstance(optimizer, LocalOptimizer):
            if optimizer._lighthouse is not None and self.num_processes > 1:
                raise InputError("With lighthouse=, a site is one process. Start each by itself.")
            if optimizer._auto is not None and self.num_processes > 1:
                optimizer._auto.same_for_all = True  # Ranks also meet to log, evaluate and save.
            # It makes its own tensors where the model is at the first step.
            optimizer = PreparedOptimizer(optimizer, device_placement=False, scaler=self.scaler)
        if not isinstance(optimizer, PreparedOptimizer):
            raise InputError(
                "This accelerator averages no gradients, so the ranks would never synchronise. "
                f"Wrap the {type(optimizer).__name__} in a fewsync.LocalOptimizer, as its inner=."
            )
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        return optimizer

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        """As the base class's. FSDP, DeepSpeed and `parallelism_config` are refused."""
        kind = self.distributed_type.value
        if self.parallelism_config or not (kind == "NO" or kind.startswith("MULTI_")):
            raise InputError(
                "Local steps need the whole model on each rank. Turn off FSDP, DeepSpeed and "
                "parallelism_config."
            )
        if dist.is_initialized() and dist.get_world_size() != self.num_processes:
            raise InputError(
                "Accelerate has not noticed the other ranks, so all would train on the same data. "
                "Without a GPU, pass use_cpu=True to TrainingArguments, or cpu=True to Accelerator."
            )
        return super().prepare(*args, **kwargs)

    def save_state(self, *args: Any, **kwargs: Any) -> Path:
        """Save the shared model where Accelerate does, and beside it a file for each rank.

        Every rank must call this. Its file, ``fewsync_rank_R_of_N.pt``, takes the place of the
        optimizer's, and holds the rank's trainable weights, buffers, optimizer and server state,
        and gradient scaler.

        Returns:
            The checkpoint's folder.
        """
        with ExitStack() as stack:
            for optimizer in self._optimizers:
                stack.enter_context(optimizer.optimizer.shared_model())
            with self._without_optimizers():
                folder = Path(super().save_state(*args, **kwargs))
        save_rank_state(self, folder)
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        """Carry on from what `save_state` wrote, bit for bit, in mid-round too.

        On more or fewer ranks it goes on from the last sync, and logs how many steps that drops.
        SCAFFOLD and FedDyn refuse that.
        """
        folders: list[str] = []  # Accelerate may choose the folder, and tells only its hooks.
        hook = self.register_load_state_pre_hook(lambda models, folder: folders.append(folder))
        with hook, self._without_optimizers():
            super().load_state(*args, **kwargs)
        load_rank_state(self, Path(folders[0]))

    @contextmanager
    def _without_optimizers(self) -> Iterator[None]:
        """Accelerate would save rank 0's optimizers alone, and load them on every rank."""
        optimizers, self._optimizers = self._optimizers, []
        try:
            yield
        finally:
            self._optimizers = optimizers
