"""What a round's clients add up to. Sums keep memory flat, and combine across threads and ranks."""

from enum import IntEnum

import torch
from torch import Tensor

from fewsync.core.state import State
from fewsync.simulation.examples import moved


class Column(IntEnum):
    """What is noted of each member of the cohort."""

    WEIGHT = 0
    """Zero for a client whose update was left out."""
    LOSS = 1
    SQUARED_DISTANCE = 2
    CLIPPED = 3
    GRADIENTS = 4
    BYTES = 5


class Totals:
    def __init__(self, members: int, device: torch.device) -> None:
        self.sums: State = {}
        """Each upload's weighted sum."""
        self.table = torch.zeros(members, len(Column), dtype=torch.float64, device=device)

    def add(self, rows: list[int], uploads: State, notes: Tensor) -> Tensor:
        """Add a stack of uploads, and their rows of the table. Returns which were finite."""
        flat = {name: value.reshape(len(rows), -1) for name, value in uploads.items()}
        # A norm also overflows on values whose squares a server rule could not hold.
        norms = [torch.linalg.vector_norm(value, dim=1) for value in flat.values()]
        finite = sum(norms, notes[:, Column.LOSS]).isfinite()
        if finite.is_cuda or not finite.all():  # Asking a GPU would make the host wait for it.
            flat = {name: value.where(finite[:, None], 0) for name, value in flat.items()}
            notes[:, : Column.GRADIENTS].masked_fill_(~finite[:, None], 0)
        for name, value in flat.items():
            if name not in self.sums:
                self.sums[name] = value.new_zeros(uploads[name].shape[1:])
            self.sums[name].view(-1).addmv_(value.T, notes[:, Column.WEIGHT].to(value.dtype))
        self.table.index_copy_(0, moved(torch.tensor(rows), notes.device), notes)
        return finite

    def absorb(self, other: "Totals") -> None:
        self.table += other.table.to(self.table.device)
        for name, value in other.sums.items():
            value = value.to(self.table.device)
            self.sums[name] = self.sums[name].add_(value) if name in self.sums else value

    def mean(self, column: Column) -> float:
        """The weighted mean of a column, NaN if no update counted."""
        weights = self.table[:, Column.WEIGHT]
        return (weights @ self.table[:, column] / weights.sum()).item()

    def total(self, column: Column) -> float:
        return self.table[:, column].sum().item()
