"""A callback that writes the history to TensorBoard while a run trains."""

import os
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from fewsync.core.errors import InputError
from fewsync.runs.files import PRIVATE
from fewsync.runs.folder import Record
from fewsync.runs.private import private_folder


class TensorBoard:
    """A callback for `simulate` that writes each round's numbers for TensorBoard.

    This class needs the `tensorboard` extra. Use it in a ``with`` block, which closes the event
    file. With ``--set tensorboard=true``, the command writes the same events into the run's folder.

    Args:
        folder: The folder for the event files. A private run's files go into its subfolder
            `private/`. Among the `callbacks` of `compare`, each final run gets a subfolder.

    Examples:
        >>> import torch, fewsync
        >>> clients = [(torch.randn(20, 4), torch.randint(3, (20,)))]
        >>> model, algorithm = torch.nn.Linear(4, 3), fewsync.FedAvg()
        >>> with fewsync.TensorBoard("runs/board") as board:
        ...     result = fewsync.simulate(model, clients, algorithm, rounds=2, callbacks=[board])
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        try:
            from torch.utils.tensorboard.writer import SummaryWriter
        except ImportError as error:
            raise InputError(
                "TensorBoard is not installed. Run: pip install 'fewsync[tensorboard]'"
            ) from error
        self._open, self.folder = SummaryWriter, Path(folder)
        self._writer: SummaryWriter | None = None

    def __call__(self, record: Record, model: nn.Module) -> None:
        number = record["round"]
        if self._writer is None:
            is_exposed = "epsilon" in record and self.folder.parent.name != PRIVATE
            folder = private_folder(self.folder) if is_exposed else self.folder
            # A resumed run repeats the rounds since its checkpoint, so purge their old events.
            self._writer = self._open(str(folder), purge_step=number)
        for name, value in record.items():
            if name == "epsilon" and "privacy" in record:
                name = f"epsilon ({record['privacy']})"
            if name != "round" and isinstance(value, int | float):
                self._writer.add_scalar(name, value, number)
            elif isinstance(value, list) and name.startswith(("test_", "validation_")):
                for index, each in enumerate(torch.tensor(value).flatten().tolist()):
                    self._writer.add_scalar(f"{name}/{index}", each, number)
        self._writer.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None
