"""Takes a trained client's update, and compresses, checks, clips and adds it to a sum."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fewsync.adapters.batch import moved
from fewsync.core.state import State, cloned, prefixed, size_in_bytes, under
from fewsync.engines.accumulator import Accumulator, ClientResult, Steps
from fewsync.engines.engine import Job, Task
from fewsync.rounds.aggregate import Total, Update, is_finite, without_buffers
from fewsync.rounds.client import Client
from fewsync.rounds.compress import Uplink


def add_update(
    job: Job,
    client: Client,
    buffers: Mapping[str, Tensor],
    residuals: Sequence[State],
    weight: Tensor,
    loss_is_finite: Tensor,
    total: Total,
    may_wait: bool,
) -> ClientResult:
    """Finishes a client, or a stack of clients, and adds each update to `total` if it is finite.

    `loss_is_finite` is false for a client that had an infinite loss, whose update is also left out.
    Unless `may_wait` is true, no tensor's value is read in Python, so the function can be traced
    and never waits for a GPU.
    """
    worker, stacked = client.worker, weight.dim() == 1
    delta = worker.y - worker.x if job.diagnostics else None
    distance = None if delta is None else delta.square().sum(-1)
    update = client.finish(buffers)
    own = {name: b for name, b in buffers.items() if name in job.personal_buffers}
    nbytes = _transmit(job.uplink, update, residuals, stacked) * len(residuals)
    nbytes = (nbytes + size_in_bytes(buffers) - size_in_bytes(own)) // len(residuals)
    checked = [*update.values()] if delta is None else [*update.values(), delta]
    accepted = is_finite(checked, stacked) & loss_is_finite
    update = without_buffers(update, own)
    kept = prefixed("memory", worker.memory) | prefixed("buffer", own)
    if job.uplink.gathers:
        kept, update = kept | prefixed("update", update), {}
    if not (may_wait and accepted.all()):
        update = {name: _zeroed_unless(accepted, value) for name, value in update.items()}
        delta = None if delta is None else _zeroed_unless(accepted, delta)
    if client.broadcast.clip is None or job.uplink.gathers:
        total.add(update, weight)
    else:
        total.add_clipped(update, client.broadcast.clip, weight * accepted)
    if delta is not None:
        total.add_delta(delta, weight)
    return ClientResult(accepted, distance, nbytes, kept)


def _zeroed_unless(accepted: Tensor, value: Tensor) -> Tensor:
    """Returns `value` with zeros for each client that was not `accepted`."""
    return value.where(accepted.view([*accepted.shape] + [1] * (value.dim() - accepted.dim())), 0)


def _transmit(uplink: Uplink, update: Update, residuals: Sequence[State], stacked: bool) -> int:
    """Replaces the upload by what the server would decode, and returns the bytes that a client
    sends."""
    upload, nbytes = under("upload", update), 0
    for name, values in list(upload.items()):
        packing = uplink.packings.get(name)
        if packing.always_fits if packing else uplink.codec is None:
            one = values[0] if stacked else values
            nbytes += packing.nbytes(one) if packing else one.nbytes
            del upload[name]  # This tensor would arrive unchanged.
    if not upload:
        return nbytes
    arrived = []
    for row, own in enumerate(residuals):
        sent = {name: value[row] for name, value in upload.items()} if stacked else upload
        message = uplink.encode(sent, own)
        arrived.append(uplink.decode(message, sent))
    for name in upload:
        rows = [each[name] for each in arrived]
        update[f"upload/{name}"] = torch.stack(rows) if stacked else rows[0]
    return nbytes + message.nbytes


def finish_clients(
    job: Job,
    tasks: Sequence[Task],
    client: Client,
    buffers: Mapping[str, Tensor],
    steps: Steps,
    accumulator: Accumulator,
) -> None:
    """Calls `add_update`, and records the statistics and the kept state in `accumulator`.

    `tasks` holds one task for each row of a stack, or the task of a single client.
    """
    device, stacked = client.worker.y.device, client.worker.y.dim() == 2
    weights = torch.tensor([task.weight for task in tasks], dtype=torch.float64)
    weights, loss_is_finite = moved(weights, device), ~steps.losses.isinf().any(1)
    residuals = [
        {name: moved(value, device) for name, value in under("residual", task.kept).items()}
        for task in tasks
    ]
    ours = (weights, loss_is_finite) if stacked else (weights[0], loss_is_finite[0])
    result = add_update(
        job, client, buffers, residuals, *ours, accumulator.total, device.type == "cpu"
    )
    accumulator.note([task.row for task in tasks], weights, steps, result)
    for row, task in enumerate(tasks):
        own = {name: v[row] for name, v in result.kept.items()} if stacked else result.kept
        own = {name: value.detach() for name, value in own.items()}
        if kept := cloned(own) | prefixed("residual", residuals[row]):
            accumulator.kept[task.row] = kept
