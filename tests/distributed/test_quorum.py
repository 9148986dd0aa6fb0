"""Whose model the sites of a quorum go on from."""

import random

import pytest

from fewsync.distributed.quorum import History, Report, leader_of, members_of


def site(steps, *branches, run="1", running=True):
    """`branches` follow the first, "a", as pairs of a name and the step at which it began."""
    history = History(run, [("a", 0), *branches])
    return Report(history, steps, f"{history}{steps}", "", is_running=running)


NEW = Report(History(), 0, "new", "")


@pytest.mark.parametrize(
    ("leader", "others"),
    [
        (site(20, run="2"), [site(20, run="2"), site(500)]),
        (site(20, run="2"), [site(500)]),
        (site(20), [site(500, run="2", running=False)] * 2),
        (site(30, ("b", 10)), [site(30, ("b", 10)), site(500, ("c", 10))]),
        (site(500, ("b", 10)), [site(10)] * 5),
        (site(40, ("b", 10)), [site(30, ("c", 10))]),
        (site(20), [NEW] * 5),
        (site(20, running=False), [NEW]),
        (NEW._replace(has_work=True), [NEW, site(500, running=False)]),
    ],
    ids=[
        "a stale run",
        "a stale run against one site",
        "another run's checkpoints",
        "a site that was cut off",
        "sites that were idle",
        "the longer of two branches",
        "late sites",
        "a checkpoint",
        "a checkpoint that is outnumbered",
    ],
)
def test_the_leader_keeps_the_work_of_most_sites(leader, others):
    for name in ("", "last"):
        sites = {name: leader} | {str(i): each for i, each in enumerate(others)}
        assert sites[leader_of(sites)] == leader


def test_a_site_of_another_run_is_left_out_and_a_new_one_is_let_in():
    sites = {"a": site(20), "b": site(500, run="2"), "c": NEW, "d": site(10)}
    assert members_of(sites, "a") == ["a", "c", "d"]


@pytest.mark.parametrize("seed", range(5))
def test_following_is_being_a_descendant_in_the_tree_of_syncs(seed):
    rng = random.Random(seed)
    reports, ancestors, tips = [site(0)], [{0}], {0}
    for number in range(1, 25):
        parent = rng.randrange(number)
        before = reports[parent]
        # Only the end of a branch can grow. Any other model begins a new branch.
        grows = parent in tips and rng.random() < 0.7
        branch = before.history.branches[-1][0] if grows else str(number)
        tips = tips - ({parent} if grows else set()) | {number}
        history = before.history.extended(branch, before.steps, 0)
        reports.append(before._replace(history=history, steps=before.steps + rng.randint(1, 3)))
        ancestors.append(ancestors[parent] | {number})
    for report, expected in zip(reports, ancestors, strict=True):
        assert {i for i, other in enumerate(reports) if report.follows(other)} == expected


def test_a_site_that_idled_through_many_changes_is_still_an_ancestor():
    history = site(0).history
    for steps in range(10, 100):
        history = history.extended(str(steps), steps, 0)
    assert site(100)._replace(history=history).follows(site(10))
