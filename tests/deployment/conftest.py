from importlib.util import find_spec

import pytest

collect_ignore_glob = [] if find_spec("flwr") else ["test_*.py"]


@pytest.fixture(autouse=True)
def in_a_folder_with_data(tmp_path, monkeypatch):
    from tests.deployment.support import write_hospitals

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # The path is restored afterwards, whatever is added.
    write_hospitals()
