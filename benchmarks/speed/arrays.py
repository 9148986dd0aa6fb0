"""The data, written once as NumPy files so that every environment reads the same bytes."""

import gzip
import hashlib
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.speed.workloads import Workload

Examples = tuple[NDArray[Any], NDArray[np.int64]]

ALPHABET = 80
WINDOW = 80
VOCABULARY = 30_522  # BERT's
PADDING, START = 0, 1
LONGEST_SENTENCE = 64


def prepare(workload: Workload, cache: Path, fashion_mnist: Path, text: Path | None) -> Path:
    """Return the folder of the workload's arrays, writing them on first use."""
    sizes = {"train": workload.clients * workload.mean_size, "test": workload.test_size}
    name = f"{workload.dataset}-{sizes['train']}-{sizes['test']}"
    if workload.dataset == "text":
        digest = hashlib.sha256(text.read_bytes()).hexdigest()[:8] if text else None
        name += f"-{text.stem}-{digest}" if text else "-generated"
    folder = cache / name
    if folder.exists():
        return folder

    unfinished = cache / f"{name}.unfinished"
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for split, size in sizes.items():
        match workload.dataset:
            case "fashion-mnist":
                inputs, targets = _fashion_mnist(fashion_mnist, split, size)
            case "faint-blocks" | "bold-textures":
                inputs, targets = _noisy_patterns(workload.dataset, size, rng)
            case "topics":
                inputs, targets = _sentences(size, rng)
            case "text":
                inputs, targets = _windows(_read_symbols(text), split, size, rng)
        np.save(unfinished / f"{split}-inputs.npy", inputs)
        np.save(unfinished / f"{split}-targets.npy", targets)
    return unfinished.rename(folder)


def load(folder: Path, split: str, *, shared: bool = False) -> Examples:
    """Read a split. Processes that pass `shared` hold one copy of the inputs between them."""
    inputs = np.load(folder / f"{split}-inputs.npy", mmap_mode="c" if shared else None)
    if shared:
        inputs.reshape(-1)[::512].sum()  # map every page now, and not in a timed round
    return np.asarray(inputs), np.load(folder / f"{split}-targets.npy")


def _fashion_mnist(folder: Path, split: str, size: int) -> Examples:
    def read(kind: str, header: int) -> NDArray[np.uint8]:
        path = folder / f"{'train' if split == 'train' else 't10k'}-{kind}-ubyte.gz"
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)

    images = read("images-idx3", header=16).reshape(-1, 1, 28, 28)[:size]
    return images.astype(np.float32) / 255, read("labels-idx1", header=8)[:size].astype(np.int64)


def _noisy_patterns(dataset: str, size: int, rng: np.random.Generator) -> Examples:
    """Images of CIFAR's shape: one pattern a class, under unit noise."""
    cells = np.random.default_rng(1).standard_normal((10, 3, 4, 4), dtype=np.float32)
    if dataset == "faint-blocks":
        patterns = 0.3 * cells.repeat(8, axis=2).repeat(8, axis=3)
    else:  # a network with global pooling learns these in the few steps that it is given
        patterns = 3 * np.tile(cells[..., :2, :2], (1, 1, 16, 16))
    targets = rng.integers(10, size=size)
    images = rng.standard_normal((size, 3, 32, 32), dtype=np.float32)
    images += patterns[targets]
    return images, targets


def _sentences(size: int, rng: np.random.Generator) -> Examples:
    """Padded sentences of 16 to 64 tokens. About half are the topic's two keywords."""
    shape = size, LONGEST_SENTENCE
    topics = rng.integers(10, size=size)
    keywords = START + 1 + 2 * topics[:, None] + rng.integers(2, size=shape)
    tokens = np.where(rng.random(shape) < 0.5, keywords, rng.integers(START + 1, VOCABULARY, shape))
    lengths = rng.integers(16, LONGEST_SENTENCE, size=(size, 1), endpoint=True)
    tokens[:, 0] = START
    return np.where(np.arange(LONGEST_SENTENCE) < lengths, tokens, PADDING), topics


def _read_symbols(text: Path | None) -> NDArray[np.int64]:
    """Number a text's bytes by frequency. Those too rare for the alphabet share its last symbol."""
    content = np.frombuffer(text.read_bytes() if text else _generated_text(), np.uint8)
    by_frequency = np.argsort(-np.bincount(content), kind="stable")
    return np.minimum(np.argsort(by_frequency), ALPHABET - 1)[content]


def _generated_text() -> bytes:
    """Made-up words in random order: within a word, the next letter can be learned."""
    rng = np.random.default_rng(1)
    letters = list("abcdefghijklmnopqrstuvwxyz")
    words = ["".join(rng.choice(letters, size=rng.integers(2, 8))) for _ in range(100)]
    return " ".join(rng.choice(words, size=100_000)).encode()


def _windows(
    symbols: NDArray[np.int64], split: str, size: int, rng: np.random.Generator
) -> Examples:
    """Windows and the symbol after each, in the text's order. The last tenth is for testing."""
    cut = len(symbols) * 9 // 10
    part = symbols[:cut] if split == "train" else symbols[cut:]
    if len(part) <= WINDOW:
        raise ValueError(f"the text needs more than {10 * WINDOW} characters")
    starts = np.sort(rng.integers(len(part) - WINDOW, size=size))
    return part[starts[:, None] + np.arange(WINDOW)], part[starts + WINDOW]
