import multiprocessing
import os

import pytest

# Servers and ranks stay on loopback, and nothing phones home.
os.environ |= {
    "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", "lo"),
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "HF_HUB_OFFLINE": "1",
}
# Test processes share the cores, on which OpenMP's idle threads would spin. torch reads it once.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# Child processes fork from a server that has paid for these imports once.
multiprocessing.set_forkserver_preload(["torch", "torch._dynamo", "fewsync._api", "pytest"])


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["FEWSYNC_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def blank_pdfs():
    """Embedding fonts would multiply the time of every report. The test of PDFs undoes this."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fewsync.reports.pictures.save_pdf", lambda figure, target: None)
        yield


def _ranks_fixture(size):
    @pytest.fixture(scope="session")
    def ranks():
        from tests.ranks import Ranks  # It imports torch, so not before the setting above.

        processes = Ranks(size)
        yield processes
        processes.close()

    return ranks


two_ranks, four_ranks = _ranks_fixture(2), _ranks_fixture(4)
