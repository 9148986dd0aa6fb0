import gc
import multiprocessing
import os
from pathlib import Path

import pytest

from tests.startup import sitecustomize

# Servers and ranks stay on loopback, and nothing phones home.
os.environ |= {
    "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", "lo"),
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "HF_HUB_OFFLINE": "1",
}
# Test processes share the cores, on which OpenMP's idle threads would spin. torch reads it once.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(sitecustomize.__file__).parent), os.environ.get("PYTHONPATH")])
)

# Child processes fork from a server that has paid for these imports once.
multiprocessing.set_forkserver_preload(
    [
        *("torch", "torch._dynamo", "fewsync._api", "pytest", "dp_accounting"),
        *("transformers.trainer", "fewsync.deployment.server", "fewsync.deployment.site"),
    ]
)


@pytest.fixture(scope="module", autouse=True)
def lasting_objects_frozen():
    """Spares the garbage collector the modules and kernels that earlier files have loaded."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Each session starts with an empty cache. Its workers share one, and compile a kernel once."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    os.environ["FEWSYNC_CACHE"] = str(folder / "cache")


@pytest.fixture(scope="session", autouse=True)
def blank_pdfs():
    """Embedding fonts would multiply the time of every report. Tests of PDFs undo this."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fewsync.reports.figures.save_pdf", lambda figure, target: None)
        yield


@pytest.fixture(autouse=True)
def blank_figures(request, monkeypatch):
    """Drawing is most of a report's time, so only tests marked `draws` turn figures into pixels."""
    if not request.node.get_closest_marker("draws"):
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **options: None)


@pytest.fixture(autouse=True)
def engines_as_named(request, monkeypatch):
    """A fallback gives right numbers, and so would hide a broken engine from every other assertion.

    A test fails if a run ends up on another engine than the one it named, or if an engine
    disagrees with the loop, unless it is marked `falls_back`. A crash of the compiler always fails.
    """
    from fewsync.engines.choice import Chooser
    from fewsync.engines.trial import Mismatch

    announce, is_allowed = Chooser._announce, request.node.get_closest_marker("falls_back")

    def strictly(chooser, name, job):
        announce(chooser, name, job)
        for engine, reason in chooser._refused.items():
            is_unexpected = engine == chooser._asked or isinstance(reason, Mismatch)
            if "the compiler fails" in str(reason) or (is_unexpected and not is_allowed):
                pytest.fail(f"{name} ran in the place of {engine}: {reason}")

    monkeypatch.setattr(Chooser, "_announce", strictly)


def _ranks_fixture(size):
    @pytest.fixture(scope="session")
    def ranks():
        from tests.ranks import Ranks  # It imports torch, so not before the setting above.

        processes = Ranks(size)
        yield processes
        processes.close()

    return ranks


two_ranks, four_ranks = _ranks_fixture(2), _ranks_fixture(4)
