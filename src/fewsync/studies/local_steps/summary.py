"""Summarises where local steps won, beside where the bounds say that they should win."""

from collections.abc import Sequence

import pandas as pd

from fewsync.studies.local_steps.contest import Budget, Contest
from fewsync.studies.output import text_table

_MARGIN = 1.25
"""Errors within this factor count as a tie, because rates are tuned only to within √2."""


def rows_of(table: pd.DataFrame, contest: Contest, **values: object) -> pd.DataFrame:
    wanted = {"problem": contest.name, "optimizer": contest.optimizer} | values
    return table[(table[list(wanted)] == pd.Series(wanted)).all(axis=1)]


def leads(rows: pd.DataFrame, column: str) -> pd.DataFrame:
    """Returns the ratio of the baseline's `column` to that of local steps.

    The result has a row for each σ and a column for each K.
    """
    sides = rows.pivot_table(column, "sigma", ["method", "K"])
    return pd.DataFrame(sides["minibatch"] / sides["local"])


def summarise(
    table: pd.DataFrame,
    drift: pd.DataFrame,
    contests: Sequence[Contest],
    middle: Budget,
    quantile: float,
) -> str:
    rows, notes = [], []
    for contest in contests:
        for measure in contest.measures:
            found = rows_of(table, contest, measure=measure, M=middle.M, R=middle.R)
            lead, favoured = leads(found, "high_quantile"), leads(found, "bound") > 1
            row = {"problem": contest.name, "optimizer": contest.optimizer, "measure": measure}
            for heading, cells in (("bounds favour local", favoured), ("elsewhere", ~favoured)):
                ratios = lead.to_numpy()[cells.to_numpy()]
                wins, losses = (ratios > _MARGIN).sum(), (ratios < 1 / _MARGIN).sum()
                row[heading] = f"{wins}/{len(ratios) - wins - losses}/{losses}"
            rows.append(row)
            if contest.problem.tau and measure == contest.measures[0]:
                by_k = ", ".join(f"{ratio:.3g} at K = {K}" for K, ratio in lead.iloc[0].items())
                notes.append(
                    f"Local Adam's lead should grow until K ≈ L/τ = "
                    f"{contest.problem.L / contest.problem.tau:g}. At σ = {lead.index[0]:g} it is:"
                    f"\n  {by_k}."
                )
    share = (drift["high_quantile"] / drift["predicted"]).max()
    return "\n".join(
        [
            text_table(pd.DataFrame(rows)),
            f"\nLocal wins/ties/losses over K and σ, at M = {middle.M} and R = {middle.R}, "
            f"by the {quantile:g} quantile.\nErrors within a factor of {_MARGIN} tie.",
            *notes,
            f"The workers' squared distance should stay of order lr²σ²K/λ². It reached {share:.2g} "
            "times that.",
        ]
    )
