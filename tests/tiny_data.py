"""Small synthetic data sets, in the layouts that the real ones have."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

USERS = [f"user{n}" for n in range(6)]
LINE = "To be, or not to be: that is the question. "


def write_tiny(name, folder):
    """Write a copy of `name` into `folder`, and return the path that `data.load` takes.

    It has 60 training examples (CIFAR: 100) and, where clients are natural, 6 of those.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    _WRITERS[name](folder, np.random.default_rng(0))
    return folder


def write_leaf_file(path, users, /, **fields):
    """`users` maps each name to `(x, y)`."""
    content = {
        "users": list(users),
        "num_samples": [len(y) for _, y in users.values()],
        "user_data": {user: {"x": x, "y": y} for user, (x, y) in users.items()},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content | fields))


def write_picture(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def _noise(rng, *shape):
    return rng.integers(256, size=shape, dtype=np.uint8)


def _write_cifar(folder, rng, sizes, classes):
    for batch, size in sizes.items():
        labels = [rng.integers(count, size=size, dtype=np.uint8) for count in classes]
        records = np.column_stack([*labels, _noise(rng, size, 3072)])
        (folder / f"{batch}.bin").write_bytes(records.tobytes())


def _cifar_10(folder, rng):
    sizes = {f"data_batch_{n}": 20 for n in range(1, 6)} | {"test_batch": 10}
    _write_cifar(folder, rng, sizes, classes=[10])


def _cifar_100(folder, rng):
    _write_cifar(folder, rng, {"train": 100, "test": 10}, classes=[20, 100])


def _tiny_imagenet(folder, rng):
    ids = ["n03", "n01", "n02"]
    for wnid in ids:
        for n in range(20):
            write_picture(folder / f"train/{wnid}/images/{wnid}_{n}.JPEG", _noise(rng, 64, 64, 3))
        write_picture(folder / f"val/images/val_{wnid}.JPEG", _noise(rng, 64, 64, 3))
    (folder / "wnids.txt").write_text("\n".join(ids))
    annotations = (f"val_{wnid}.JPEG\t{wnid}\t0\t0\t63\t63\n" for wnid in ids)
    (folder / "val/val_annotations.txt").write_text("".join(annotations))


def _write_leaf(folder, examples):
    for split, size in [("train", 10), ("test", 2)]:
        users = {user: examples(f"{split}_{user}", size) for user in USERS}
        write_leaf_file(folder / split / "all_data.json", users)


def _femnist(folder, rng):
    def examples(_, size):
        return (_noise(rng, size, 784) / 255).round(4).tolist(), rng.choice(62, size).tolist()

    _write_leaf(folder, examples)


def _celeba(folder, rng):
    def examples(prefix, size):
        names = [f"{prefix}_{n}.jpg" for n in range(size)]
        for name in names:
            write_picture(folder / "raw/img_align_celeba" / name, _noise(rng, 22, 18, 3))
        return names, [float(n % 2) for n in range(size)]

    _write_leaf(folder, examples)


def _shakespeare(folder, rng):
    def examples(_, size):
        text, starts = LINE * 3, rng.choice(len(LINE), size)
        return [text[i : i + 80] for i in starts], [text[i + 80] for i in starts]

    _write_leaf(folder, examples)


_WRITERS = {
    "cifar-10": _cifar_10,
    "cifar-100": _cifar_100,
    "tiny-imagenet": _tiny_imagenet,
    "femnist": _femnist,
    "celeba": _celeba,
    "shakespeare": _shakespeare,
}
