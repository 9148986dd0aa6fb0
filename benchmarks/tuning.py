"""Does a small tuning budget ever do worse than none?

For three problems and three methods, this prints the final test score without tuning, and what each
budget adds to it, with the 95% interval over paired seeds. Run it again to carry on.
"""

import argparse
from pathlib import Path
from statistics import fmean

from sklearn.datasets import load_diabetes

from fewsync.experiments.comparison.configured import carry_out_configured
from fewsync.experiments.comparison.reading import read_plan
from fewsync.reports.estimates import judged
from fewsync.runs.comparison import ComparisonFolder
from fewsync.runs.history import read_history

METHODS, BUDGETS = ["fedavg", "fedadam", "fedadamom"], (2, 4, 9)
SEEDS = [10, 11, 12, 13, 14]  # The rule that picks the winner was designed on seeds 0 to 4.


def problems(out, fashion):
    table = out / "diabetes.csv"
    load_diabetes(as_frame=True).frame.to_csv(table, index=False)
    return {
        "digits": {"dataset": "digits", "clients": 20, "batch_size": 16},
        "diabetes": {"data": str(table), "target": "target", "task": "regression", "clients": 10},
        "fashion-mnist": {"dataset": "fashion-mnist", "data": fashion, "clients": 100},
    }


def final_scores(settings, trials, folder):
    """For each method, by seed: the test accuracy in percent, or else the test loss."""
    shared = {"model": "mlp", "clients_per_round": 5, "rounds": 36, "eval_every": 36, "workers": 1}
    plan = read_plan(settings, shared, {"algorithms": METHODS, "seeds": SEEDS, "trials": trials})
    carry_out_configured([plan], folder, 1, None)

    def score(method, seed):
        *_, last = read_history(ComparisonFolder(folder).final(method, seed))
        return 100 * last["test_accuracy"] if "test_accuracy" in last else last["test_loss"]

    return {method: [score(method, seed) for seed in SEEDS] for method in METHODS}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/tuning-benchmark"))
    parser.add_argument("--data", help="your copy of Fashion-MNIST; else it is downloaded")
    arguments = parser.parse_args()
    out = arguments.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    print("| problem | method | untuned |", " | ".join(f"{n} trials" for n in BUDGETS), "|")
    print("|---" * (3 + len(BUDGETS)) + "|")
    for name, settings in problems(out, arguments.data).items():
        sign, digits = (-1, 3) if settings.get("task") == "regression" else (1, 1)
        untuned, *tuned = (final_scores(settings, n, out / f"{name}-{n}") for n in (0, *BUDGETS))
        for method in METHODS:
            cells = [name, method, f"{fmean(untuned[method]):.{digits}f}"]
            for scores in tuned:
                pairs = zip(scores[method], untuned[method], strict=True)
                gap = judged([ours - theirs for ours, theirs in pairs], sign)
                bounds = ", ".join(f"{bound:+.{digits}f}" for bound in gap.interval or ())
                cells.append(f"{gap.mean:+.{digits}f} [{bounds}]" if bounds else f"{gap.mean:g}")
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
