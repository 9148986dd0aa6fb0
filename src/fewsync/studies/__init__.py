"""Numerical tests of the claims of two papers, and functions that evaluate convergence bounds.

The papers are Hou et al. (CVPR 2026), on FedAdamom, and Cheng and Glasgow (arXiv 2409.13155), on
local steps. The studies run the library's own algorithms.
"""

from fewsync.studies.bounds import Bound, convex_bound, strongly_convex_bound, weakly_convex_bound
from fewsync.studies.displacement import saddle
from fewsync.studies.escape_time import escape
from fewsync.studies.local_steps.study import local_vs_minibatch
from fewsync.studies.output import Study
from fewsync.studies.tails import heavy_tails

__all__ = [
    "Bound",
    "Study",
    "convex_bound",
    "escape",
    "heavy_tails",
    "local_vs_minibatch",
    "saddle",
    "strongly_convex_bound",
    "weakly_convex_bound",
]
