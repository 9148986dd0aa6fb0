"""Three small hospitals, and a study of them that runs in one process, with no network."""

from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file

from fewsync.deployment import server
from fewsync.deployment.messages import Content
from fewsync.deployment.site import Site
from fewsync.deployment.study import Study
from tests.command import fewsync

SITES = "cork", "oslo", "york"
SETTINGS = "--target ill --model linear --rounds 4 --set batch_size=16 --set engine=loop"


def write_hospitals():
    """Only york has the ward "east", so the sites would encode to different features alone."""
    rng = np.random.default_rng(0)
    Path("data").mkdir()
    for number, site in enumerate(SITES):
        rows = 60 + 25 * number
        age, dose = rng.normal(50 + 9 * number, 8, rows), rng.gamma(2, 3, rows)
        table = {
            "age": age.round(1),
            "dose": dose.round(2),
            "ward": rng.choice(["north", "south", "east"][: 2 + (site == "york")], rows),
            "ill": np.where(age + 2 * dose + rng.normal(0, 8, rows) > 70, "yes", "no"),
        }
        pd.DataFrame(table).to_csv(f"data/{site}.csv", index=False)


def deploy(settings, out="study", port=1, code=0):
    line = f"deploy --sites york,cork,oslo --address 127.0.0.1:{port} --out {out} {settings}"
    return fewsync(line, code)


def assert_close_weights(one, other, tolerance=1e-5):
    found, expected = (load_file(f"{folder}/model.safetensors") for folder in (one, other))
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


class Killed(BaseException):
    pass


class DirectLink:
    """Takes the place of the SuperLink. `crashes(who)` says whether to kill someone just now."""

    def __init__(self, stack, study, files, crashes):
        self._stack, self._study, self._files, self._crashes = stack, study, files, crashes
        self.sites, self.replies, self.said = {}, [], []

    def _site(self, name):
        if name not in self.sites:
            study = Study.read(Path(self._study, name), {}, is_site=True)
            data = self._files.format(name)
            self.sites[name] = Site(study, data, 5, self.said.append, self._stack)
        return self.sites[name]

    def ask(self, requests, patience=None, needs_all=True):
        replies = {}
        for name, request in requests.items():
            while True:
                reply = self._site(name).answer(Content.from_record(request.to_record()))
                self.replies.append((name, reply))
                if not self._crashes(name):
                    break
                del self.sites[name]
            replies[name] = Content.from_record(reply.to_record())
            if self._crashes("server"):
                for site in self.sites.values():
                    site.is_greeted = False
                raise Killed
        return replies


@contextmanager
def linked(study="study", files="data/{}.csv", crashes=lambda who: False):
    with ExitStack() as stack:
        link = DirectLink(stack, study, files, crashes)
        with patch.object(server, "superlink", lambda *_: nullcontext(link)):
            yield link


def run_study(study="study", out="real", code=0, **options):
    """Serves until the study ends, and returns the link and what the server printed last."""
    with linked(study, **options) as link:
        while True:
            try:
                return link, fewsync(f"serve {study}/server --out {out}", code)
            except Killed:
                pass
