"""hf-clm report."""

import math
import re
from pathlib import Path

import pytest

import hf_clm
from hf_clm.cli import main
from tests import support
from tests.report.folders import Chart, logs_of, rows, write_run

pytestmark = pytest.mark.charts


def test_it_keeps_text_as_text_and_shows_what_differs(text_settings):
    hf_clm.train(text_settings, run_name="<img src=x>", sample_prompts=["<script>alert(1)</script>"])
    hf_clm.train(text_settings, run_name="b", learning_rate=0.0123)
    with open("out/b/metrics.jsonl", "a") as file:
        file.write('{"optimizer_step": 99, "train/loss": null}\n{"optimizer_st')
    assert main(["report", "out/<img src=x>", "out/b"]) == 0

    of_both = Path("report.html").read_text()
    of_one = Path("out/<img src=x>/report.html").read_text()
    for page in (of_both, of_one):
        assert "&lt;script&gt;" in page
        assert not re.search(r"<script|<img|src=\"|href=\"http", page)
        assert page.count('<svg class="chart"') >= 5
    differing = of_both.partition("<table>")[2].partition("</table>")[0]
    assert "0.0123" in differing
    assert "block_size" not in differing


def test_the_report_of_a_long_run_is_small():
    logs = [{"optimizer_step": n, "train/loss": 5 + math.sin(n), "eval/loss": 1 / (n + 1)} for n in range(50_000)]
    support.write_jsonl("long/metrics.jsonl", logs)
    assert main(["report", "long"]) == 0
    assert Path("long/report.html").stat().st_size < 200_000


def test_flags_may_stand_between_folders_and_the_output_is_no_folder(capsys):
    write_run("runs/a", logs_of([2.0]))
    write_run("runs/b", logs_of([1.0]))
    assert main(["report", "runs/a", "--output", "runs", "runs/b"]) == 2
    assert "runs is a folder. Give --output a file, such as runs/report.html." in capsys.readouterr().err


def test_a_folders_report_is_written_there_and_replaces_only_a_report():
    write_run("runs/a", logs_of([2.0]), given={"seed": 1}, identity={"block_size": 8})
    write_run("runs/deep/b", logs_of([1.0]), given={"seed": 2})
    before = support.contents("runs")
    assert main(["report", "runs"]) == main(["report", "runs"]) == 0
    page = Path("runs/report.html").read_text()
    assert rows(page) == [
        ["#", "run", "best eval/loss", "state", "step", "tokens", "seed"],
        ["1", "deep/b", "1.0000 (a)", "finished", "1", "–", "2"],
        ["2", "a", "2.0000 (b)", "finished", "1", "–", "1"],
    ]
    assert "not comparable. The runs differ in: block_size." in page
    assert not re.search(r"<script|src=|href=|url\(|@import", page)
    Path("runs/report.html").write_text("mine")
    assert main(["report", "runs"]) == 2 and Path("runs/report.html").read_text() == "mine"
    Path("runs/report.html").unlink()
    assert support.contents("runs") == before


@pytest.mark.slow
def test_a_real_branch_starts_on_its_trunks_curve(settings):
    settings |= {"max_steps": 4, "save_steps": 2, "export_epochs": False}
    hf_clm.train(settings, output_dir="runs/trunk")
    hf_clm.train(settings, output_dir="runs/branch", branch_from="runs/trunk/checkpoint-2", learning_rate=0.1)
    assert main(["report", "runs"]) == 0
    for report, trunk in (("runs/report.html", "trunk"), ("runs/branch/report.html", "trunk (branched from)")):
        chart = Chart(Path(report).read_text(), "Training loss")
        assert len(chart.places("branch")) == 3 and chart.places("branch")[0] == chart.places(trunk)[1]
