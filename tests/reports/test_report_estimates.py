import numpy as np
import pytest
from scipy import stats

from fewsync.core.errors import InputError
from fewsync.reports.curves import LinkModel
from fewsync.reports.estimates import Conclusion, judged, paired_gap, summarise
from fewsync.reports.measures import (
    Metric,
    best_score,
    default_rounds,
    default_targets,
    final_score,
    parse_target,
    rounds_to,
    score_at,
)
from fewsync.reports.results import conclusion, gap_cell, ranked
from tests.reports.folders import ACCURACY, method_of

FINAL, TOP, TO_70 = final_score(ACCURACY), best_score(ACCURACY), rounds_to(ACCURACY, 70)
LOSS = Metric("test_loss")


def cell(method, measure):
    return str(summarise(method, measure))


@pytest.mark.parametrize("seed", range(20))
def test_intervals_and_conclusions_are_scipys(seed):
    rng = np.random.default_rng(seed)
    theirs = rng.normal(size=rng.integers(2, 9))
    ours = theirs + rng.normal(rng.uniform(-2, 2), size=len(theirs))
    expected = stats.ttest_rel(ours, theirs)
    gap = judged((ours - theirs).tolist(), sign=1)
    assert gap.interval == pytest.approx(tuple(expected.confidence_interval()))
    clear = Conclusion.BETTER if expected.statistic > 0 else Conclusion.WORSE
    assert gap.conclusion == (clear if expected.pvalue < 0.05 else Conclusion.NOISE)


def test_the_papers_cells_by_hand(tmp_path):
    method = method_of(tmp_path, [0.5, 0.7, 0.9, 0.8], [0.4, 0.5, 0.6, 0.84])
    assert cell(method, TO_70) == "3 ± 1.4"
    assert cell(method, score_at(ACCURACY, 2)) == "60.00 ± 14.14"
    assert cell(method, TOP) == "87.00 ± 4.24"
    assert cell(method, FINAL) == "82.00 ± 2.83"


def test_a_target_met_exactly_counts_despite_rounding(tmp_path):
    assert cell(method_of(tmp_path, [0.5, 0.57]), rounds_to(ACCURACY, 57)) == "2"  # 56.999...


def test_no_cell_covers_rounds_that_were_not_looked_at(tmp_path):
    method = method_of(tmp_path, [None, 0.5, None, 0.6, None], rounds=1000)
    assert cell(method, TO_70) == "4+"
    assert cell(method, score_at(ACCURACY, 3)) == "not evaluated"
    assert cell(method, score_at(ACCURACY, 500)) == "not run"
    assert cell(method, FINAL) == "60.00 (so far)"


def test_seeds_that_miss_the_target_make_the_mean_a_bound(tmp_path):
    method = method_of(tmp_path, [0.7] * 10, [0.5] * 10)
    assert cell(method, TO_70) == "at least 5 (1 of 2 reached)"


def test_diverging_early_does_not_make_a_method_look_quick(tmp_path):
    method = method_of(tmp_path, [0.5] * 7 + [0.8] * 3, [0.1], diverged={1}, rounds=10)
    assert cell(method, TO_70) == "at least 9 (1 of 2 reached)"
    assert cell(method, FINAL) == "80.00 (1 of 2 seeds)"
    lost = method_of(tmp_path, [0.3], [0.1], label="b", diverged={0, 1}, rounds=10)
    assert [cell(lost, m) for m in (TO_70, score_at(ACCURACY, 5), FINAL)] == ["diverged"] * 3


def test_an_unfinished_seed_stays_out_of_the_final_mean(tmp_path):
    method = method_of(tmp_path, [0.2, 0.5, 0.9], [0.3], rounds=3)
    assert cell(method, FINAL) == "90.00 (1 of 2 seeds)"
    assert cell(method, score_at(ACCURACY, 1)) == "25.00 ± 7.07"


def test_early_stopping_reports_the_model_that_was_kept(tmp_path):
    curve = [0.9, 0.3, 0.4, 0.5]
    method = method_of(tmp_path, curve, key="validation_loss", patience=2, rounds=100)
    assert method.runs[0].status == "stopped early"
    assert cell(method, final_score(LOSS)) == "0.7000"


def test_pairing_finds_a_gap_that_the_spread_hides(tmp_path):
    baseline = method_of(tmp_path, [0.5], [0.7], [0.9])
    better = method_of(tmp_path, [0.51], [0.711], [0.909], label="b")
    # The differences are 1, 1.1 and 0.9, and t is 4.303 at two degrees of freedom.
    assert str(gap_cell(better, baseline, FINAL)) == "+1.00 [+0.75, +1.25] (better)"
    assert paired_gap(baseline, better, FINAL).conclusion is Conclusion.WORSE
    assert paired_gap(better, baseline, final_score(LOSS)).conclusion is Conclusion.BETTER
    assert "more than noise" in conclusion(ranked([baseline, better], ACCURACY), ACCURACY)


def test_noise_and_one_seed_are_said_plainly(tmp_path):
    baseline = method_of(tmp_path, [0.5], [0.7])
    noisy = method_of(tmp_path, [0.6], [0.65], label="b")
    single = method_of(tmp_path, [0.9], label="c")
    assert "is within noise" in conclusion([noisy, baseline], ACCURACY)
    assert str(gap_cell(single, baseline, FINAL)) == "+40.00 (one seed: cannot tell)"
    assert "With one seed" in conclusion([single, baseline], ACCURACY)
    assert judged([5, 5], sign=1).interval is None


def test_no_winner_is_named_across_different_problems(tmp_path):
    easy = method_of(tmp_path, [0.9], [0.91])
    hard = method_of(tmp_path, [0.5], [0.52], label="b", dataset="cifar-10")
    assert conclusion([easy, hard], ACCURACY).startswith("No method is named")
    assert gap_cell(easy, hard, FINAL).note == "not comparable"
    longer = method_of(tmp_path, [0.5, 0.95], [0.52, 0.97], label="c")
    assert gap_cell(easy, longer, FINAL).note == "not comparable"
    assert gap_cell(easy, longer, score_at(ACCURACY, 1)).note == "better"


def test_bad_seeds_are_not_dropped_from_a_conclusion(tmp_path):
    baseline = method_of(tmp_path, [0.5], [0.5], [0.5])
    risky = method_of(tmp_path, [0.9], [0.901], [0.1], label="b", diverged={2})
    assert str(gap_cell(risky, baseline, FINAL)) == (
        "no verdict (diverged, or had no finite score, in 1 of 3 pairs)"
    )
    assert ranked([risky, baseline], ACCURACY) == [baseline, risky]
    steady = method_of(tmp_path, [0.8], [0.8], [0.8], label="c")
    assert paired_gap(steady, baseline, TO_70).reason == "3 reached, baseline 0"


def test_defaults_lie_within_what_was_run(tmp_path):
    curve = [None, 0.2, None, 0.456, None, 0.6, None, 0.789]
    runs = method_of(tmp_path, curve).runs
    assert default_targets(runs, ACCURACY) == [45, 78]
    assert default_targets(runs, LOSS) == [0.55, 0.22]
    assert default_rounds(runs, ACCURACY) == [4]
    shorter = method_of(tmp_path, curve[:5], label="b", rounds=8).runs
    assert default_rounds(runs + shorter, ACCURACY) == [2, 4]


@pytest.mark.parametrize("typed", [0.71, 71, "0.71", "71", "71%", " 71 % ", ".71"])
def test_targets_as_typed(typed):
    assert parse_target(typed, ACCURACY) == 71


@pytest.mark.parametrize("typed", ["0", "-3", "101", "nan", "0,71", "high", ""])
def test_bad_targets(typed):
    with pytest.raises(InputError, match="such as"):
        parse_target(typed, ACCURACY)


def test_a_target_for_a_loss_is_no_percentage():
    assert parse_target("71", LOSS) == 71
    with pytest.raises(InputError, match="test loss"):
        parse_target("71%", LOSS)


@pytest.mark.parametrize(
    ("typed", "rate", "delay"),
    [
        ("100Mbit", 1e8, 0),
        ("100mbit", 1e8, 0),
        ("1 Gbit/s, 20 ms", 1e9, 0.02),
        ("2.5Gbps 500us", 2.5e9, 5e-4),
        ("10 MB/s; 0.5 s", 8e7, 0.5),
        ("56 kb/s", 56e3, 0),
    ],
)
def test_links_as_typed(typed, rate, delay):
    link = LinkModel.parse(typed)
    assert (link.bits_per_second, link.round_trip) == pytest.approx((rate, delay))
    assert LinkModel.parse(str(link)) == link


@pytest.mark.parametrize("typed", ["100", "fast", "0 Mbit", "1,5 Gbit", "20 ms", "1 Gbit, 20", ""])
def test_bad_links(typed):
    with pytest.raises(InputError, match="100Mbit"):
        LinkModel.parse(typed)


def test_modelled_time_by_hand(tmp_path):
    (run,) = method_of(tmp_path, [0.5, 0.6]).runs
    # Each of four clients moves 3,000 bytes and trains for 0.05 s.
    assert LinkModel.parse("1 Mbit, 10 ms").seconds(run) == pytest.approx([0.01 + 0.024 + 0.05] * 2)
