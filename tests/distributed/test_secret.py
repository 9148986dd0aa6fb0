"""The secret of a run with a lighthouse. `test_joining.py` has whole sites."""

from types import SimpleNamespace

import pytest
import torch.distributed as dist

import fewsync
from fewsync.core.transport import Transport
from fewsync.distributed.quorum import History, Report, verified
from fewsync.distributed.secret import Secret, SignedStore

RIGHT, WRONG, UNSET = Secret("right"), Secret("wrong"), Secret("")


@pytest.mark.parametrize("text", [None, " \n"])
def test_it_is_required_unless_the_lighthouse_is_on_loopback(text, monkeypatch):
    monkeypatch.delenv("FEWSYNC_SECRET", raising=False)
    if text:
        monkeypatch.setenv("FEWSYNC_SECRET", text)
    for host in ("127.0.0.1", "localhost"):
        assert not Secret.for_lighthouse(host).is_set
    for host in ("10.78.0.4", "0.0.0.0"):  # They are only parsed.
        with pytest.raises(fewsync.InputError, match="FEWSYNC_SECRET"):
            Secret.for_lighthouse(host)


def test_a_line_break_from_a_file_is_no_part_of_it(monkeypatch):
    monkeypatch.setenv("FEWSYNC_SECRET", "right\r\n")
    assert Secret.for_lighthouse("10.78.0.4").sign("a") == RIGHT.sign("a") != WRONG.sign("a")


def participant(name, secret, store="10.78.0.1:1", **changes):
    data = Report(History(), 0, "", "", store).signed(name, secret)
    return SimpleNamespace(replica_id=name, data=data | changes)


def test_only_reports_that_were_signed_as_they_stand_count():
    renamed = participant("a", RIGHT)
    renamed.replica_id = "renamed"
    others = [participant("b", WRONG), participant("c", WRONG), participant("d", WRONG), renamed]
    others += [participant("e", RIGHT, report="[]"), SimpleNamespace(replica_id="f", data=None)]
    reports, strangers = verified([participant("a", RIGHT), *others], RIGHT)
    assert (list(reports), strangers) == (["a"], 3)


def test_without_a_secret_only_sites_on_loopback_count():
    sites = [participant("near", UNSET, "127.0.0.1:1"), participant("far", UNSET)]
    assert list(verified(sites, UNSET)[0]) == ["near"]


def test_an_address_is_taken_only_with_its_signature():
    store = dist.HashStore()
    SignedStore(store, "group", RIGHT).set("0", b"here")
    assert SignedStore(store, "group", RIGHT).get("0") == b"here"
    SignedStore(store, "group", WRONG).set("0", b"elsewhere")
    with pytest.raises(fewsync.SyncError, match="not signed"):
        SignedStore(store, "group", RIGHT).get("0")


def test_each_connection_needs_the_answer_to_a_new_challenge(two_ranks):
    def work(rank):
        transport, answers = Transport(dist.group.WORLD, 60), []

        class Remembers(Secret):
            def sign(self, *parts):
                answers.append(super().sign(*parts))
                return answers[-1]

        for _ in range(2):
            Remembers("right").prove(transport, "group")
        assert len(set(answers)) == 4
        with pytest.raises(fewsync.SyncError, match=f"rank {1 - rank} could not prove"):
            (RIGHT, WRONG)[rank].prove(transport, "group")

    two_ranks(work)
