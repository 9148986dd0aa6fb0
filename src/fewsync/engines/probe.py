"""Watches one forward and backward pass, to find the model's side effects and its memory use."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fewsync.adapters.batch import Batch
from fewsync.adapters.copying import memory_of
from fewsync.adapters.randomness import Dropout, Randomness, draw_mask
from fewsync.adapters.replica import Replica, Template
from fewsync.core.seeding import GeneratorStates
from fewsync.engines.trace import OperationMode, aten, written_by


class Watch(OperationMode):
    """Detects draws from the global generators, and undoes any writes to frozen weights."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        self._device = device
        frozen = ((name, p) for name, p in model.named_parameters() if not p.requires_grad)
        self._frozen = {memory_of(p): (name, p.detach()) for name, p in frozen}
        self.draws, self.score_bytes = False, 0
        self.overwritten: dict[str, tuple[Tensor, Tensor]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in written_by(func, args, kwargs):
            if found := self._frozen.pop(memory_of(tensor), None):
                self.overwritten[found[0]] = found[1], found[1].clone()
        if func is aten._scaled_dot_product_flash_attention_for_cpu.default:
            query, key = args[:2]
            self.score_bytes += query.nbytes // query.size(-1) * key.size(-2)
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        # Compare around each operation, since activation checkpointing rewinds the generators.
        generators = GeneratorStates(self._device)
        result = func(*args, **kwargs)
        self.draws |= generators.have_moved()
        return result

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        for tensor, values in self.overwritten.values():
            tensor.copy_(values)


def _copied_problem_type(source: nn.Module, target: nn.Module) -> bool:
    """Gives `target` the `problem_type` that a forward pass of `source` has set, if there is one.

    A Hugging Face classifier infers it from its first labels, and then keeps it. Left unset, it
    would make the model look as if it carried state from one client to the next. Other values that
    a first pass sets cannot be kept like this, since they may come from that client's examples.
    """
    parts, copied = dict(source.named_modules()), False
    for name, part in target.named_modules():
        config: Any = getattr(part, "config", None)
        inferred = getattr(getattr(parts.get(name), "config", None), "problem_type", None)
        if inferred is not None and getattr(config, "problem_type", inferred) is None:
            config.problem_type, copied = inferred, True
    return copied


def probe(template: Template, batch: Batch, device: torch.device) -> Template:
    """Runs the model once on `batch`, and returns `template` updated with what that run showed."""
    template.frozen.clear()  # A forward pass or a callback may have written to these weights.
    replica = Replica(template, device)
    parameters = dict(replica.module.named_parameters())
    frozen = {name: p for name, p in parameters.items() if not p.requires_grad}
    places = {name: memory_of(p) for name, p in parameters.items()}
    saved: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            saved[memory_of(tensor)] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    generators = GeneratorStates(device)
    dropout, watch = Dropout(partial(draw_mask, 0)), Watch(replica.module, device)
    try:
        with watch, torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            replica.backward(batch.map(torch.clone), dropout)
    except Exception:  # The loop engine will report the error, unless watching caused it.
        return replace(template, randomness=Randomness.GLOBAL, is_stateful=True)

    if _copied_problem_type(replica.module, template.model):
        return probe(template, batch, device)
    randomness = Randomness.DROPOUT if dropout.drawn else Randomness.NONE
    reassigned = {name for name, p in frozen.items() if memory_of(p) != places[name]}
    activations = sum(saved[place] for place in saved.keys() - places.values())
    return replace(
        template,
        randomness=Randomness.GLOBAL if watch.draws or generators.have_moved() else randomness,
        is_stateful=template.is_stateful
        or replica.python_state.has_iterator
        or replica.has_changed(),
        written=template.written | reassigned | watch.overwritten.keys(),
        activation_bytes=activations // batch.rows,
        score_bytes=watch.score_bytes // batch.rows,
    )
