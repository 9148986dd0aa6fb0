"""Reads one client's data, or a test set, from any of the forms that users have it in."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils import data as torch_data

from fewsync.adapters.batch import CPU, Batch, Collate, as_batch, moved
from fewsync.adapters.labels import Classification
from fewsync.core.errors import InputError
from fewsync.core.memory import free_bytes
from fewsync.core.seeding import seed_globals
from fewsync.core.storage import checksum

# A data set's transforms draw from the global generators, which all threads share.
_GLOBAL_GENERATORS = threading.Lock()


@dataclass(frozen=True)
class Batching:
    """The settings that say how an epoch is cut into batches."""

    batch_size: int | None = None
    drop_last: bool = False
    shuffle: bool = True


class Examples(ABC):
    """A set of examples from which batches can be taken by index."""

    def __init__(self, name: str, size: int, batching: Batching) -> None:
        self.name, self.batching = name, batching
        self.batch_size = min(batching.batch_size or size, size)
        is_too_small = batching.drop_last and size < (batching.batch_size or 0)
        self.size = 0 if is_too_small else size
        self.is_left_out = is_too_small and size > 0
        cut = size / max(1, self.batch_size)
        self.batches = int(cut) if batching.drop_last else int(np.ceil(cut))
        """The number of batches in one epoch."""
        self.is_shuffled = batching.shuffle and self.batch_size < self.size
        """Whether each epoch is shuffled.

        A single batch that holds every example keeps its order, because the rows of a graph must
        not be permuted.
        """

    @abstractmethod
    def take(self, indices: Tensor, seed: int) -> Batch:
        """Returns copies of the examples at `indices`. `seed` fixes any randomness in loading."""

    def placed(self, place: Callable[[Batch], Batch], batching: Batching) -> "Examples":
        """Returns the same examples for another run, with that run's device and batching."""
        return self

    def check_labels(self, classification: Classification) -> None:  # noqa: B027
        """Raises `InputError` for a label that the model has no output for.

        Tensors are checked now, and a `Dataset` is checked as its batches are loaded.
        """

    @cached_property
    def kind(self) -> Hashable:
        """A key that is equal for sets whose examples have the same nesting, shapes and dtypes."""
        batch = self._sample()
        return batch.nesting, *((x.shape[1:], x.dtype) for x in batch.tensors)

    def _sample(self) -> Batch:
        return self.take(torch.zeros(1, dtype=torch.int64), seed=0)


class TensorExamples(Examples):
    """Examples that are held whole, as tensors with one row for each example."""

    def __init__(self, name: str, whole: Batch, batching: Batching) -> None:
        super().__init__(name, whole.rows, batching)
        self.whole = whole
        self.as_read = [(x.shape, x.dtype) for x in whole.tensors]

    @cached_property
    def is_one_graph(self) -> bool:
        """Whether the rows form one graph, as an adjacency matrix or a list of edges suggests."""
        shapes = (tensor.shape for tensor in self.whole.tensors)
        is_graph = any(shape[0] != self.size or shape[1:] == (self.size,) for shape in shapes)
        return is_graph and self.batching.batch_size is None

    def take(self, indices: Tensor, seed: int) -> Batch:
        if self.is_one_graph and len(indices) == self.size:
            return self.whole.map(torch.clone)
        return self.whole.map(lambda x: x.index_select(0, moved(indices, x.device)))

    def check_labels(self, classification: Classification) -> None:
        classification.check_labels(self.whole.tensors[-1], self.name)

    def placed(self, place: Callable[[Batch], Batch], batching: Batching) -> "TensorExamples":
        return TensorExamples(self.name, place(self.whole), batching)

    def subset(self, rows: list[int]) -> "TensorExamples":
        return TensorExamples(self.name, self.take(torch.tensor(rows), seed=0), self.batching)

    def _sample(self) -> Batch:
        return self.whole


class DatasetExamples(Examples):
    """Examples that are loaded from a map-style `Dataset`, and collated, one batch at a time."""

    def __init__(
        self, name: str, dataset: Any, batching: Batching, collate: Any, model: nn.Module
    ) -> None:
        super().__init__(name, len(dataset), batching)
        self._dataset, self._collate, self._model = dataset, collate, model
        self._classification: Classification | None = None

    def take(self, indices: Tensor, seed: int) -> Batch:
        with _GLOBAL_GENERATORS:
            seed_globals(seed, CPU)
            if fetch := getattr(self._dataset, "__getitems__", None):
                items = fetch(indices.tolist())
            else:
                items = [self._dataset[index] for index in indices.tolist()]
            try:
                collated = self._collate(items)
            except (RuntimeError, TypeError, ValueError) as error:
                raise InputError(
                    f"The examples of {self.name} do not batch: {error}. Pad them to one shape, or "
                    "pass a collate_fn that makes a batch of them."
                ) from error
            # The batch is copied, since the user's code may reuse its tensors for the next one.
            batch = as_batch(collated, self.name, self._model).map(torch.clone)
        if self._classification is not None:
            self._classification.check_labels(batch.tensors[-1], self.name)
        return batch

    def check_labels(self, classification: Classification) -> None:
        self._classification = classification

    def placed(self, place: Callable[[Batch], Batch], batching: Batching) -> "DatasetExamples":
        return DatasetExamples(self.name, self._dataset, batching, self._collate, self._model)

    def subset(self, rows: list[int]) -> "DatasetExamples":
        dataset = torch_data.Subset(self._dataset, rows)
        return DatasetExamples(self.name, dataset, self.batching, self._collate, self._model)

    @staticmethod
    def joined(name: str, parts: Sequence["DatasetExamples"]) -> "DatasetExamples":
        """Concatenates `parts`. The result is batched and collated as the first part is."""
        first, dataset = parts[0], torch_data.ConcatDataset[Any](p._dataset for p in parts)
        return DatasetExamples(name, dataset, first.batching, first._collate, first._model)


class _Rows:
    """Presents a tuple or a dict of columns as a map-style data set."""

    def __init__(self, columns: Any, name: str) -> None:
        self._columns = columns
        self._size = _one_length(map(len, _columns_in(columns)), name)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Any:
        def row(part: Any) -> Any:
            if isinstance(part, Mapping):
                return {key: row(value) for key, value in part.items()}
            return tuple(map(row, part)) if isinstance(part, tuple) else part[index]

        return row(self._columns)


def _columns_in(data: Any) -> list[Any]:
    if not isinstance(data, tuple | Mapping):
        return [data]
    parts = data.values() if isinstance(data, Mapping) else data
    return [column for part in parts for column in _columns_in(part)]


def _one_length(lengths: Iterable[int], name: str) -> int:
    sizes = list(lengths)
    if len(set(sizes)) != 1:
        raise InputError(f"The inputs and targets of {name} differ in length: {sizes}.")
    return sizes[0]


class Reader:
    """Converts users' data into `Examples` for one model.

    Args:
        given: These are the names of the fields of `batching` that the user set. They override
            the settings of a `DataLoader`.
    """

    def __init__(
        self,
        model: nn.Module,
        device: torch.device = CPU,
        batching: Batching = Batching(),
        given: Sequence[str] = (),
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        self._model, self._device, self._collate_fn = model, device, collate_fn
        self._batching, self._given, self._collate = batching, given, Collate(model)
        self._room = free_bytes(device) // 4 if device.type == "cuda" else 0

    def _placed(self, whole: Batch) -> Batch:
        """Moves `whole` to the GPU if there is room, and otherwise leaves it where it is.

        Data may fill a quarter of the memory that was free. The rest is moved when it is used.
        """
        away = (x for x in whole.tensors if x.device != self._device)
        if (needed := sum(x.numel() * x.element_size() for x in away)) > self._room:
            return whole
        self._room -= needed
        return whole.to(self._device)

    def __call__(
        self, data: Any, name: str, is_scored: bool = False, is_lazy: bool = False
    ) -> Examples:
        """Reads `data`, which is called `name` in messages.

        A lazy client's tensors are copied, since loading the next client may overwrite them. They
        stay on the host, where their labels can be checked without waiting for a GPU.
        """
        batching, collate = self._batching, self._collate_fn
        place = (lambda whole: whole.map(torch.clone)) if is_lazy else self._placed
        if isinstance(data, Examples):  # A comparison has read it, to hold some of it out.
            batching = replace(data.batching, **{n: getattr(batching, n) for n in self._given})
            batching = replace(batching, drop_last=batching.drop_last and not is_scored)
            return data.placed(place, batching)
        if isinstance(data, torch_data.DataLoader):
            if data.collate_fn is not torch_data.default_collate:
                collate = collate or data.collate_fn
            data, own = _opened(data, name)
            batching = replace(own, **{field: getattr(batching, field) for field in self._given})
        if is_scored:
            batching = replace(batching, drop_last=False)

        if collate is None and type(data) is torch_data.Subset:
            if type(data.dataset) is torch_data.TensorDataset:
                data = data.dataset[torch.as_tensor(data.indices, dtype=torch.int64)]
        elif collate is None and type(data) is torch_data.TensorDataset:
            data = data.tensors
        if isinstance(data, list) and _is_pair(data):
            data = tuple(data)
        if isinstance(data, tuple | Mapping):
            if collate is None and (whole := self._whole(data, name, batching)) is not None:
                return TensorExamples(name, place(whole), batching)
            data = _Rows(data, name)
        is_map_style = hasattr(data, "__len__") and hasattr(data, "__getitem__")
        if not is_map_style or isinstance(
            data, Tensor | np.ndarray | str | torch_data.IterableDataset
        ):
            raise InputError(
                f"Expected an (inputs, targets) pair or a map-style Dataset for {name}, "
                f"not {type(data).__name__}."
            )
        return DatasetExamples(name, data, batching, collate or self._collate, self._model)

    def _whole(self, data: Any, name: str, batching: Batching) -> Batch | None:
        """Returns the columns as one batch, or None if some are lists that need collating."""
        if isinstance(data, Mapping):
            if any(
                isinstance(v, list) and not isinstance(v[0], str) for v in data.values() if len(v)
            ):
                return None
            data = self._collate.completed(data)
        elif len(data) == 2 and any(_is_column(part, data) for part in data):
            return None
        whole = as_batch(data, name, self._model)
        if not all(x is None or (isinstance(x, Tensor) and x.dim()) for x in whole.leaves):
            raise InputError(f"The inputs and targets of {name} must be tensors, a row an example.")
        lengths = [len(tensor) for tensor in whole.tensors]
        if batching.batch_size is not None or lengths.count(whole.rows) < 2:
            _one_length(lengths, name)
        return whole


def _is_pair(items: list[Any]) -> bool:
    """Returns whether `items` is an ``[inputs, targets]`` pair, and not a list of examples."""
    return len(items) == 2 and isinstance(items[1], Tensor | np.ndarray) and items[1].ndim > 0


def _is_column(part: Any, pair: Any) -> bool:
    """Returns whether `part` is a list with an item for each example, and not a list of inputs."""
    if not isinstance(part, list) or not part:
        return False
    rows = len(pair[1])
    return not all(isinstance(x, Tensor | np.ndarray) and x.shape[:1] == (rows,) for x in part)


def _opened(loader: torch_data.DataLoader[Any], name: str) -> tuple[Any, Batching]:
    """Returns the data set that `loader` draws from, and the loader's batching."""
    sampler, dataset = loader.sampler, loader.dataset
    if isinstance(dataset, torch_data.IterableDataset):
        return dataset, Batching()
    if loader.batch_size is None:
        raise InputError(
            f"The DataLoader of {name} has a batch_sampler or no batch_size, which fewsync cannot "
            "follow. Give it a batch_size."
        )
    shuffle = isinstance(sampler, torch_data.RandomSampler | torch_data.SubsetRandomSampler)
    if type(sampler) is torch_data.SubsetRandomSampler:
        rows: Any = sampler.indices
    elif type(sampler) is torch_data.SequentialSampler or (
        type(sampler) is torch_data.RandomSampler
        and not sampler.replacement
        and sampler.num_samples == len(sampler.data_source)
    ):
        rows = range(len(sampler))
    elif isinstance(sampler, list | tuple | range | np.ndarray | Tensor):
        rows = sampler
    else:
        raise InputError(
            f"The DataLoader of {name} has a {type(sampler).__name__}, whose draws fewsync cannot "
            "follow. Give the client's rows as a Subset or a SubsetRandomSampler."
        )
    if not isinstance(rows, range) or rows != range(len(dataset)):  # type: ignore[arg-type]
        dataset = torch_data.Subset(dataset, [int(row) for row in rows])
    return dataset, Batching(loader.batch_size, loader.drop_last, shuffle)


def fingerprint(data: Iterable[Examples]) -> int:
    """Returns a checksum of `data`, which covers the contents of tensors but only a `Dataset`'s
    length."""
    total = 0
    for examples in data:
        contents = examples.whole.tensors if isinstance(examples, TensorExamples) else []
        total = checksum([torch.tensor([examples.size]), *(x.to_dense() for x in contents)], total)
    return total


def joined(name: str, parts: Sequence[Examples], remedy: str) -> Examples:
    """Joins `parts` into one set called `name`, or raises `InputError` with `remedy`."""
    datasets = [part for part in parts if isinstance(part, DatasetExamples)]
    if len(datasets) == len(parts):
        return DatasetExamples.joined(name, datasets)
    tensors = [part for part in parts if isinstance(part, TensorExamples) and not part.is_one_graph]
    if len(tensors) < len(parts) or len({part.kind for part in parts}) > 1:
        raise InputError(f"The clients differ in form or shape, so they make no one set. {remedy}")
    columns = zip(*(part.whole.tensors for part in tensors), strict=True)
    return TensorExamples(
        name, tensors[0].whole.holding(map(torch.cat, columns)), parts[0].batching
    )
