"""Saves a predictor, and restores its model.

All of it is in one safetensors file, so that the weights can never be paired with another encoder.
The file's metadata also has the model's outputs for some made-up inputs. A restored model must give
those outputs again, which catches other code or settings behind weights of the same shapes.
"""

import json
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fewsync.core.errors import InputError
from fewsync.core.files import locked
from fewsync.core.launch import is_first_rank, is_launched
from fewsync.core.seeding import preserved_generators
from fewsync.core.state import State, is_dense
from fewsync.core.storage import checksum, read_weights, save_tensors
from fewsync.data.encoder import Arrays, Characters, Encoder
from fewsync.experiments.architecture import architecture_of, build, plain_name, unwrapped
from fewsync.experiments.trained import SAVED, SavedPredictor, read_saved, seeded_for
from fewsync.experiments.user_code import find_model, not_trusted
from fewsync.runs.files import CHECKPOINT, HEADER, HISTORY, MODEL, blamed_on

_BATCH = 256
_PROBES, _PROBED_OUTPUTS = 8, 64
_LOCK = ".predictor.lock"


def save(model: nn.Module, encoder: Encoder | None, folder: Path, overwrite: bool) -> None:
    """Does the work of `Predictor.save`."""
    model = unwrapped(model)
    weights = _weights_of(model)
    sizes = (encoder.inputs.shape, encoder.outputs) if encoder else ((), 0)
    architecture = architecture_of(model, *sizes)
    names = defaultdict(list)
    for name, tensor in weights.items():
        names[id(tensor)].append(name)
    saved = SavedPredictor(
        encoder=encoder,
        code=f"{type(model).__module__}:{type(model).__qualname__}",
        architecture=architecture,
        tied=[group for group in names.values() if len(group) > 1],
        outputs=_steady_outputs(model, encoder, architecture is not None) if encoder else None,
        tolerance=_tolerance(model),
        checksum=_checksum(weights),
        parameters_checksum=checksum(model.parameters()),
    )
    text = json.dumps({**dict(saved), "encoder": encoder and asdict(encoder)})
    if any((folder / name).exists() for name in (CHECKPOINT, HEADER, HISTORY)):
        raise InputError(f"{folder} holds a run. Save the predictor in another folder.")
    # Ranks take turns instead of meeting at a barrier, which would hang if only one of them saves.
    with locked(folder, _LOCK, seconds=-1):
        if _is_to_be_written(folder, saved, overwrite):
            save_tensors(folder / MODEL, weights, {"format": "pt", SAVED: text})


def _weights_of(model: nn.Module) -> State:
    weights = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if type(tensor).__name__ in ("DTensor", "ShardedTensor"):
            raise InputError(
                "The model is sharded. Gather its weights with torch.distributed.checkpoint."
                "state_dict.get_model_state_dict, load them into a whole model, and save that."
            )
        if not is_dense(tensor) or nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise InputError(
                f"The model's {name} is not a tensor of values, so it cannot be saved."
            )
        if isinstance(tensor, nn.Parameter) and tensor.isnan().any():
            raise InputError(f"The model's {name} holds NaN, so the model is of no use.")
        weights[plain_name(model, name)] = tensor
    return weights


def _checksum(weights: State) -> int:
    return checksum(weights[name] for name in sorted(weights))


def _is_to_be_written(folder: Path, new: SavedPredictor, overwrite: bool) -> bool:
    """Returns False if the folder has this predictor already, and refuses to lose another one."""
    path = folder / MODEL
    if not (path.exists() or path.is_symlink()):
        return True
    if (old := read_saved(folder)) is None:
        raise InputError(f"{path} exists, and is no saved predictor. Use another folder.")
    fields = ("encoder", "code", "parameters_checksum")
    is_alike = all(getattr(old, name) == getattr(new, name) for name in fields)
    is_alike &= json.dumps(old.architecture) == json.dumps(new.architecture)
    if is_alike and old.checksum == new.checksum and _agree(old, new.outputs, new.tolerance):
        return False
    if is_alike and is_launched() and not overwrite:
        # Ranks may differ in buffers such as BatchNorm's. As in DDP, those of rank 0 count.
        return is_first_rank()
    if overwrite:
        return True
    ranks = " If it is another rank's, call the optimizer's finish() first." * is_launched()
    raise InputError(
        f"{folder} holds another predictor. Use another folder, or pass overwrite=True.{ranks}"
    )


def restore(folder: Path, saved: SavedPredictor, given: nn.Module | str | None) -> nn.Module:
    """Returns the saved model. `given` is the user's own module, or the code that builds it."""
    path, encoder = folder / MODEL, saved.encoder
    weights = read_weights(path)
    if _checksum(weights) != saved.checksum:
        raise InputError(f"{path} is damaged: its checksum does not match.")
    if isinstance(given, str):
        sizes = (encoder.inputs.shape, encoder.outputs) if encoder else ((), 0)
        with seeded_for(None):
            given = find_model(given, *sizes)
    if given is None and saved.architecture is None:
        raise not_trusted(folder, saved.code, " FILE.py:NAME (in Python, as `model`)")
    try:
        model = _rebuilt(path, saved, weights) if given is None else _filled(given, weights)
    except RuntimeError as error:
        raise InputError(f"{path} does not fit the model: {error}") from error
    if encoder and saved.outputs and not _agree(saved, _probe(model, encoder), _tolerance(model)):
        raise InputError(
            f"With the weights in {folder}, this model gives other outputs than the {saved.code} "
            "that was saved. Pass a model with the same code and settings, and with the same "
            "values in any tensor that is not in its state dict."
        )
    return model


def _rebuilt(path: Path, saved: SavedPredictor, weights: State) -> nn.Module:
    assert saved.architecture is not None
    with blamed_on(path):
        model = build(saved.architecture)
        model.load_state_dict({name: x.clone() for name, x in weights.items()}, assign=True)
        tensors = model.state_dict(keep_vars=True)
        for first, *others in saved.tied:
            for name in tensors.keys() & others:
                owner, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(owner), attribute, tensors[first])
    return model.eval()


def _filled(model: nn.Module, weights: State) -> nn.Module:
    """Loads the weights into the user's module, which takes on their dtypes."""
    inner = unwrapped(model)
    if len(dtypes := {x.dtype for x in weights.values() if x.is_floating_point()}) == 1:
        inner.to(dtypes.pop())
    own = inner.state_dict(keep_vars=True)
    name_of = {plain_name(inner, name): name for name in own}
    named = {name_of.get(name, name): tensor for name, tensor in weights.items()}
    for name in own.keys() & named.keys():
        if own[name].is_floating_point() and own[name].dtype != named[name].dtype:
            own[name].data = own[name].data.to(named[name].dtype)
    inner.load_state_dict(named)
    return model


def _steady_outputs(model: nn.Module, encoder: Encoder, must_run: bool) -> list[float] | None:
    """Returns `_probe`'s outputs, or None if they cannot serve to recognise the model."""
    try:
        outputs, again = _probe(model, encoder), _probe(model, encoder, seed=1)
    except InputError:
        raise
    except Exception as error:  # The user's code may rightly refuse made-up inputs.
        if must_run:
            raise InputError(f"The model does not take the encoder's inputs: {error}") from error
        return None
    return outputs if np.isfinite(outputs).all() and np.allclose(outputs, again) else None


def _probe(model: nn.Module, encoder: Encoder, seed: int = 0) -> list[float]:
    """Returns some of the model's outputs for made-up inputs, which are always the same."""
    rng, shape = np.random.RandomState(0), (_PROBES, *encoder.inputs.shape)
    match encoder.inputs:
        case Characters():
            inputs = rng.randint(encoder.outputs, size=shape)
            inputs = inputs.astype(np.min_scalar_type(-encoder.outputs))
        case Arrays(mean=()):
            inputs = rng.randint(256, size=shape).astype(np.uint8)
        case _:
            inputs = rng.standard_normal(shape).astype(np.float32)
    device = next(model.parameters(), torch.empty(0)).device
    with preserved_generators(), torch.autocast(device.type, enabled=False):
        torch.default_generator.manual_seed(seed)  # A model may draw even in eval mode.
        outputs = outputs_of(model, torch.from_numpy(inputs), encoder.outputs)
    return outputs[:, :_PROBED_OUTPUTS].flatten().tolist()


def _tolerance(model: nn.Module) -> float:
    """Returns how far rounding may move an output, as a share of the largest output."""
    floats = [weight for weight in model.parameters() if weight.is_floating_point()]
    # Accelerators may multiply float32 with only 10 bits of precision.
    least = 1e-4 if all(weight.is_cpu for weight in floats) else 2e-2
    return max([least, *(8 * torch.finfo(weight.dtype).eps for weight in floats)])


def _agree(saved: SavedPredictor, outputs: list[float] | None, tolerance: float) -> bool:
    if not saved.outputs or not outputs or len(outputs) != len(saved.outputs):
        return saved.outputs == outputs
    allowed = max(tolerance, saved.tolerance) * max(1.0, *map(abs, saved.outputs))
    return bool(np.allclose(outputs, saved.outputs, rtol=0, atol=allowed))


@torch.no_grad()
def outputs_of(model: nn.Module, inputs: Tensor, width: int) -> Tensor:
    """Returns the model's outputs in eval mode, which must be `width` for each example."""
    model = unwrapped(model)  # DistributedDataParallel would wait for the other ranks.
    weight = next((each for each in model.parameters() if each.is_floating_point()), inputs)
    device, dtype = weight.device, weight.dtype if inputs.is_floating_point() else inputs.dtype
    modes = [(part, part.training) for part in model.modules()]
    model.eval()
    try:
        # A model that squeezes its output drops the axis of a batch of one.
        batches = [
            model(x.to(device, dtype)).cpu().reshape(len(x), -1) for x in inputs.split(_BATCH)
        ]
    finally:
        for part, mode in modes:  # Parents come first, and set their children too.
            part.train(mode)
    if batches[0].shape[1] != width:
        raise InputError(f"The model gives {batches[0].shape[1]} scores an example, not {width}.")
    return torch.cat(batches).double()
