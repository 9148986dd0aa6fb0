"""Partitions examples among clients, and takes each client's rows from a data set.

Each partition returns a sorted array of indices for each client, and uses every index exactly once.
`split` turns those indices into clients that have the data set's own form.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.utils.data import IterableDataset, Subset, TensorDataset

from fewsync.core.errors import InputError
from fewsync.data.raw import maybe_rounded, one_a_row
from fewsync.data.splits import Indices

# The Dirichlet partition keeps two floats for every pair of a client and a class.
_MAX_CLIENT_CLASS_PAIRS = 100_000_000
_MAX_ATTEMPTS = 1000


def iid(labels: Sized, clients: int, seed: int = 0) -> list[Indices]:
    """Partitions the examples at random, among clients whose sizes differ by at most 1.

    Args:
        labels: Only the length is used, so you may pass labels of any shape or the data set itself.
        clients: The examples are divided among this many clients.
        seed: The same seed gives the same partition. No global generator is used.

    Returns:
        A sorted array of example indices for each client. Every index is used exactly once.

    Examples:
        >>> from fewsync import data
        >>> [len(part) for part in data.iid(range(10), clients=3)]
        [4, 3, 3]
    """
    try:
        examples = len(labels)
    except TypeError:
        raise InputError(f"Expected the labels or a data set, not {labels!r}.") from None
    _check_clients(clients, examples)
    return rows_by_owner(_deal(examples, clients, _generator(seed)))


def dirichlet(
    labels: Tensor | ArrayLike, clients: int, alpha: float, seed: int = 0
) -> list[Indices]:
    """Partitions the examples so that each client has its own random mix of classes.

    Each client draws class probabilities from Dirichlet(α). Clients then take one example at a
    time, in random order and without replacement, so their sizes differ by at most 1. When a class
    runs out, it is removed from every client's probabilities. So even at a tiny α, a client may
    hold several classes. For clients of unequal sizes, use `dirichlet_by_class`.

    Args:
        labels: Each example has one label, of any sortable type. The labels may be a tensor, an
            array or a list, and may be shaped as a column or as one-hot rows.
        clients: The examples are divided among this many clients. This number times the number of
            distinct labels must not exceed 100 million.
        alpha: This is the concentration α. The smaller it is, the fewer classes a client favours.
        seed: The same seed gives the same partition. No global generator is used.

    Returns:
        A sorted array of example indices for each client. Every index is used exactly once.

    Examples:
        >>> from fewsync import data
        >>> labels = [0, 1, 2] * 4
        >>> [len(part) for part in data.dirichlet(labels, clients=4, alpha=0.1)]
        [3, 3, 3, 3]

    References:
        Hsu, Qi and Brown, arXiv 1909.06335.
    """
    classes = _encode(labels)
    supply = _class_sizes(classes, clients, alpha)
    rng = _generator(seed)
    turns = _deal(len(classes), clients, rng)
    taken = _take_classes(turns, _log_gamma(alpha, (clients, len(supply)), rng), supply, rng)
    owners = np.empty_like(turns)
    owners[_shuffle_within(classes, rng)] = turns[np.argsort(taken, kind="stable")]
    return rows_by_owner(owners)


def dirichlet_by_class(
    labels: Tensor | ArrayLike, clients: int, alpha: float, seed: int = 0, *, min_size: int = 10
) -> list[Indices]:
    """Divides each class among the clients in random shares, so the clients differ in size too.

    This is the label-skew partition of NIID-Bench. With N examples, each class k in turn is divided
    as follows:

        p ~ Dirichlet(α, ..., α), with one share for each client
        p[i] = 0 if client i already has N / clients examples or more
        client i gets the share p[i] / Σp of class k

    The whole partition is drawn again until every client has at least `min_size` examples.

    Args:
        labels: Each example has one label. The labels may be in any form that `dirichlet` accepts.
        clients: The examples are divided among this many clients.
        alpha: This is the concentration α. The smaller it is, the fewer clients share a class, and
            the more the clients' sizes differ.
        seed: The same seed gives the same partition. No global generator is used.
        min_size: Every client gets at least this many examples. With 0, a client may be empty.

    Returns:
        A sorted array of example indices for each client. Every index is used exactly once.

    Raises:
        InputError: If up to 1,000 draws all leave some client with fewer than `min_size` examples.

    Examples:
        >>> from fewsync import data
        >>> parts = data.dirichlet_by_class([0, 1, 2, 3] * 50, clients=4, alpha=0.5)
        >>> sizes = [len(part) for part in parts]
        >>> sum(sizes), 10 <= min(sizes) < max(sizes)
        (200, True)

    References:
        Li, Diao, Chen and He, arXiv 2102.02079.
    """
    classes = _encode(labels)
    supply = _class_sizes(classes, clients, alpha)
    _check_integer("min_size", min_size, least=0)
    rng = _generator(seed)
    attempts = min(_MAX_ATTEMPTS, _MAX_CLIENT_CLASS_PAIRS // (clients * len(supply)))
    for _ in range(attempts if clients * min_size <= len(classes) else 0):
        counts = _divide_classes(_log_gamma(alpha, (len(supply), clients), rng), supply)
        if counts.sum(axis=0).min() >= min_size:
            owners = np.empty_like(classes)
            in_order = np.tile(np.arange(clients), len(supply)).repeat(counts.ravel())
            owners[_shuffle_within(classes, rng)] = in_order
            return rows_by_owner(owners, clients)
    raise InputError(
        f"No split of {len(classes):,} examples by class, at α = {alpha}, gave each of {clients:,} "
        f"clients {min_size} examples. Use fewer clients, a larger α or, in Python, a smaller "
        "min_size."
    )


def shards(
    labels: Tensor | ArrayLike, clients: int, shards_per_client: int = 2, seed: int = 0
) -> list[Indices]:
    """Sorts the examples by label, cuts them into equal shards, and deals the shards at random.

    Args:
        labels: Each example has one label. The labels may be in any form that `dirichlet` accepts.
        clients: The examples are divided among this many clients.
        shards_per_client: Each client gets this many shards, and so roughly this many classes.
        seed: The same seed gives the same partition. No global generator is used.

    Returns:
        A sorted array of example indices for each client. Every index is used exactly once.

    Examples:
        >>> from fewsync import data
        >>> parts = data.shards(["a", "b", "a", "b"], clients=2, shards_per_client=1)
        >>> sorted(part.tolist() for part in parts)
        [[0, 2], [1, 3]]

    References:
        McMahan et al., arXiv 1602.05629.
    """
    classes = _encode(labels)
    _check_clients(clients, len(classes))
    _check_integer("shards_per_client", shards_per_client, least=1)
    count = clients * shards_per_client
    if count > len(classes):
        raise InputError(
            f"Cannot cut {len(classes):,} examples into {shards_per_client:,} shards "
            f"for each of {clients:,} clients."
        )
    rng = _generator(seed)
    shard_of_rank = np.arange(len(classes)) * count // len(classes)
    owners = np.empty_like(classes)
    owners[_shuffle_within(classes, rng)] = _deal(count, clients, rng)[shard_of_rank]
    return rows_by_owner(owners)


def natural(ids: Tensor | ArrayLike) -> list[Indices]:
    """Partitions the examples by owner, with one client for each distinct id.

    Args:
        ids: Each example has one id that names its owner, such as its writer or its hospital. For
            data from `load` or `read`, pass `Splits.owners.train`.

    Returns:
        A sorted array of example indices for each client, with the clients in the sorted order of
        their ids. Every index is used exactly once.

    Examples:
        >>> from fewsync import data
        >>> [part.tolist() for part in data.natural(["Oslo", "Cork", "Oslo"])]
        [[1], [0, 2]]
    """
    return rows_by_owner(_encode(ids, "ids"))


def rows_by_owner(owners: Indices, count: int = 0) -> list[Indices]:
    """Returns the row indices of each owner, for at least `count` owners.

    An owner with no rows gets an empty array.
    """
    ends = np.bincount(owners, minlength=count).cumsum()
    return np.split(np.argsort(owners, kind="stable"), ends[:-1])


def _class_sizes(classes: Indices, clients: int, alpha: float) -> Indices:
    """Checks the arguments of a Dirichlet partition, and returns the size of each class."""
    _check_clients(clients, len(classes))
    if not 0 < alpha < math.inf:
        raise InputError(f"alpha must be positive and finite, not {alpha}.")
    supply = np.bincount(classes)
    if clients * len(supply) > _MAX_CLIENT_CLASS_PAIRS:
        raise InputError(
            f"{clients:,} clients times {len(supply):,} distinct labels is past the limit of "
            f"{_MAX_CLIENT_CLASS_PAIRS:,}. If the labels are continuous, put them in bins first."
        )
    return supply


def _divide_classes(log_weights: NDArray[np.float64], supply: Indices) -> Indices:
    """Returns how many examples of each class go to each client, as ``[classes, clients]``.

    Each class is divided by its row of weights, among the clients that are still below the mean
    size.
    """
    counts = np.empty(log_weights.shape, np.int64)
    sizes = np.zeros(len(log_weights[0]), np.int64)
    mean_size = supply.sum() / len(sizes)
    for label, examples in enumerate(supply):
        available = np.where(sizes < mean_size, log_weights[label], -np.inf)
        totals = np.exp(available - available.max()).cumsum()
        counts[label] = np.diff((totals / totals[-1] * examples).astype(np.int64), prepend=0)
        sizes += counts[label]
    return counts


def _log_gamma(
    alpha: float, shape: tuple[int, int], rng: np.random.Generator
) -> NDArray[np.float64]:
    """Returns the logarithms of Gamma(α) draws. A normalised row of draws is Dirichlet(α).

    For a small alpha the draws themselves underflow, which would leave a client with no second
    choice. So use Gamma(α) = Gamma(α + 1)·U^(1/α), with a floor on α that keeps 1/α finite.
    """
    logs: NDArray[np.float64] = np.log(rng.gamma(alpha + 1, size=shape))
    logs -= rng.exponential(1 / max(alpha, 1e-300), shape)
    return logs


def _take_classes(
    turns: Indices, log_weights: NDArray[np.float64], supply: Indices, rng: np.random.Generator
) -> Indices:
    """Draws a class for each entry of `turns`, by the weights of the client that it names.

    `supply` gives the number of examples in each class, and no class is drawn more often than that.
    """
    left = supply.copy()

    def cumulative_probabilities(client: int) -> NDArray[np.float64]:
        available = np.where(left > 0, log_weights[client], -np.inf)
        totals: NDArray[np.float64] = np.exp(available - available.max()).cumsum()
        totals /= totals[-1]
        return totals

    # A client's table is renewed only once it draws a class that has run out. That is rejection
    # sampling, so the outcome is as if every table were renewed at once.
    tables = [cumulative_probabilities(client) for client in range(len(log_weights))]
    taken = np.empty_like(turns)
    for turn, client in enumerate(turns.tolist()):
        while not left[choice := tables[client].searchsorted(rng.random(), side="right")]:
            tables[client] = cumulative_probabilities(client)
        left[choice] -= 1
        taken[turn] = choice
    return taken


def _encode(values: Tensor | ArrayLike, name: str = "labels") -> Indices:
    """Numbers the distinct values from 0 in sorted order, and returns each example's number."""
    try:
        array = values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)
        # NumPy would round long integers in a list that also has floats or negative numbers.
        if isinstance(values, list | tuple) and array.ndim == 1 and maybe_rounded(array).any():
            array = np.array(values, object)
        array = one_a_row(array)
        codes = np.unique(array, return_inverse=True)[1]
    except (TypeError, ValueError) as error:
        raise InputError(f"The {name} must be values of one sortable kind: {error}") from error
    if array.ndim != 1 or not array.size:
        raise InputError(f"The {name} must be one value an example, not of shape {array.shape}.")
    return codes.astype(np.int64)


def _deal(items: int, clients: int, rng: np.random.Generator) -> Indices:
    """Returns a random client for each item, so that the clients' counts differ by at most 1."""
    return rng.permutation(np.arange(items) % clients)


def _shuffle_within(classes: Indices, rng: np.random.Generator) -> Indices:
    """Returns the example indices sorted by class, in random order within each class."""
    shuffled = rng.permutation(len(classes))
    return shuffled[np.argsort(classes[shuffled], kind="stable")]


def _generator(seed: int) -> np.random.Generator:
    _check_integer("seed", seed, least=0)
    return np.random.default_rng(seed)


def _check_clients(clients: int, examples: int) -> None:
    _check_integer("clients", clients, least=1)
    if clients > examples:
        raise InputError(f"Cannot share {examples:,} examples among {clients:,} clients.")


def _check_integer(name: str, value: object, least: int) -> None:
    if not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be an integer of at least {least}, not {value!r}.")


def split(data: Any, parts: Iterable[Tensor | ArrayLike]) -> list[Any]:
    """Splits a data set into a list of clients, which you can pass to `fewsync.simulate`.

    Each client has the same form as `data`. Tensors and arrays are copied, including those of a
    `TensorDataset`. Any other torch `Dataset` gives a `Subset`, which loads nothing until it is
    used.

    Args:
        data: This may be an `(inputs, targets)` pair or a dict of columns, nested in any way. It
            may also be a list of examples, or a map-style `Dataset` from torch or Hugging Face.
        parts: Each part holds one client's indices, as `iid` and the other partitions return them.

    Examples:
        >>> import torch, fewsync
        >>> fewsync.data.split((torch.arange(3.0), torch.tensor([7, 8, 9])), [[0, 2], [1]])
        [(tensor([0., 2.]), tensor([7, 9])), (tensor([1.]), tensor([8]))]
    """
    is_pair = isinstance(data, list) and len(data) == 2
    if is_pair and not all(isinstance(example, tuple | Mapping) for example in data):
        data = tuple(data)
    size = _size(data)
    clients = []
    for client, part in enumerate(parts):
        index = torch.as_tensor(part, device="cpu")
        if index.numel() and (index.is_floating_point() or index.dtype == torch.bool):
            raise InputError(f"Client {client} needs integer indices, not {index.dtype}.")
        index = index.long()
        if ((index < 0) | (index >= size)).any():
            raise InputError(f"Client {client} has indices outside the {size:,} examples.")
        clients.append(_take(data, index))
    return clients


def _size(data: Any) -> int:
    lengths = list(_lengths(data, "data"))
    if not lengths:
        raise InputError("The data has no columns to split.")
    first, size = lengths[0]
    for name, length in lengths:
        if length != size:
            raise InputError(f"There are {size:,} {first} but {length:,} {name}.")
    return size


def _lengths(data: Any, name: str) -> Iterator[tuple[str, int]]:
    """Yields each column's name, as error messages show it, and its length."""
    if isinstance(data, Mapping):
        for key, column in data.items():
            yield from _lengths(column, f"rows of {key!r}")
    elif isinstance(data, tuple):
        is_pair = name == "data" and len(data) == 2
        for at, column in enumerate(data):
            yield from _lengths(column, ("inputs", "targets")[at] if is_pair else f"rows at [{at}]")
    elif (
        hasattr(data, "__len__")
        and hasattr(data, "__getitem__")
        and not isinstance(data, str | IterableDataset)
        and getattr(data, "ndim", None) != 0
    ):
        yield name, len(data)
    else:
        raise InputError(
            f"Cannot take rows by index from the {name}, of type {type(data).__name__}. "
            "Give tensors, arrays, lists or a map-style Dataset."
        )


def _take(data: Any, index: Tensor) -> Any:
    if isinstance(data, Mapping):
        return {key: _take(column, index) for key, column in data.items()}
    if isinstance(data, tuple):
        return tuple(_take(column, index) for column in data)
    if isinstance(data, Tensor):
        return data[index]
    if isinstance(data, np.ndarray):
        return data[index.numpy()]
    if isinstance(data, list):
        return [data[row] for row in index.tolist()]
    if type(data) is TensorDataset:  # A subclass may transform its examples.
        return TensorDataset(*_take(tuple(data.tensors), index))
    # Match the type by name, to avoid importing pandas and datasets.
    match type(data).__module__.partition(".")[0], type(data).__name__:
        case "pandas", _:
            return data.take(index.numpy())
        case "datasets", "Dataset":
            return data.select(index.tolist())
        case "datasets", "Column":
            return data[index.tolist()]
    return Subset(data, index.tolist())
