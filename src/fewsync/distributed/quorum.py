"""The reports that the sites of a quorum exchange, and the choice of whose model they continue.

Every site sees the same reports, and so reaches the same decisions without a further message.
"""

import hmac
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from fewsync.distributed.secret import Secret

_MAX_BRANCHES = 16


class History(NamedTuple):
    """Which run a model belongs to, and which syncs led to it. Checkpoints keep it.

    Sites that are cut off from one another may each continue training, so a run's syncs form a
    tree. A branch is the sequence of syncs among one set of connected sites.
    """

    run: str = ""
    """The time of the run's first quorum. It is empty until a site has joined a run."""
    branches: Sequence[Sequence[Any]] = ()
    """The latest branches, each as its name and the run's step at which it began."""
    quorum: int = 0
    """The lighthouse's number for the last quorum. It rises by one when the sites change."""

    def extended(self, branch: str, steps: int, quorum: int) -> "History":
        branches = list(self.branches)
        if not branches or branches[-1][0] != branch:
            branches.append([branch, steps])
        return History(self.run or branch, branches[-_MAX_BRANCHES:], quorum)


UNNAMED_RUN = History("0", [["0", 0]])
"""The history of a checkpoint that has none, such as one that was saved without a lighthouse."""


class Report(NamedTuple):
    """What a site tells the others through the lighthouse. It is public, and holds no weights."""

    history: History
    steps: int
    version: str
    settings: str
    """A digest of each setting that the sites must agree on."""
    store: str = ""
    """The address of the site's key-value store."""
    group: str = ""
    """The branch whose connections the site still has open."""
    is_running: bool = False
    """Whether the site has synced since it started, and has not merely loaded a checkpoint."""
    had_company: bool = False
    has_work: bool = False
    batches: str = ""
    """A digest of the site's first batch, if another site might be taking the same batches."""
    request: str = ""
    """A random name for this request."""

    def signed(self, name: str, secret: "Secret") -> dict[str, str]:
        text = json.dumps(self)
        signature = secret.sign("report", name, text).hex()
        return {"report": text, "signature": signature, "key": secret.sign("key").hex()[:8]}

    def follows(self, other: "Report") -> bool:
        """Returns whether this site's model is the `other` site's, or was trained from it."""
        ours, theirs = self.history, other.history
        if (ours.run, self.settings) != (theirs.run, other.settings):
            return False
        if not ours.run:
            return True
        ends = [start for _, start in ours.branches[1:]] + [self.steps]
        last_steps = {name: end for (name, _), end in zip(ours.branches, ends, strict=True)}
        # A branch that is too old to be remembered can only be judged by its step.
        oldest = ours.branches[0][1] if len(ours.branches) == _MAX_BRANCHES else -1
        return bool(other.steps <= last_steps.get(theirs.branches[-1][0], oldest))


def verified(participants: Sequence[Any], secret: "Secret") -> tuple[dict[str, Report], int]:
    """Returns the reports that were signed with `secret`, by site, and a count of other sites.

    The count is the size of the largest group of sites that share a different secret.
    """
    reports, strangers = {}, Counter[str]()
    for site in participants:
        data = site.data if isinstance(site.data, dict) else {}
        expected = secret.sign("report", site.replica_id, data.get("report")).hex()
        if hmac.compare_digest(ascii(data.get("signature")), ascii(expected)):
            history, *rest = json.loads(data["report"])
            report = Report(History(*history), *rest)
            # Without a secret, accept only loopback sites, since the lighthouse may also listen on
            # other addresses.
            if secret.is_set or report.store.startswith(("127.", "::1:")):
                reports[site.replica_id] = report
        else:
            strangers[str(data.get("key"))] += 1
    return reports, max(strangers.values(), default=0)


def leader_of(sites: Mapping[str, Report]) -> str:
    """Returns the site whose model includes the most sites' work, counting running sites first.

    A higher step count only breaks a tie, since a stale site may have taken more steps. Between two
    runs that are otherwise equal, the one that began later wins.
    """

    def standing(name: str) -> tuple[Any, ...]:
        site = sites[name]
        kept = [other for other in sites.values() if site.follows(other)]
        running = sum(other.is_running for other in kept)
        alike = sum(other.version == site.version for other in kept)
        return running, len(kept), site.history.run, site.steps, site.has_work, alike, name

    return max(sites, key=standing)


def members_of(sites: Mapping[str, Report], leader: str) -> list[str]:
    """Returns the sites that may take part in the leader's run."""
    run, settings = sites[leader].history.run, sites[leader].settings
    members: dict[str, str] = {}
    for name in sorted(sites, key=lambda name: (name != leader, not sites[name].is_running, name)):
        site = sites[name]
        if site.settings == settings and site.history.run in ("", run):
            members.setdefault(site.batches or name, name)
    return sorted(members.values())
