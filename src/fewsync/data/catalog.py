"""The data sets by name."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fewsync.core.errors import InputError, unknown_name
from fewsync.data.cifar import CIFAR_10, CIFAR_100
from fewsync.data.digits import read_digits
from fewsync.data.mnist import read_mnist
from fewsync.data.splits import Splits


@dataclass(frozen=True)
class Bundled:
    """A data set that is installed with the package's dependencies."""

    description: str
    model: str
    read: Callable[[], Splits]


@dataclass(frozen=True)
class Published:
    """A data set that is read from the user's copy, or else downloaded from `url`."""

    description: str
    model: str
    read: Callable[[Path], Splits]
    url: str
    sha256: Mapping[str, str]
    """The checksum of each file to fetch from under `url`."""


DATASETS: Mapping[str, Bundled | Published] = {
    "digits": Bundled(
        description="1,797 handwritten digits, 8×8 grey; needs no download",
        model="mlp",
        read=read_digits,
    ),
    "mnist": Published(
        description="70,000 handwritten digits, 28×28 grey",
        model="mlp",
        read=partial(read_mnist, "mnist"),
        url="https://storage.googleapis.com/cvdf-datasets/mnist",
        sha256={
            "train-images-idx3-ubyte.gz": (
                "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"
            ),
            "train-labels-idx1-ubyte.gz": (
                "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"
            ),
            "t10k-images-idx3-ubyte.gz": (
                "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"
            ),
            "t10k-labels-idx1-ubyte.gz": (
                "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"
            ),
        },
    ),
    "fashion-mnist": Published(
        description="70,000 pictures of clothing in 10 classes, 28×28 grey",
        model="mlp",
        read=partial(read_mnist, "fashion-mnist"),
        url="https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
        sha256={
            "train-images-idx3-ubyte.gz": (
                "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84"
            ),
            "train-labels-idx1-ubyte.gz": (
                "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845"
            ),
            "t10k-images-idx3-ubyte.gz": (
                "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073"
            ),
            "t10k-labels-idx1-ubyte.gz": (
                "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5"
            ),
        },
    ),
    "cifar-10": Published(
        description="60,000 photographs in 10 classes, 32×32 colour",
        model="cnn",
        read=CIFAR_10.read,
        url="https://www.cs.toronto.edu/~kriz",
        sha256={
            "cifar-10-binary.tar.gz": (
                "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
            ),
        },
    ),
    "cifar-100": Published(
        description="60,000 photographs in 100 classes, 32×32 colour",
        model="cnn",
        read=CIFAR_100.read,
        url="https://www.cs.toronto.edu/~kriz",
        sha256={
            "cifar-100-binary.tar.gz": (
                "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"
            ),
        },
    ),
}


def load(name: str, path: str | os.PathLike[str] | None = None) -> Splits:
    """Load a data set as standardised float32 NCHW images and int64 labels.

    `path` is a folder with the files or their archive in it or a few levels below, or the tar or
    zip archive itself. Without one, the official files are downloaded once into the user's cache.
    """
    if name not in DATASETS:
        raise unknown_name("data set", name, DATASETS)
    entry = DATASETS[name]
    if isinstance(entry, Bundled):
        if path is not None:
            raise InputError(f"The data set {name!r} is built in, so it is not read from {path}.")
        return entry.read()
    if path is None:
        from fewsync.data.download import download  # Imports pooch and Rich.

        return entry.read(download(name, entry.url, entry.sha256))
    # Unlike Path.expanduser, this leaves an unknown ~user for the error below.
    root = Path(os.path.expanduser(path))  # noqa: PTH111
    if not root.exists():
        raise InputError(f"Cannot read {name} from {root}: there is no such folder or archive.")
    return entry.read(root)
