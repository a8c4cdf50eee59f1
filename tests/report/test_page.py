"""The page, made from run folders that are written by hand."""

import html
import json
import re
from pathlib import Path

import pytest

from hf_clm.report.page import render_report
from hf_clm.system.unrecorded import is_report
from tests import support
from tests.report.folders import rows, section


def run_folder(name, metrics, **files):
    """`files` gives the contents of JSON files, by their stems."""
    support.write_jsonl(f"{name}/metrics.jsonl", metrics or [{"optimizer_step": 0}])
    for stem, content in files.items():
        Path(name, f"{stem}.json").write_text(json.dumps(content))
    return Path(name)


@pytest.mark.charts
def test_text_from_every_file_stays_text():
    text = "<i>{{ 7 * 191 }}{% raw %}&\"'"
    folders = [
        run_folder(
            f"{text}{number}",
            [
                {
                    "optimizer_step": 1,
                    "eval/loss": 1.0,
                    f"eval/{text}/loss": 2.0,
                    f"eval/t{text}/acc": 0.5,
                    f"eval/t{text}/examples": 1,
                }
            ],
            args={text: f"{text}{number}"},
            run={"format_version": 1, "identity": {}, "status": "failed", "cause": text},
            ledger={"train": {"sources": [{"path": text, "tokens_past_max_samples": 1}]}},
        )
        for number in range(2)
    ]
    support.write_jsonl(folders[0] / "samples.jsonl", [{"optimizer_step": 1, "prompt": text, "text": text}])

    page = render_report(folders)

    assert "<i>" not in page and "1337" not in page
    assert '&"' not in page and "&'" not in page
    for heading in ("Score by setting", "Loss", "Task scores", "Evaluations", "Samples", "Ledger", "Settings given"):
        assert text in html.unescape(section(page, heading))
    assert f"<figcaption>Evaluation loss {text}</figcaption>" in html.unescape(page)


def test_control_characters_are_spelled_out_and_the_page_is_valid_utf8():
    folder = run_folder("run", [])
    (folder / "samples.jsonl").write_text(json.dumps({"optimizer_step": 1, "prompt": "", "text": "a\x1bb\ud800c"}))
    assert b"a\\x1bb?c" in render_report([folder]).encode("utf-8")


def test_the_page_is_recognised_as_a_report():
    Path("page.html").write_text(render_report([run_folder("run", [])]), encoding="utf-8")
    assert is_report(Path("page.html"))


def test_a_section_without_content_has_no_heading():
    page = render_report([run_folder("run", [{"optimizer_step": 1, "train/loss": 1.0}])])
    assert re.findall("<h2>(.*?)</h2>", page) == ["Loss", "Settings given"]


@pytest.mark.parametrize(
    ("value", "shown"), [(2.5, "2.5"), (3.0, "3"), (12345.6, "12,346"), (1.234e-5, "1.23e-05"), (None, "–")]
)
def test_numbers_are_shown_briefly(value, shown):
    page = render_report([run_folder("run", [{"optimizer_step": 1000, "eval/loss": value, "train/loss": 1.0}])])
    assert rows(section(page, "Evaluations")) == [["step", "epoch", "loss"], ["1,000", "–", shown]]


def test_of_many_evaluations_the_first_the_last_and_the_best_are_shown():
    metrics = [{"optimizer_step": step, "eval/loss": 1.0 if step == 2 else 2.0} for step in range(1, 101)]
    evaluations = section(render_report([run_folder("run", metrics)]), "Evaluations")
    steps = [row[0] for row in rows(evaluations)[1:]]
    assert steps[:2] == ["1", "2"] and steps[-1] == "100"
    assert re.findall('<tr class="best"><td>(.*?)</td>', evaluations) == ["2"]
    assert "31 of 100 are shown" in evaluations
