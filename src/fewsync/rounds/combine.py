"""A robust rule in place of the mean. It needs the whole cohort's updates at once."""

import torch

from fewsync.core.errors import InputError
from fewsync.core.layout import Layout
from fewsync.core.seeding import Purpose, derive
from fewsync.robust.rules import RobustRule
from fewsync.rounds.aggregate import Update, check_same_shape


def least_cohort(rule: RobustRule) -> int:
    return (rule.least_updates - 1) * rule.bucket + 1


def combined(rule: RobustRule, updates: list[Update], seed: int, number: int) -> Update:
    """The rule's result in round `number`. It empties `updates`, to free their memory."""
    first = dict(sorted(updates[0].items()))
    uploads = (value for name, value in first.items() if name.startswith("upload/"))
    like = next(uploads, next(iter(first.values())))
    layout = Layout(first, torch.promote_types(like.dtype, torch.float32))
    rows = like.new_empty(len(updates), layout.size, dtype=layout.dtype)
    for update in updates:
        if odd := update.keys() ^ first.keys():
            raise InputError(f"Only some clients send {min(odd)}, so the rule cannot compare them.")
    for name, columns in zip(layout.names, layout.views(rows), strict=True):
        for update in updates:
            check_same_shape(name, first[name].shape, update[name].shape)
        torch.stack([update[name].to(layout.dtype) for update in updates], out=columns)
    updates.clear()
    result = rule(rows, derive(seed, Purpose.BUCKETS, number))
    # Copies, or state that the server keeps could hold on to every row.
    return {
        name: part.to(first[name].dtype, copy=True)
        for name, part in zip(layout.names, layout.views(result), strict=True)
    }
