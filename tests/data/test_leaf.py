import json
import shutil

import numpy as np
import pytest
import torch

from fewsync.core.errors import InputError
from fewsync.data import cache, load, natural, read
from tests.tiny_data import write_leaf_file, write_picture, write_tiny


def digits(*levels):
    """Images of one grey each, whose labels are their grey levels."""
    return [[level / 255] * 784 for level in levels], [float(level) for level in levels]


def by_client(splits, part):
    targets, owners = getattr(splits, part)[1], getattr(splits.owners, part)
    return {splits.owners.names[n]: targets[owners == n].tolist() for n in np.unique(owners)}


def spelt(splits, tokens):
    return "".join(splits.class_names[token] for token in tokens)


def test_only_the_data_itself_is_trusted(tmp_path):
    write_leaf_file(tmp_path / "train/1.json", {"b": digits(1, 2), "empty": digits()})
    write_leaf_file(tmp_path / "train/2.json", {"c": digits(3), "b": digits(4)}, users=["ghost"])
    write_leaf_file(
        tmp_path / "test/1.json", {"a": digits(5), "c": digits(6)}, num_samples=[80, 80]
    )
    (tmp_path / "train/._1.json").write_bytes(b"\0")
    splits = load("femnist", tmp_path)
    assert by_client(splits, "train") == {"b": [1, 2, 4], "c": [3]}
    assert by_client(splits, "test") == {"a": [5], "c": [6]}
    # Clients that train come first, so that the natural partition's client n has name n.
    assert splits.owners.names == ("b", "c", "a")
    for inputs, targets in (splits.train, splits.test):
        expected = (targets - 2.5) / np.std([1, 2, 3, 4])
        torch.testing.assert_close(inputs[:, 0, 5, 5], expected)


def test_a_sample_of_clients_is_fixed_and_grows_by_inclusion(tmp_path):
    users = {f"u{n:02}": digits(n, n) for n in range(30)}
    write_leaf_file(tmp_path / "train/1.json", users)
    write_leaf_file(tmp_path / "test/1.json", users)
    few, again, more, every = (load("femnist", tmp_path, max_clients=n) for n in (4, 4, 9, 99))
    assert few.owners.names == again.owners.names != every.owners.names[:4]
    assert set(few.owners.names) < set(more.owners.names)
    assert [len(s.owners.names) for s in (few, more, every)] == [4, 9, 30]
    expected = {name: users[name][1] for name in few.owners.names}
    assert by_client(few, "train") == by_client(few, "test") == expected


def test_users_that_only_test_are_sampled_in_proportion(tmp_path):
    write_leaf_file(tmp_path / "train/1.json", {f"a{n}": digits(n) for n in range(20)})
    write_leaf_file(tmp_path / "test/1.json", {f"b{n}": digits(n) for n in range(10)})
    splits = load("femnist", tmp_path, max_clients=4)
    assert (len(by_client(splits, "train")), len(by_client(splits, "test"))) == (4, 2)


def test_a_checkout_of_leaf_gives_each_data_set_its_own_files(tmp_path):
    for name in ("femnist", "celeba", "shakespeare"):
        write_tiny(name, tmp_path / "data" / name / "data")
    assert [load(name, tmp_path).classes for name in ("femnist", "shakespeare")] == [62, 80]
    assert read(tmp_path / "data/celeba").train[0].shape == (60, 3, 22, 18)


def test_characters_outside_the_80_symbols_follow_the_stated_rule(tmp_path):
    write_leaf_file(tmp_path / "train/1.json", {"a": (["café", "abcd", "\n[}z"], ["!", "€", "}"])})
    write_leaf_file(tmp_path / "test/1.json", {"a": (["a😀b*"], ["\n"])})
    splits = load("shakespeare", tmp_path)
    assert [spelt(splits, row) for row in splits.train[0]] == ["caf ", "\n[}z"]
    assert splits.train[1].tolist() == [2, 79]
    assert spelt(splits, splits.test[0][0]) == "a b "
    assert "3 in windows are read as spaces" in splits.notes[0]
    own = read(tmp_path)
    assert (spelt(own, own.train[0][0]), spelt(own, own.train[1])) == ("café", "!€}")


def test_celeba_pairs_pictures_with_labels_and_stays_within_its_folder(tmp_path):
    for name, level in [("dark.png", 10), ("light.png", 200)]:
        write_picture(tmp_path / "raw/img_align_celeba" / name, np.full((9, 7, 3), level, np.uint8))
    write_leaf_file(tmp_path / "train/1.json", {"a": (["light.png", "dark.png"], [1.0, 0.0])})
    write_leaf_file(tmp_path / "test/1.json", {"a": (["dark.png"], [0.0])})
    inputs, targets = load("celeba", tmp_path).train
    assert (inputs[:, 0, 0, 0].tolist(), targets.tolist()) == ([200, 10], [1, 0])

    shutil.copy(tmp_path / "raw/img_align_celeba/dark.png", tmp_path)
    write_leaf_file(tmp_path / "test/1.json", {"a": (["../../dark.png"], [0.0])})
    with pytest.raises(InputError, match=r"'../../dark.png' is not in or below"):
        load("celeba", tmp_path)


def test_own_features_without_a_test_folder_are_held_out_by_client(tmp_path):
    users = {name: ([[n, 1] for n in range(10)], [n / 4 for n in range(10)]) for name in "ab"}
    write_leaf_file(tmp_path / "train/1.json", users)
    splits = read(tmp_path, test_share=0.3)
    assert (splits.classes, splits.model) == (None, "mlp")
    assert np.bincount(splits.owners.test).tolist() == [3, 3]
    torch.testing.assert_close(splits.test[0][:, :1], splits.test[1])


def user(x, y):
    return json.dumps({"user_data": {"a": {"x": x, "y": y}}})


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("femnist", user(*digits(1))[:-9], "bad.json: it is truncated or not JSON"),
        ("femnist", "[]", "bad.json: it has no 'user_data'"),
        ("femnist", "[" * 100_000, "bad.json: (maximum recursion|Stack overflow)"),
        ("femnist", '{"user_data": {"a": {"x": 1}}}', "'a' lacks the lists"),
        ("femnist", user(digits(1)[0], [1, 2]), "1 values of x but 2 of y"),
        ("femnist", user([[0], [0, 1]], [1, 2]), "rows of one length"),
        ("femnist", user([[255] * 784], [1]), "784 numbers from 0 to 1"),
        ("femnist", user(*digits(62)), "label 62, outside 0 to 61"),
        ("femnist", user(*digits(1.5)), "not whole numbers"),
        ("femnist", user(digits(1)[0], [None]), "not whole numbers"),
        ("femnist", user(digits(1)[0], ["a" * 999]), "past the limit of 255"),
        ("shakespeare", user(["short"], ["a"]), "another kind or size"),
        ("shakespeare", user(["ab", "abc"], ["a", "a"]), "from 2 to 3 characters"),
        ("shakespeare", user(["a" * 80], ["word"]), "must be one character"),
    ],
    ids=lambda value: value[:30],
)
def test_damage_is_named(tmp_path, name, content, cause):
    (write_tiny(name, tmp_path) / "test/bad.json").write_text(content)
    with pytest.raises(InputError, match=cause):
        load(name, tmp_path)


@pytest.mark.parametrize(
    ("name", "other"),
    [("femnist", "shakespeare"), ("celeba", "shakespeare"), ("shakespeare", "femnist")],
)
def test_another_data_set_is_refused(tmp_path, name, other):
    with pytest.raises(InputError, match=f"No {name} in"):
        load(name, tmp_path)
    with pytest.raises(InputError, match=f"is not {name}, whose inputs are"):
        load(name, write_tiny(other, tmp_path))


def test_the_real_femnist(real_data):
    splits = load("femnist", real_data)
    file = real_data / "leaf/femnist/train/all_data_0_niid_05_keep_0_train_9.json"
    name, written = next(iter(json.loads(file.read_text())["user_data"].items()))
    rows = natural(splits.owners.train)[splits.owners.names.index(name)]
    assert splits.train[1][rows].tolist() == written["y"]
    pixels = splits.train[0][rows].flatten(), np.ravel(written["x"])
    assert np.corrcoef(*pixels)[0, 1] == pytest.approx(1, abs=1e-9)


def test_the_real_shakespeare(real_data):
    splits = load("shakespeare", real_data)
    (file,) = (real_data / "leaf/shakespeare/test").iterdir()
    written = json.loads(file.read_text())
    assert len(splits.test[1]) == sum(written["num_samples"]) - 79 * len(written["users"])
    first = next(iter(written["user_data"].values()))
    assert spelt(splits, splits.test[0][0]) == first["x"][0]
    assert spelt(splits, splits.test[1]).startswith("".join(first["y"]))


@pytest.mark.parametrize(
    ("claims", "said"),
    [
        ({"num_samples": [2, 9]}, "train/1.json counts 9 examples for 'b', who has 1."),
        ({"num_samples": [3, 2]}, "counts 3 examples for 'a', who has 2 (and 1 more)."),
        ({"num_samples": [2]}, "has 1 num_samples for 2 users."),
        ({"users": ["a", "c"], "num_samples": [2, 1]}, "lists 'c', who has no user_data (and 1"),
        ({"users": ["b", "a"], "num_samples": [1, 2]}, None),
    ],
)
def test_wrong_counts_are_noted_also_from_the_cache(tmp_path, monkeypatch, claims, said):
    monkeypatch.setattr(cache, "MIN_SOURCE_BYTES", 0)
    write_leaf_file(tmp_path / "train/1.json", {"a": digits(1, 2), "b": digits(3)}, **claims)
    for splits in (read(tmp_path), read(tmp_path), load("femnist", tmp_path)):
        notes = [note for note in splits.notes if "num_samples" in note]
        assert [said in note for note in notes] == [True] * bool(said)


@pytest.mark.parametrize(
    ("train", "test", "overlap"),
    [
        (range(200), range(200, 250), True),
        (range(200), range(220, 400), True),
        (range(0, 400, 2), range(1, 400, 2), True),
        (range(200), (), True),  # Held out at random.
        (range(200), range(280, 400), False),
    ],
)
def test_windows_that_overlap_are_noted(tmp_path, train, test, overlap):
    text = "".join(np.random.default_rng(0).choice(list("abcdefgh "), 500))
    for folder, starts in {"train": train, "test": test}.items():
        if starts:
            role = [text[at : at + 80] for at in starts], [text[at + 80] for at in starts]
            write_leaf_file(tmp_path / folder / "1.json", {"role": role})
    for splits in (read(tmp_path), load("shakespeare", tmp_path)):
        assert ("overlap" in splits.notes[-1]) == overlap
