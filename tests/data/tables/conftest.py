import numpy as np
import pandas as pd
import pytest
import torch

from fewsync.data import read


@pytest.fixture
def frame():
    """40 rows of a small clinical table. In a CSV file, row `i` is on line `i + 2`."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "site": rng.choice(["Cork", "Zürich", "Oslo"], 40),
            "age": rng.integers(20, 90, 40),
            "cost": rng.uniform(-500, 9000, 40).round(2),
            "pain": rng.choice(["dull", "sharp", "sharp, brief"], 40),
            "dose": rng.uniform(0, 5, 40).round(1),
            "ill": rng.choice(["no", "yes"], 40),
        }
    )
    table.loc[[3, 11, 17], ["pain", "dose"]] = None
    return table


@pytest.fixture
def read_text(tmp_path):
    def write_and_read(text, target="ill", **options):
        path = tmp_path / "table.csv"
        path.write_bytes(text.encode())
        return read(path, target=target, **options)

    return write_and_read


@pytest.fixture
def assert_same():
    def check(actual, expected):
        torch.testing.assert_close(actual.train, expected.train, rtol=0, atol=0)
        torch.testing.assert_close(actual.test, expected.test, rtol=0, atol=0)
        assert actual.class_names == expected.class_names
        np.testing.assert_equal(actual.owners, expected.owners)

    return check
