"""The catalogue of named data sets, and `load`, which reads them."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from fewsync.core.errors import InputError, unknown_name
from fewsync.data.files import existing
from fewsync.data.options import ReadOptions
from fewsync.data.preprocessing.pipeline import preprocess
from fewsync.data.published.cifar import CIFAR_10, CIFAR_100
from fewsync.data.published.image_arrays import read_digits
from fewsync.data.published.leaf_sets import read_celeba, read_femnist, read_shakespeare
from fewsync.data.published.mnist import read_mnist
from fewsync.data.published.tiny_imagenet import read_tiny_imagenet
from fewsync.data.raw import RawData
from fewsync.data.splits import Splits


@dataclass(frozen=True)
class Bundled:
    """A data set that is installed with the package's dependencies."""

    description: str
    model: str
    read: Callable[[], RawData]


@dataclass(frozen=True)
class Published:
    """A data set that is read from the user's copy, or else downloaded from `url`."""

    description: str
    model: str
    read: Callable[[Path], RawData]
    url: str
    sha256: Mapping[str, str]
    """The checksum of each file to download from under `url`, by file name."""


@dataclass(frozen=True)
class Federated:
    """A data set with natural clients. It has no download, since LEAF publishes only scripts."""

    description: str
    model: str
    read: Callable[[Path, ReadOptions], RawData]


DATASETS: Mapping[str, Bundled | Published | Federated] = {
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
        description="70,000 images of clothing in 10 classes, 28×28 grey",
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
    "tiny-imagenet": Published(
        description="110,000 photographs in 200 classes, 64×64 colour",
        model="resnet18",
        read=read_tiny_imagenet,
        url="http://cs231n.stanford.edu",
        sha256={
            "tiny-imagenet-200.zip": (
                "6198c8ae015e2b3e007c7841da39ec069199b9aa3bfa943a462022fe5e43c821"
            ),
        },
    ),
    "femnist": Federated(
        description="Handwritten digits and letters, 28×28 grey, by writer; needs LEAF's files",
        model="femnist-cnn",
        read=read_femnist,
    ),
    "celeba": Federated(
        description="Faces that smile or not, 84×84 colour, by person; needs LEAF's files",
        model="celeba-cnn",
        read=read_celeba,
    ),
    "shakespeare": Federated(
        description="The next character of a play, by role; needs LEAF's files",
        model="lstm",
        read=read_shakespeare,
    ),
}
"""The data sets that `load` accepts, by name. Each has a `description` and a default `model`."""


def load(
    name: str, path: str | os.PathLike[str] | None = None, *, max_clients: int | None = None
) -> Splits:
    """Loads a published data set by name, and returns its training and test sets.

    `DATASETS` lists the names, with each data set's `description` and default `model`. If you give
    the `path` of your own copy, the copy must hold these files:

    - `mnist` and `fashion-mnist` need `{train,t10k}-{images-idx3,labels-idx1}-ubyte`, gzipped or
      not. The spelling `train-images.idx3-ubyte` also works. The two data sets use the same file
      names, so they are told apart by the names of the folders below `path`, such as `MNIST/raw`.
      Files directly in `path` are assumed to be the data set that you named.
    - `cifar-10` needs `data_batch_1` to `data_batch_5` and `test_batch`, and `cifar-100` needs
      `train` and `test`. In the binary versions, these names end in `.bin`. The pickled versions
      are read by an unpickler that builds only plain containers and integer arrays.
    - `tiny-imagenet` needs `wnids.txt`, `train/` and `val/`. The images in `val/` may be in one
      folder or in a folder for each class. They are the test set, since `test/` has no labels.
      Classes are numbered in the sorted order of their ids.
    - `femnist`, `celeba` and `shakespeare` need the `train/*.json` and `test/*.json` files that the
      LEAF benchmark's scripts write. CelebA also needs its images below `raw/`. If a file's `users`
      or `num_samples` disagree with its `user_data`, then `user_data` is used.

    In Shakespeare, a character outside LEAF's 80 symbols is read as a space, and an example whose
    target is such a character is left out. If the text was split by sample, test windows overlap
    training windows, which inflates test scores. To detect this, the halves of each client's first,
    middle and last test window are looked up in its training windows. The result's `notes` count
    the replaced characters, the dropped examples and the clients with an overlap.

    Args:
        name: The name must be a key of `DATASETS`, such as "mnist".
        path: This is a folder or a tar or zip archive, which is read without being extracted. A
            folder is searched up to three levels down, for the files or for an archive named after
            the data set. Without a path, the official files are downloaded once and their SHA-256
            is checked. LEAF's data sets always need the path of their folder.
        max_clients: At most this many of the natural clients with training examples are kept, along
            with the same share of any clients that have only test examples. Natural clients are
            those that the data set itself defines, such as FEMNIST's writers. Every run gets the
            same sample, and only the sample's images are decoded.

    Examples:
        >>> import fewsync
        >>> len(fewsync.data.load("digits").test[0])
        360
    """
    return read_named(name, path, ReadOptions(max_clients=max_clients))


def read_named(name: str, path: str | os.PathLike[str] | None, options: ReadOptions) -> Splits:
    """Does the work of `load`, with the options given as a `ReadOptions`."""
    if name not in DATASETS:
        raise unknown_name("data set", name, DATASETS)
    raw = _read(name, path, options)
    splits = replace(preprocess(raw, options), model=DATASETS[name].model)
    # MNIST, CIFAR and the digits are the same for everyone, so they need no notes.
    return splits if raw.notes or raw.clients else replace(splits, notes=())


def _read(name: str, path: str | os.PathLike[str] | None, options: ReadOptions) -> RawData:
    entry = DATASETS[name]
    if isinstance(entry, Federated):
        if path is None:
            raise InputError(
                f"{name} cannot be downloaded. Make it with LEAF's scripts (Caldas et al. 2018), "
                "and give the folder that holds train/ and test/ with --data (in Python, `path`)."
            )
        return entry.read(existing(path), options)
    options.refuse("max_clients", because=f"{name} has no natural clients")
    if isinstance(entry, Bundled):
        if path is not None:
            raise InputError(f"The data set {name!r} is built in, so it is not read from {path}.")
        return entry.read()
    if path is None:
        from fewsync.data.published.download import download  # Imports pooch.

        return entry.read(download(name, entry.url, entry.sha256))
    return entry.read(existing(path))
