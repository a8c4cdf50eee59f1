"""The page's charts, read back from their SVG."""

import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_clm.report.axes import linear_axis, log_axis
from hf_clm.report.page import render_report
from hf_clm.report.thinning import thinned
from hf_clm.system import sweep_record
from tests.report.folders import Chart, branch_of, logs_of, rows, section, write_run

pytestmark = pytest.mark.charts


def page_of(folder="runs", **options):
    return render_report([Path(folder)], **options)


def near(step, value):
    return pytest.approx((step, value), rel=0.005, abs=0.02)


def test_a_curve_lies_where_its_axes_say_and_has_a_gap_where_it_is_not_finite():
    write_run("runs/a", logs_of([4.0, 3.0, None, 2.5, 2.0], "train/loss"))
    chart = Chart(page_of(), "Training loss")
    assert chart.points("a") == [near(1, 4), near(2, 3), near(4, 2.5), near(5, 2)]
    assert chart.paths("a", "line")[0].get("d").count("M") == 2 and chart.paths("a", "crosses")


@pytest.mark.parametrize("runs", [1, 9])
def test_a_spike_of_one_log_among_thousands_is_drawn_in_full_and_named(runs):
    losses = np.random.default_rng(0).normal(3, 0.02, 3000)
    losses[1233] = 3.5
    for number in range(runs):
        write_run(f"runs/{number}", logs_of(losses.tolist(), "train/loss"))
    chart = Chart(page_of(), "Training loss")
    assert len(chart.points("0")) <= 400
    assert chart.points("0", "spikes")[1:] == [near(1234, 3.5)]
    assert chart.paths("0", "spikes")[0].find("title").text == "0: 3.5 at step 1234"


def test_frequent_spikes_and_dips_are_all_kept_and_a_slope_has_none():
    steps = np.arange(10_000.0)
    values = np.random.default_rng(0).normal(5 - steps / 5000, 0.01)
    assert thinned(steps, values, most_points=100).spikes == []
    values[50::100] += 1
    values[7777] -= 1
    assert [spike.step for spike in thinned(steps, values, most_points=100).spikes] == [*range(50, 10_000, 100), 7777]


def trunk_and_branch():
    trunk = write_run("runs/trunk", [{"optimizer_step": step, "eval/loss": 6 - step / 20} for step in range(5, 65, 5)])
    logs = [{"optimizer_step": 50, "eval/loss": 3.0}, {"optimizer_step": 60, "eval/loss": 2.5}]
    write_run("runs/cooldown", logs, branch=branch_of(trunk, 42))


@pytest.mark.parametrize("title", ["Evaluation loss", "Evaluation loss from step 38"])
def test_a_branch_is_drawn_from_where_it_leaves_its_trunk(title):
    trunk_and_branch()
    chart = Chart(page_of(), title)
    assert chart.points("cooldown") == [near(42, 3.9), near(50, 3), near(60, 2.5)]
    assert chart.points("cooldown", "rings") == [near(42, 3.9)]


def test_a_branch_alone_shows_its_trunk_while_that_can_be_found():
    trunk_and_branch()
    Path("runs").rename("moved")
    page = page_of("moved/cooldown")
    chart = Chart(page, "Evaluation loss")
    assert chart.points("cooldown")[0] == near(42, 3.9) and chart.points("trunk (branched from)")[0] == near(5, 5.75)
    assert "A branch from trunk/checkpoint-42." in page
    shutil.rmtree("moved/trunk")
    assert Chart(page_of("moved/cooldown"), "Evaluation loss").points("cooldown") == [near(50, 3), near(60, 2.5)]


def test_the_score_is_plotted_against_rates_numbers_and_categories():
    for number, (rate, decay, optim) in enumerate([(1e-4, 0, "sgd"), (1e-3, 0.1, "muon"), (1e-2, 0.4, "sgd")]):
        given = {"learning_rate": rate, "weight_decay": decay, "optim": optim, "seed": 1}
        write_run(f"runs/{number}", logs_of([2 + number / 10]), given=given)
    page = page_of()
    rates = Chart(page, "Score by learning_rate")
    low, middle, high = (rates.places(name, "dots")[0][0] for name in "012")
    assert rates.ticks("x") == {"0.0001": low, "0.001": middle, "0.01": high}
    assert middle - low == pytest.approx(high - middle, abs=1)
    decays = Chart(page, "Score by weight_decay")
    assert [decays.points(name, "dots")[0] for name in "012"] == [near(0, 2), near(0.1, 2.1), near(0.4, 2.2)]
    optimizers = Chart(page, "Score by optim")
    across = optimizers.ticks("x")
    assert [optimizers.places(name, "dots")[0][0] for name in "012"] == [across["sgd"], across["muon"], across["sgd"]]
    assert "Score by seed" not in page


def test_a_sweeps_scale_is_kept_and_a_diverged_or_pruned_trial_is_marked():
    trials = []
    for number, loss in enumerate([2.0, 2.1, 2.2, 2.3, 900.0]):
        write_run(f"runs/{number}", logs_of([loss]))
        trials.append(sweep_record.Trial(str(number), {"x": number + 1}, "pruned" if number == 3 else "finished"))
    sweep_record.write(Path("runs"), sweep_record.SweepRecord("eval/loss", False, ["x"], ["x"], trials))
    chart = Chart(page_of(), "Score by x")
    assert "x (log scale)" in chart.texts and max(map(float, chart.ticks("y"))) < 3
    kinds = [[kind for kind in ("dots", "rings", "crosses") if chart.paths(name, kind)] for name in "234"]
    assert kinds == [["dots"], ["rings"], ["crosses"]]


def test_settings_that_change_together_share_a_chart_and_bookkeeping_has_none():
    for number, (optim, rate) in enumerate([("sgd", 1), ("sgd", 2), ("muon", 1), ("muon", 2)]):
        given = {"optim": optim, "optim_args": f"of {optim}", "rate": rate, "save_steps": number}
        write_run(f"runs/{number}", logs_of([float(number)]), given=given)
    page = page_of()
    assert re.findall("<figcaption>Score by (.*?)<", page) == ["optim", "rate"] and "save_steps" in rows(page)[0]
    chart = Chart(page, "Score by optim")
    assert chart.remarks == ["These change with it: optim_args."]
    assert len([path for path in chart.figure.iter("path") if path.get("class") == "link"]) == 2


def test_the_ends_are_magnified_on_the_scale_of_the_runs_that_did_not_diverge():
    for name, last_loss in (("good", 2.0), ("better", 1.98), ("diverged", 50.0)):
        write_run(f"runs/{name}", logs_of([10.0] * 4 + [last_loss] * 6))
    chart = Chart(page_of(), "Evaluation loss from step 5")
    assert chart.places("better")[-1][1] - chart.places("good")[-1][1] > 900
    assert chart.remarks == ["Above the chart: 1 run."]


def test_long_categories_are_listed_below_the_chart():
    for name in "ab":
        write_run(f"runs/{name}", logs_of([1.0]), given={"train_file": name * 50})
    chart = Chart(page_of(), "Score by train_file")
    assert list(chart.ticks("x")) == ["A", "B"] and chart.remarks == [f"A: {'a' * 50}", f"B: {'b' * 50}"]


def test_categories_are_in_the_order_of_their_numbers():
    for step in (1000, 200):
        write_run(f"runs/{step}", logs_of([1.0]), given={"model_name_or_path": f"checkpoint-{step}"})
    chart = Chart(page_of(), "Score by model_name_or_path")
    assert list(chart.ticks("x")) == ["checkpoint-200", "checkpoint-1000"]


def test_each_of_thirty_runs_has_a_look_of_its_own_and_can_be_picked():
    for number in range(30):
        write_run(f"runs/trial-{number}", logs_of([9.0, 2 + (29 - number) / 10]))
    page = page_of()
    chart = Chart(page, "Evaluation loss")
    styles = [chart.groups(f"trial-{number}")[0].get("class").split() for number in range(30)]
    assert len({(colour, dash) for _, _, colour, dash in styles}) == 30
    for _, own, colour, dash in styles:
        assert f".{colour} {{" in page and f".{dash} {{" in page and f".{own} input:checked" in page
    assert [row[:2] for row in rows(page)[1:]] == [[str(rank), f"trial-{30 - rank}"] for rank in range(1, 31)]
    assert "#1" in chart.texts


def mixture_logs(code_tokens, first_step=1):
    logs = []
    for step, tokens in enumerate(code_tokens, start=first_step):
        losses = {"train/loss": 3.0, "train/code/loss": 2.0, "train/web/loss": 4.0}
        logs.append({"optimizer_step": step, **losses, "train/code/tokens": tokens, "train/web/tokens": 100 * step})
    return logs


def test_one_run_has_its_sources_in_one_chart():
    write_run("runs/a", mixture_logs([300, 600]))
    page = page_of()
    chart = Chart(page, "Training loss by source")
    assert (chart.points("code")[-1], chart.points("web")[-1]) == (near(2, 2), near(2, 4))
    assert rows(section(page, "Loss by source"))[1] == ["75.0%", "2", "25.0%", "4"]


def test_several_runs_have_a_chart_for_each_source_and_a_branchs_shares_are_its_own():
    trunk = write_run("runs/a", mixture_logs([300, 600]))
    write_run("runs/b", mixture_logs([700, 800], first_step=3), branch=branch_of(trunk, 2))
    page = page_of()
    assert Chart(page, "Training loss web").points("b") == [near(2, 4), near(3, 4), near(4, 4)]
    assert [row[2] for row in rows(section(page, "Loss by source"))] == ["code share", "75.0%", "50.0%"]


def test_task_scores_have_a_table_with_the_best_in_bold_and_charts():
    for name, loss, accuracy, perplexity in (("a", 1.0, 0.25, 9.0), ("b", 2.0, 0.5, 12.0)):
        scores = {"eval/quiz/acc": accuracy, "eval/text/word_perplexity": perplexity}
        scores |= {"eval/quiz/examples": 10, "eval/text/examples": 10}
        of_a_set = {"eval/web/loss": 1.0, "eval/web/accuracy": 0.3}
        write_run(f"runs/{name}", [{"optimizer_step": 5, "eval/loss": loss, **scores, **of_a_set}])
    tasks = section(page_of(), "Task scores")
    assert rows(tasks)[0] == ["#", "run", "quiz/acc", "text/word_perplexity"]
    assert re.findall('<td class="best">(.*?)<', tasks) == ["9.0000", "0.5000"]
    assert Chart(tasks, "quiz/acc").points("b", "dots") == [near(5, 0.5)]
    assert rows(page_of(metric="quiz/acc"))[1][1] == "b"
    write_run("runs/c", [{"optimizer_step": 5, "eval/quiz/acc": 1.0, "eval/quiz/examples": 2}])
    tasks = section(page_of(), "Task scores")
    assert re.findall('<td class="best">(.*?)<', tasks) == ["9.0000"] and "quiz/acc are not comparable" in tasks


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "values", [[0.0], [None] * 900, [5.0] * 900, [-1.0, -3.0] * 9, [1e-300, 1.7e308] * 450, [2.0] + [None] * 900]
)
def test_any_values_can_be_drawn(values):
    metrics = ("train/loss", "eval/loss", "train/learning_rate", "train/grad_norm")
    logs = [{"optimizer_step": step, **dict.fromkeys(metrics, value)} for step, value in enumerate(values)]
    write_run("runs/a", logs, given={"learning_rate": 0})
    write_run("runs/b", logs[::2], given={"learning_rate": 1e-3})
    page = page_of()
    assert page.count('<svg class="chart"') >= len(metrics) and not re.search(r"\b(nan|inf)\b", page)


@given(st.floats(1e-12, 1e12), st.floats(1, 1e6), st.sampled_from([linear_axis, log_axis]))
def test_an_axis_holds_its_values_and_its_ticks_say_where_they_are(low, ratio, make_axis):
    axis = make_axis(low, low * ratio)
    assert 0 < axis.share(low) <= axis.share(low * ratio) < 1 and 2 <= len(axis.ticks) <= 8
    for tick in axis.ticks:
        number = tick.label.translate(str.maketrans({"k": "e3", "M": "e6", "B": "e9", "T": "e12"}))
        assert math.isclose(axis.share(float(number)), axis.share(tick.value), abs_tol=0.005)
