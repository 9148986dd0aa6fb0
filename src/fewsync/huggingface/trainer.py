"""A `Trainer` whose ranks take local steps."""

import secrets
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from transformers import TrainingArguments

from fewsync.algorithms.interface import Algorithm
from fewsync.algorithms.local_steps import for_inner_optimizer
from fewsync.core.errors import FewsyncError, InputError
from fewsync.core.layout import trainable_parameters
from fewsync.core.settings import Compression, Count, checked
from fewsync.core.storage import checksum
from fewsync.distributed import fsdp
from fewsync.distributed.inner import InnerState
from fewsync.distributed.optimizer import LocalOptimizer
from fewsync.huggingface.accelerator import (
    Accelerator,
    PreparedOptimizer,
    load_rank_state,
    save_rank_state,
)

_OVERRIDDEN = (
    "_prepare_for_training",
    "_run_epoch",
    "_maybe_log_save_evaluate",
    "_determine_best_metric",
    "_finalize_training",
    "_save_optimizer_and_scheduler",
    "_load_optimizer_and_scheduler",
    "_save_scaler",
    "_save",
)
"""The private methods that `Trainer` overrides. If one were renamed, ours would never run."""


class _CountMissedSteps(transformers.TrainerCallback):
    """Adds the steps that other sites took while this one was away, so that all end together."""

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        state.global_step = max(state.global_step, min(parts["optimizer"].steps, state.max_steps))
        if state.global_step >= state.max_steps:
            control.should_training_stop = True


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` that uses a `LocalOptimizer` instead of DistributedDataParallel.

    The schedule, clipping, accumulation and `bf16` of `TrainingArguments` apply on each rank.
    Training ends with a sync, so every rank then holds the same model. Each call of `train` makes
    a new `LocalOptimizer`, whose totals are in ``trainer.optimizer.stats``.

    Evaluation and saving use the model of the last sync, and neither changes the course of
    training. An evaluation is skipped if there has been no sync since the previous evaluation, so
    early stopping never compares a model with itself. Callbacks see the rank's own weights, and
    must not freeze or unfreeze any. Each rank's loss is the mean over its own tokens, so
    `average_tokens_across_devices` is turned off.

    A site may have several ranks. Either pass `ranks_per_site`, or pass a model that `fully_shard`
    has sharded over one site's ranks.

    To combine this class with another subclass of Hugging Face's trainer, list this class first:
    ``class Mine(Trainer, Seq2SeqTrainer)``.

    Args:
        *args: These are passed to `transformers.Trainer`.
        algorithm: The ranks run this algorithm, such as ``fewsync.DiLoCo()``. It must be
            synchronous, and must not need a closure, which rules out FAFED.
        sync_every: The ranks sync after this many optimizer steps. With "auto", all ranks take
            rounds of the same length, since they also communicate in order to log.
        ranks_per_site: This many consecutive ranks form a site, within which
            DistributedDataParallel averages the gradients at every step. The default is 1, or all
            the launched ranks with a `lighthouse`. Leave it out for a sharded model.
        site: This is the name of this rank's site. See `LocalOptimizer`.
        examples: This is the rank's weight in the mean. See `LocalOptimizer`.
        inner: If true, Trainer's optimizer takes the local steps. Choose that optimizer as usual,
            with `optim`, `optimizers` or `create_optimizer`. If false, the algorithm's own rule
            takes the steps, and `optim` and the ``adam_*`` arguments are not used. The learning
            rate and the weight decay then come from the algorithm if you passed them to it, and
            otherwise from `TrainingArguments`. Biases and normalisation layers get no weight decay.
        inner_state: A sync can "average" the inner optimizer's state, or each rank can "keep" its
            own. See `LocalOptimizer`.
        compression: Uploads can be compressed to "bf16" or "int8". See `LocalOptimizer`.
        overlap: A sync runs in the background for this many steps. See `LocalOptimizer`.
        timeout: A sync fails after a rank has been silent for this many seconds. See
            `LocalOptimizer`. The default is `ddp_timeout`, which Trainer's own collectives always
            use.
        lighthouse: This is the "host:port" of a torchft lighthouse, which lets sites join and
            leave. See `LocalOptimizer`. Launch each site by itself, with the same `max_steps`.
            A site that joins late takes over the run's step count and its position in the
            learning-rate schedule. Unless `data_seed` is set, each site shuffles its data in its
            own random order. A site whose order is fixed is refused if its first batch equals
            another site's.
        facts: This dict supplies what the algorithm `asks_for`. See `LocalOptimizer`.
        **kwargs: These are passed to `transformers.Trainer`.

    Examples:
        >>> import torch, transformers, fewsync.huggingface
        >>> config = transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1)
        >>> args = transformers.TrainingArguments("out", max_steps=4, use_cpu=True, report_to=[])
        >>> trainer = fewsync.huggingface.Trainer(
        ...     transformers.GPT2LMHeadModel(config),
        ...     args,
        ...     train_dataset=[{"input_ids": torch.arange(8), "labels": torch.arange(8)}],
        ...     algorithm=fewsync.DiLoCo(),
        ...     sync_every=2,
        ... )
        >>> _ = trainer.train()
        {'train_runtime': ...}
        >>> trainer.optimizer.stats.syncs
        2
    """

    def __init__(
        self,
        *args: Any,
        algorithm: Algorithm,
        sync_every: int | Literal["auto"],
        ranks_per_site: int | None = None,
        site: str | None = None,
        examples: int | None = None,
        inner: bool = True,
        inner_state: InnerState | None = None,
        compression: Compression | None = None,
        overlap: int = 0,
        timeout: float | None = None,
        lighthouse: str | None = None,
        facts: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        if missing := [name for name in _OVERRIDDEN if not hasattr(transformers.Trainer, name)]:
            raise FewsyncError(
                f"fewsync's Trainer needs Trainer.{missing[0]}, which transformers "
                f"{transformers.__version__} lacks. Run: pip install 'transformers==5.27.*'"
            )
        super().__init__(*args, **kwargs)
        # The base class hard-codes Accelerate's own class, and offers no way to choose another.
        self.accelerator.__class__ = Accelerator
        # Each rank's loss is a mean over its own tokens. A global count would be sent every step.
        self.args.average_tokens_across_devices = False

        self._algorithm, self._inner, self._given_optimizer = algorithm, inner, self.optimizer
        self._local_options: dict[str, Any] = {
            "sync_every": sync_every,
            "site": site,
            "examples": examples,
            "inner_state": inner_state,
            "compression": compression,
            "overlap": overlap,
            "timeout": timeout,
            "lighthouse": lighthouse,
            "facts": facts,
        }
        if lighthouse is not None:
            self.add_callback(_CountMissedSteps())
        self._site_seed = None
        if lighthouse is not None and self.args.data_seed is None:
            # Sites do not shard the data as ranks do, so one seed would give all the same batches.
            seed = torch.tensor([secrets.randbits(32)], device=self.args.device)
            self._site_seed = int(self.accelerator.gather(seed)[0])  # A site's ranks do shard it.
            self.accelerator.dataloader_config.data_seed = self._site_seed
        self._evaluated_at, self._owes_evaluation = 0, False
        self._whole: dict[str, Any] | None = None
        self._active_optimizer: LocalOptimizer | None = None
        self._check_local_steps()
        self._site_group = self._new_site_group(ranks_per_site, lighthouse is not None)
        if self.model is not None and self._is_sharded():
            self.model.register_load_state_dict_pre_hook(fsdp.shard_on_load)

    def _is_sharded(self) -> bool:
        model: Any = self.model
        fsdp.reshard(model)
        return any(map(fsdp.mesh_of, model.parameters()))

    def _new_site_group(self, size: int | None, is_one_site: bool) -> Any:
        """Returns the process group for DistributedDataParallel, or None if there is to be none."""
        size, ranks = checked("ranks_per_site", size, Count | None), self.accelerator.num_processes
        is_sharded = self._is_sharded()
        given = torch.tensor([[size or 0, is_sharded]], device=self.args.device)
        if not (self.accelerator.gather(given) == given).all():
            raise InputError("The ranks must agree on ranks_per_site, and on sharding the model.")
        if is_sharded and size is not None:
            raise InputError("A sharded model's mesh is its site, so leave out ranks_per_site.")
        size = size or (ranks if is_one_site and not is_sharded else 1)
        if ranks % size:
            raise InputError(f"ranks_per_site is {size}, which does not divide the {ranks} ranks.")
        return dist.new_subgroups(size)[0] if size > 1 else None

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
        # This is not done in `create_optimizer`, since subclasses override that method.
        if isinstance(self.optimizer, PreparedOptimizer):
            self.optimizer = self._given_optimizer  # The weights may have changed since that run.
        model: Any = self.model
        fsdp.reshard(model)
        if self._inner:
            self.create_optimizer()
            steps: dict[str, Any] = {"inner": self.optimizer}
        else:
            decayed = set(self.get_decay_parameter_names(model))
            steps = {"param_groups": _parameter_groups(model, decayed, self._algorithm, self.args)}
        if self._site_group is not None:
            self.model_wrapped, options = model, self.accelerator.ddp_handler.to_kwargs()
            model = DistributedDataParallel(model, process_group=self._site_group, **options)
        self._active_optimizer = LocalOptimizer(
            model, self._algorithm, **self._local_options, **steps
        )
        self.optimizer = self._active_optimizer
        if self._site_seed is not None:  # Some samplers shuffle by torch's own generator.
            torch.manual_seed(self._site_seed)
        evaluations = [int(log["step"]) for log in self.state.log_history if _is_evaluation(log)]
        self._evaluated_at, self._owes_evaluation = max(evaluations, default=0), False
        prepared, loader = super()._prepare_for_training(*args, **kwargs)  # type: ignore[no-untyped-call]
        self.accelerator._add_scheduler(self.lr_scheduler)  # The base class does not prepare it.
        if self._site_group is not None:
            if prepared is not self.model:  # Accelerate has compiled the model inside the wrapper.
                model = torch.compile(model, **self.accelerator.state.dynamo_plugin.to_kwargs())
            self.model_wrapped = prepared = model
        return prepared, loader

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        # Resumed from its last checkpoint, the base class takes one more step. Even at a rate of
        # zero, that would start a round, in which the server's momentum moves the finished model.
        if self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
        else:
            super()._run_epoch(*args, **kwargs)  # type: ignore[no-untyped-call]

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs the base class's training step.

        With a lighthouse, a site whose data order is fixed also records a checksum of its first
        batch, to detect another site that trains on the same batches.
        """
        lighthouse = self._active_optimizer and self._active_optimizer._lighthouse
        if lighthouse and lighthouse.first_batch is None and not self._shuffles_at_random():
            lighthouse.first_batch = checksum(filter(torch.is_tensor, inputs.values()))
        return super().training_step(model, inputs, *args, **kwargs)

    def _shuffles_at_random(self) -> bool:
        return (
            self._site_seed is not None
            and self.args.train_sampling_strategy in ("random", "group_by_length")
            and not isinstance(self.train_dataset, torch.utils.data.IterableDataset)
        )

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        control, optimizer = self.control, self._active_optimizer
        if control.should_training_stop:
            self._finish()  # Sync now, so the last evaluation and checkpoint have every step.
            # Otherwise the last model could never be the best one.
            control.should_evaluate |= self._owes_evaluation
        elif control.should_evaluate and optimizer is not None:
            synced = optimizer._synced_steps
            # Under `overlap`, the result of a sync is applied that many steps later.
            if not synced or synced + optimizer._overlap <= self._evaluated_at:
                control.should_evaluate, self._owes_evaluation = False, True
        if control.should_evaluate:
            self._evaluated_at, self._owes_evaluation = self.state.global_step, False
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _determine_best_metric(self, *args: Any, **kwargs: Any) -> bool:
        is_best = super()._determine_best_metric(*args, **kwargs)
        # The base class finds the best model only in a checkpoint of the step that scored it.
        self.control.should_save |= is_best and self.args.load_best_model_at_end
        return is_best

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._finish()  # The epochs can run out before the steps do.
        return super()._finalize_training(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _finish(self) -> None:
        if self._active_optimizer is not None:
            self._active_optimizer.finish()
            self._active_optimizer = None

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Evaluates as the base class does, but during training scores the last sync's model."""
        with self._shared_model():
            return super().evaluation_loop(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """Saves as the base class does, but during training saves the last sync's model.

        If the model is sharded, every rank must call this.
        """
        with self._shared_model():
            model: Any = self.model
            if self._is_sharded():
                self._whole = fsdp.whole_state_dict(model, keeps=self.args.should_save)
            try:
                super().save_model(*args, **kwargs)
            finally:
                self._whole = None

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        super()._save(output_dir, state_dict or self._whole)

    def _shared_model(self) -> AbstractContextManager[Any]:
        # After training the model is left as it is: it may be the best one, and not the last.
        return (
            nullcontext()
            if self._active_optimizer is None
            else self._active_optimizer.shared_model()
        )

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        save_rank_state(self.accelerator, Path(output_dir), self.lr_scheduler)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            load_rank_state(self.accelerator, Path(checkpoint), self.lr_scheduler)

    def _save_scaler(self, output_dir: str) -> None:
        """Saves nothing. Each rank's file holds its own scaler, which rank 0's would replace."""


def _is_evaluation(log: dict[str, Any]) -> bool:
    return any(name.startswith("eval_") for name in log)


def _parameter_groups(
    model: nn.Module, decayed: Collection[str], algorithm: Algorithm, args: TrainingArguments
) -> list[dict[str, Any]]:
    """Returns the groups for ``inner=False``: the parameters in `decayed`, and all the others."""
    lr = _setting(algorithm, "lr", args, "learning_rate")
    weight_decay = _setting(algorithm, "weight_decay", args, "weight_decay")
    named = trainable_parameters(model).items()
    return [
        {"params": [p for n, p in named if n in decayed], "lr": lr, "weight_decay": weight_decay},
        {"params": [p for n, p in named if n not in decayed], "lr": lr, "weight_decay": 0.0},
    ]


def _setting(algorithm: Algorithm, name: str, args: TrainingArguments, argument: str) -> Any:
    """Returns a setting from the algorithm or from `args`, whichever the user passed it to."""
    own, theirs = getattr(algorithm, name), getattr(args, argument)
    if not algorithm.was_given(name):
        return theirs
    if theirs not in (own, getattr(TrainingArguments, argument)):
        raise InputError(
            f"The algorithm has {name}={own}, and TrainingArguments has {argument}={theirs}. "
            "Give only one."
        )
    return own
