"""hf-clm report."""

import math
import re
from pathlib import Path

import pytest

import hf_clm
from hf_clm.cli import main
from tests import support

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
