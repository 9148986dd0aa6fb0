"""Presents what `fewsync landscape` measured: in words, in tables, and as files."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from scipy import stats

from fewsync.geometry.runs import TrainedRun
from fewsync.geometry.surfaces import Landscape
from fewsync.reports.figures import figure_files

_SHARPNESS = {
    "top_eigenvalue": "top eigenvalue",
    "trace": "trace",
    "normalised_trace": "normalised trace",
}
_SHOWN = {"loss": "training loss", **_SHARPNESS, "weight_norm": "weight norm"}
_SIGNIFICANCE = 0.05

_FIGURES = {
    "landscape-3d": Landscape.plot_3d,
    "landscape-contours": Landscape.plot_contours,
    "landscape-slice": Landscape.plot_slice,
}
_TABLES = ("landscape.csv", "sharpness.csv", "sharpness-by-method.csv")
FILES = (*(f"{name}.{kind}" for name in _FIGURES for kind in ("png", "pdf")), *_TABLES)


def summary(runs: pd.DataFrame) -> pd.DataFrame:
    """Returns a row for each method, with the mean and the standard deviation over its seeds."""
    methods = runs.groupby("method", sort=False)
    columns = {"seeds": methods.size()}
    for name in _SHOWN:
        columns |= {f"{name}_mean": methods[name].mean(), f"{name}_sd": methods[name].std()}
    return pd.DataFrame(columns).reset_index()


def table(runs: pd.DataFrame) -> str:
    methods = summary(runs).set_index("method").rename_axis(None)
    cells = {
        title: list(map(_spread, methods[f"{name}_mean"], methods[f"{name}_sd"]))
        for name, title in _SHOWN.items()
    }
    return methods[["seeds"]].assign(**cells).to_string(col_space=dict.fromkeys(cells, 16))


def _spread(mean: float, sd: float) -> str:
    return _rounded(mean, 3) + ("" if pd.isna(sd) else f" ± {_rounded(sd, 2)}")


def _rounded(value: float, digits: int) -> str:
    """Formats `value` to `digits` significant figures, with no exponent below a million."""
    return f"{float(f'{value:.{digits}g}'):g}"


def remarks(runs: pd.DataFrame, methods: Mapping[str, Sequence[TrainedRun]]) -> Iterator[str]:
    """Yields lines on how to read the table, and on whether the paper's prediction held."""
    sizes = " or ".join(f"{size:,}" for size in sorted(set(runs["examples"])))
    yield f"Measured on {sizes} training examples. Smaller is flatter; ± is the sd over seeds."
    if runs["data_set"].nunique() > 1:
        yield "The runs do not all share their data, so each data set has a sample of its own."
    if len(runs) > len(methods):
        yield "The figures show each method's lowest seed."
    yield (
        "The eigenvalue and the trace depend on the weights' scale; the normalised trace allows"
        " for it."
    )
    yield ""
    yield "Hou et al. predict that FedAdamom ends in a flatter minimum than other methods."
    ours = [name for name, seeds in methods.items() if seeds[0].config.algorithm == "fedadamom"]
    others = [name for name in methods if name not in ours]
    if not (ours and others):
        yield "To test that, give runs of fedadamom and of another algorithm."
        return
    yield f"Measured, with Welch's t-test over seeds at {_SIGNIFICANCE:.0%}:"
    for name in ours:
        for other in others:
            one, rival = (runs[runs["method"] == method] for method in (name, other))
            yield f"  {name} against {other}"
            for column, title in _SHARPNESS.items():
                yield f"    {title:<18}{verdict(one[column].tolist(), rival[column].tolist())}"


def verdict(values: Sequence[float], rivals: Sequence[float]) -> str:
    """Returns a phrase on whether `values` are flatter than `rivals`, by Welch's t-test."""
    mean, rival = (sum(group) / len(group) for group in (values, rivals))
    figures = f"{_rounded(mean, 3)} against {_rounded(rival, 3)}"
    if min(len(values), len(rivals)) < 2:
        return f"{figures}: one seed cannot tell"
    chance = stats.ttest_ind(values, rivals, equal_var=False).pvalue
    leaning = "flatter" if mean < rival else "sharper"
    finding = leaning if chance < _SIGNIFICANCE else "no clear difference"
    return f"{figures}: {finding} (p = {chance:.2g})"


def files(runs: pd.DataFrame, landscape: Landscape) -> dict[str, bytes]:
    """Returns the content of each output file, by file name."""
    tables = _grid(landscape), runs, summary(runs)
    contents = dict(zip(_TABLES, map(_csv, tables), strict=True))
    for name, plot in _FIGURES.items():
        contents |= figure_files(name, plot(landscape))
    return contents


def _grid(landscape: Landscape) -> pd.DataFrame:
    first, second = (steps.ravel() for steps in np.meshgrid(landscape.axis, landscape.axis))
    return pd.concat(
        pd.DataFrame(
            {"method": name, "direction_1": first, "direction_2": second, "loss": z.ravel()}
        )
        for name, z in landscape.surfaces.items()
    )


def _csv(table: pd.DataFrame) -> bytes:
    # Escape text that a spreadsheet would run as a formula. Excel needs a byte-order mark to read
    # UTF-8.
    text = table.replace(r"^(?=\s*[=+\-@])", "'", regex=True).to_csv(index=False)
    return text.encode("utf-8-sig", errors="replace")
