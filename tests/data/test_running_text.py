import pytest
import torch

from fewsync.core.errors import InputError
from fewsync.data import read
from fewsync.models import build

VERSE = "Où sont les neiges d'antan?\n" * 30


def test_training_and_test_cover_disjoint_positions(tmp_path):
    # No character repeats, so each token is its own position.
    text = "".join(map(chr, range(0x4E00, 0x4E00 + 1000)))
    (tmp_path / "book.txt").write_text(text, encoding="utf-8")
    splits = read(tmp_path / "book.txt", test_share=0.25)
    assert "".join(splits.class_names) == text
    for (inputs, targets), positions in [
        (splits.train, range(750)),
        (splits.test, range(750, 1000)),
    ]:
        rows = torch.cat([inputs, targets[:, None]], 1)
        assert rows.diff().eq(1).all()
        assert rows.unique().tolist() == list(positions)
    assert build(splits.model, [80], splits.classes)(splits.test[0][:2]).shape == (2, 1000)


def test_a_byte_order_mark_and_windows_line_ends_change_nothing(tmp_path):
    (tmp_path / "clean.txt").write_bytes(VERSE.encode())
    (tmp_path / "SAVED.TXT").write_bytes(VERSE.replace("\n", "\r\n").encode("utf-8-sig"))
    clean, saved = read(tmp_path / "clean.txt"), read(tmp_path / "SAVED.TXT")
    assert saved.class_names == clean.class_names
    assert torch.equal(saved.train[0], clean.train[0])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (VERSE.encode("latin-1"), "not UTF-8"),
        (VERSE.encode("utf-16"), "not UTF-8"),
        (VERSE[:300].encode(), "too short.* 240 and 60"),
        (b"", "too short"),
        (b"a" * 999, "different characters, not 1"),
    ],
    ids=["Latin-1", "UTF-16", "short", "empty", "monotonous"],
)
def test_unusable_text_is_explained(tmp_path, content, message):
    (tmp_path / "book.txt").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "book.txt")


def test_the_real_tiny_shakespeare(real_data):
    splits = read(real_data / "tinyshakespeare.txt")
    assert splits.classes == 65
    assert "".join(splits.class_names[n] for n in splits.train[0][0, :14]) == "First Citizen:"
    assert 9_000 < len(splits.test[1]) <= 10_000
