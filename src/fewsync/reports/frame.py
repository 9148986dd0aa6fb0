"""Collects a comparison's final scores in a DataFrame."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fewsync.reports.history import SCORES
from fewsync.reports.runs import StoredRun, read_run


def _final(run: StoredRun, key: str) -> float:
    rounds, values = run.history.scores.get(key) or (np.empty(0), np.empty(0))
    values = values[rounds <= run.best_round]
    return math.nan if run.diverged or not len(values) else float(values[-1])


def score_frame(rows: Iterable[tuple[str, Mapping[str, Any], Sequence[Path]]]) -> pd.DataFrame:
    """Returns a row of final scores for each (label, setting, run folders) triple in `rows`."""
    records = []
    for label, setting, folders in rows:
        runs = list(map(read_run, folders))
        # pandas would take None for a missing value, and leave it out of groups.
        record = {"method": label} | {k: "none" if v is None else v for k, v in setting.items()}
        for key in dict.fromkeys([*SCORES, *(key for run in runs for key in run.history.metrics)]):
            if any(len(run.history.scores.get(key, [()])[0]) for run in runs):
                values = pd.Series([_final(run, key) for run in runs])
                record |= {key: values.mean(skipna=False), f"{key}_std": values.std(skipna=False)}
        records.append(record | {"seeds": len(runs), "diverged": sum(r.diverged for r in runs)})
    return pd.DataFrame(records)
