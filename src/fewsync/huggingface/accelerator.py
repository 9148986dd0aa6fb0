"""An `Accelerator` that leaves all communication in training to a `LocalOptimizer`.

Ranks then differ between syncs, so each writes and reads a file of its own in a checkpoint.
"""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import accelerate  # type: ignore[import-untyped]
import torch
import torch.distributed as dist
from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]
from torch import nn
from torch.optim import Optimizer

from fewsync.core.errors import InputError
from fewsync.core.files import replace_file
from fewsync.core.state import State, prefixed, under
from fewsync.distributed.checkpoints import local_weights, rewind_to_last_sync, set_local_weights
from fewsync.distributed.fsdp import local_of
from fewsync.distributed.optimizer import LocalOptimizer
from fewsync.distributed.schedule import is_scheduler_of

logger = logging.getLogger("fewsync")


class PreparedOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """Accelerate's optimizer wrapper, which also exposes the methods of `LocalOptimizer`."""

    _last_shown = (-1, -1)
    """At the last call of `shared_model`: the step of the latest sync, and the current step."""

    def shared_model(self) -> AbstractContextManager[nn.Module]:
        """Calls `LocalOptimizer.shared_model`, but refuses to show one model at two steps.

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
        # Accelerate checks whether the scaler called `step`, but here the scaler always calls it.
        return bool(self.optimizer._skipped)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.optimizer, name)


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """An `accelerate.Accelerator` for a script whose optimizer is a `fewsync.LocalOptimizer`.

    `prepare` shards the data and sets up mixed precision as usual, but it does not wrap the model
    in DistributedDataParallel. `save_state` and `load_state` keep each rank's own state. The
    arguments are those of `accelerate.Accelerator`.

    The prepared optimizer has the methods of `LocalOptimizer`. Call ``optimizer.sync()`` before you
    evaluate or call `save_pretrained`, so that the model includes every rank's steps. To evaluate
    or save the model of the last sync instead, do so within ``with optimizer.shared_model():``.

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

    # `Trainer` assigns this class to an existing accelerator, so an `__init__` would not run.
    _optimizers: list[PreparedOptimizer]

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        """Moves the model to its device and sets up mixed precision, without a DDP wrapper."""
        # Despite its name, evaluation mode leaves out the distributed wrapper and nothing else.
        return super().prepare_model(model, device_placement, evaluation_mode=True)

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        """Shards a data loader, and turns `dispatch_batches` off unless you have set it.

        With `dispatch_batches`, rank 0 would broadcast every batch of an iterable data set. Without
        it, each rank reads the whole data set and keeps its own share, so the order must be the
        same on all ranks.
        """
        if self.dataloader_config.dispatch_batches is None:
            self.dataloader_config.dispatch_batches = False
        return super().prepare_data_loader(*args, **kwargs)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        """Wraps a `LocalOptimizer`, and refuses other optimizers, whose ranks would never sync."""
        if isinstance(optimizer, LocalOptimizer):
            if optimizer._lighthouse is not None and optimizer._site.size < self.num_processes:
                raise InputError(
                    "With lighthouse=, all the launched ranks are one site, so they must share the "
                    "model through DistributedDataParallel or fully_shard."
                )
            if optimizer._auto is not None and optimizer._site.size < self.num_processes:
                optimizer._auto.same_for_all = True  # Ranks also meet to log, evaluate and save.
            # The optimizer makes its tensors on the model's device at the first step.
            optimizer = PreparedOptimizer(optimizer, device_placement=False, scaler=self.scaler)
        if not isinstance(optimizer, PreparedOptimizer):
            raise InputError(
                "This accelerator averages no gradients, so the ranks would never synchronise. "
                f"Wrap the {type(optimizer).__name__} in a fewsync.LocalOptimizer, as its inner=."
            )
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        return optimizer

    def prepare_scheduler(self, scheduler: Any) -> Any:
        """Wraps a scheduler as Accelerate does, and gives it to `LocalOptimizer.add_scheduler`."""
        self._add_scheduler(scheduler)
        return super().prepare_scheduler(scheduler)

    def _add_scheduler(self, scheduler: Any) -> None:
        for prepared in self._optimizers:
            if is_scheduler_of(prepared.optimizer, scheduler):
                prepared.optimizer.add_scheduler(scheduler)

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        """Prepares as Accelerate does, but refuses FSDP, DeepSpeed and `parallelism_config`."""
        kind = self.distributed_type.value
        if self.parallelism_config or not (kind == "NO" or kind.startswith("MULTI_")):
            raise InputError(
                "Accelerate's FSDP, DeepSpeed and parallelism_config span all the ranks, so there "
                "would be no local steps. Turn them off. To shard the model within each site, call "
                "fully_shard yourself."
            )
        if dist.is_initialized() and dist.get_world_size() != self.num_processes:
            raise InputError(
                "Accelerate has not noticed the other ranks, so all would train on the same data. "
                "Without a GPU, pass use_cpu=True to TrainingArguments, or cpu=True to Accelerator."
            )
        return super().prepare(*args, **kwargs)

    def save_state(self, *args: Any, **kwargs: Any) -> Path:
        """Saves the shared model where Accelerate does, and beside it a file for each rank.

        Every rank must call this. A rank's file, ``fewsync_rank_R_of_N.pt``, replaces Accelerate's
        optimizer file. It holds the rank's trainable weights, buffers, optimizer and server state,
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
        """Resumes from what `save_state` wrote, bit for bit, even in the middle of a round.

        If the number of ranks has changed, training resumes from the last sync, and the log says
        how many steps were dropped. SCAFFOLD and FedDyn refuse a change in the number of ranks.
        """
        folders: list[str] = []  # Accelerate may choose the folder, and tells only its hooks.
        hook = self.register_load_state_pre_hook(lambda models, folder: folders.append(folder))
        with hook, self._without_optimizers():
            super().load_state(*args, **kwargs)
        load_rank_state(self, Path(folders[0]))

    @contextmanager
    def _without_optimizers(self) -> Iterator[None]:
        """Hides the optimizers from Accelerate, which would save rank 0's and load it on all."""
        optimizers, self._optimizers = self._optimizers, []
        try:
            yield
        finally:
            self._optimizers = optimizers


def save_rank_state(accelerator: Accelerator, folder: Path, *others: Any) -> None:
    """Saves this rank's weights, optimizers and gradient scaler, and the state of any `others`."""
    state = {
        "weights": _local_weights(accelerator),
        "parts": [part.state_dict() for part in (*_parts(accelerator), *others)],
    }
    folder.mkdir(parents=True, exist_ok=True)
    replace_file(_file(accelerator, folder), lambda partial: torch.save(state, partial))
    # Rank 0 must not go on to delete an older checkpoint until this one is whole.
    accelerator.wait_for_everyone()


def load_rank_state(accelerator: Accelerator, folder: Path, *others: Any) -> None:
    """Loads this rank's file, or resumes from the last sync if the number of ranks has changed."""
    file, size = _file(accelerator, folder), accelerator.num_processes
    saved_files = sorted(folder.glob("fewsync_rank_*_of_*.pt"), key=lambda f: (len(f.name), f))
    resized = saved_files and not any(f.name.endswith(f"_of_{size}.pt") for f in saved_files)
    if resized:
        file = saved_files[accelerator.process_index % len(saved_files)]
    elif not file.exists():
        raise InputError(
            f"Rank {accelerator.process_index} cannot resume: {file} is missing. It needs a full "
            "checkpoint that fewsync saved. From any other, load the model and start a new run."
        )
    state = torch.load(file, map_location="cpu", weights_only=True)
    if resized:
        _rewind_all(accelerator, state["parts"])
    for position, prepared in enumerate(() if resized else accelerator._optimizers):
        set_local_weights(prepared.optimizer._model, under(str(position), state["weights"]))
    for part, saved in zip((*_parts(accelerator), *others), state["parts"], strict=True):
        part.load_state_dict(saved)


def _rewind_all(accelerator: Accelerator, parts: list[Any]) -> None:
    for saved in parts[: len(accelerator._optimizers)]:
        if (dropped := rewind_to_last_sync(saved)) and accelerator.is_main_process:
            logger.warning(
                "fewsync: the number of ranks has changed, so they go on from the last sync. "
                "Steps dropped: %d.",
                dropped,
            )


def _file(accelerator: Accelerator, folder: Path) -> Path:
    return folder / f"fewsync_rank_{accelerator.process_index}_of_{accelerator.num_processes}.pt"


def _parts(accelerator: Accelerator) -> list[Any]:
    return [*accelerator._optimizers, *filter(None, [accelerator.scaler])]


def _local_weights(accelerator: Accelerator) -> State:
    weights: State = {}
    for position, prepared in enumerate(accelerator._optimizers):
        weights |= prefixed(str(position), local_weights(prepared.optimizer._model))
    return {name: local_of(tensor) for name, tensor in weights.items()}
