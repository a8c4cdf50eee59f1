"""The page. Text from data, settings or a model reaches it only through `_text`."""

import html
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hf_clm.report.charts import COLOURS, Curve, chart
from hf_clm.report.records import Run, read_run
from hf_clm.system.console import printable
from hf_clm.system.metric_names import STEP

_MOST_EVALUATIONS, _MOST_SAMPLE_STEPS = 30, 5
_SCORES = ("loss", "perplexity", "accuracy", "bits_per_byte")
_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff;
  max-width: 1180px; margin: 1.5em auto; padding: 0 1em }
h1 { font-size: 1.5em; overflow-wrap: anywhere } h2 { font-size: 1.15em; margin-top: 1.8em } h3 { font-size: 1em }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(340px, 100%), 1fr));
  gap: 1em; margin-top: 1.5em }
figure { margin: 0 } figcaption { font-weight: 600; overflow-wrap: anywhere } svg { width: 100%; height: auto }
.table { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3em 1.2em .3em 0; border-bottom: 1px solid #dde2e8; text-align: left; vertical-align: top }
td { max-width: 40em; overflow-wrap: break-word } .best td { font-weight: 700 }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #f4f6f8; padding: .7em;
  margin: .3em 0 1em; font-size: 13px }
</style>"""


def _text(value: Any) -> str:
    return html.escape(printable(str(value))).encode("utf-8", "replace").decode()


def _cell(value: Any) -> str:
    if isinstance(value, float):
        if abs(value) >= 1000 or value.is_integer():
            return f"{value:,.0f}"
        return f"{value:.3g}" if abs(value) < 0.001 else f"{value:.4f}".rstrip("0").rstrip(".")
    return "–" if value is None else f"{value:,}" if type(value) is int else _text(value)


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]], best: int | None = None) -> str:
    head = "".join(f"<th>{_text(name)}</th>" for name in header)
    body = "".join(
        ('<tr class="best">' if number == best else "<tr>")
        + "".join(f"<td>{_cell(value)}</td>" for value in row)
        + "</tr>"
        for number, row in enumerate(rows)
    )
    return f'<div class="table"><table><tr>{head}</tr>{body}</table></div>'


def render_report(runs: Sequence[Path]) -> str:
    """The page about these run folders. Nothing is written."""
    names = [folder.resolve().name for folder in runs]
    if len(set(names)) < len(names):
        names = [str(folder) for folder in runs]
    return _page([read_run(folder, name) for folder, name in zip(runs, names, strict=True)])


def _page(runs: list[Run]) -> str:
    title = _text(", ".join(run.name for run in runs))
    parts = [_HEAD, f"<title>{title}</title></head><body><h1>{title}</h1>", _overview(runs), *_charts(runs)]
    for heading, section in (("Evaluations", _evaluations), ("Samples", _samples), ("Ledger", _ledger)):
        if filled := [(run, text) for run in runs if (text := section(run))]:
            parts.append(f"<h2>{heading}</h2>")
            parts += [f"<h3>{_text(run.name)}</h3>" * (len(runs) > 1) + text for run, text in filled]
    return "\n".join([*parts, _settings(runs), "</body></html>\n"])


def _overview(runs: list[Run]) -> str:
    columns = {
        "steps": STEP,
        "tokens": "train/tokens",
        "training loss": "train/loss",
        "evaluation loss": "eval/loss",
        "perplexity": "eval/perplexity",
    }
    rows = [[run.name, run.state, *map(run.last, columns.values())] for run in runs]
    return _table(["run", "state", *columns], rows)


def _charts(runs: list[Run]) -> Iterator[str]:
    colours = [COLOURS[number % len(COLOURS)] for number in range(len(runs))]
    if len(runs) > 1:
        keys = (
            f'<span style="color:{colour}">■</span> {_text(run.name)}'
            for run, colour in zip(runs, colours, strict=True)
        )
        yield f"<p>{' &nbsp; '.join(keys)}</p>"
    named = sorted(
        {key for run in runs for key in run.series if key.startswith("eval/") and key.endswith("/loss")},
        key=lambda key: (key.count("/"), key),
    )
    titles = {
        "train/loss": "Training loss",
        **{key: " ".join(["Evaluation loss", *key.split("/")[1:-1]]) for key in named},
    }
    titles |= {
        "train/learning_rate": "Learning rate",
        "train/grad_norm": "Gradient norm",
        "train/tokens_per_second": "Tokens per second",
    }
    yield '<div class="charts">'
    for key, title in titles.items():
        if curves := [
            Curve(*run.series[key], colour) for run, colour in zip(runs, colours, strict=True) if key in run.series
        ]:
            svg = chart(curves, from_zero="loss" not in key)
            yield f"<figure><figcaption>{_text(title)}</figcaption>{svg}</figure>"
    yield "</div>"


def _spread(count: int, most: int) -> set[int]:
    return set(range(count)) if count <= most else {round(n * (count - 1) / (most - 1)) for n in range(most)}


def _evaluations(run: Run) -> str:
    records = run.evaluations
    if not records:
        return ""
    best = min(
        range(len(records)), key=lambda n: float("inf") if records[n]["eval/loss"] is None else records[n]["eval/loss"]
    )
    shown = sorted({best, *_spread(len(records), _MOST_EVALUATIONS)})
    keys = [key for key in records[-1] if key.startswith("eval/") and not key.endswith(("tokens", "runtime", "second"))]
    keys = [key for key in keys if key.count("/") == 1 or key.endswith("/loss") or not key.endswith(_SCORES)]
    if not run.settings.get("streaming"):  # Trainer takes a whole stream for one epoch
        keys.insert(0, "train/epoch")
    rows = [[records[n][STEP], *map(records[n].get, keys)] for n in shown]
    header = ["step", *(key.partition("/")[2].replace("/", " ").replace("_", " ") for key in keys)]
    some = f" {len(shown)} of {len(records):,} are shown." if len(shown) < len(records) else ""
    if records[best]["eval/loss"] is None:
        return _table(header, rows) + f"<p>No loss was finite.{some}</p>"
    return _table(header, rows, shown.index(best)) + f"<p>The lowest loss is in bold.{some}</p>"


def _samples(run: Run) -> str:
    steps = sorted({record[STEP] for record in run.samples})
    shown = {steps[n] for n in _spread(len(steps), _MOST_SAMPLE_STEPS)}
    return "".join(
        f"<div>Step {record[STEP]:,}</div>"
        f"<pre><b>{_text(record.get('prompt', ''))}</b>{_text(str(record.get('text', ''))[:4000])}</pre>"
        for record in run.samples
        if record[STEP] in shown
    )


def _ledger(run: Run) -> str:
    rows = [
        [
            use,
            source.get("path"),
            *map(source.get, ("documents", "tokens", "samples", "skipped")),
            ", ".join(f"{n:,} {why.replace('_', ' ')}" for why, n in source.get("skipped_by_reason", {}).items())
            or None,
            len(source.get("left_out", {})),
        ]
        for use, split in (("training", "train"), ("evaluation", "eval"))
        for source in run.ledger.get(split, {}).get("sources", [])
    ]
    if not rows:
        return ""
    header = ["use", "source", "documents", "tokens", "samples", "rows skipped", "why", "files left out"]
    return _table(header, rows) + "".join(f"<p>{_text(remark)}</p>" for remark in _remarks(run.ledger.get("train", {})))


def _remarks(train: dict[str, Any]) -> Iterator[str]:
    """Why the table's data is not just what the model learned from."""
    if train.get("streaming"):
        yield "The training data is streamed. Its counts are of what had been read when the run last stopped."
    if left := train.get("left_over_samples_per_epoch"):
        yield f"Samples left over by each epoch: {left:,}."
    for source in train.get("sources", []):
        if unused := source.get("tokens_past_max_samples"):
            yield f"Tokens of {source.get('path')} past max_train_samples: {unused:,}."
    if steps := train.get("passed_over_steps"):
        yield f"Steps whose data a rollback passed over: {len(steps):,}."
    if steps := train.get("skipped_steps"):
        yield f"Steps that were skipped for their gradient: {len(steps):,}."


def _settings(runs: list[Run]) -> str:
    def shown(run: Run, key: str) -> str:
        value = run.settings.get(key)
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    if len(runs) == 1:
        keys = [key for key in runs[0].settings if key in runs[0].given]
        return "<h2>Settings given</h2>" + _table(["setting", "value"], ([key, shown(runs[0], key)] for key in keys))
    keys = [
        key
        for key in dict.fromkeys(key for run in runs for key in run.settings)
        if len({shown(run, key) for run in runs}) > 1
    ]
    rows = ([key, *(shown(run, key) for run in runs)] for key in keys)
    return "<h2>Settings that differ</h2>" + _table(["setting", *(run.name for run in runs)], rows)
