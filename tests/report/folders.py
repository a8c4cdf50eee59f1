"""Run folders that are written by hand, and reading the page that is made of them."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from tests import support


def write_run(folder, logs=(), *, given=None, defaults=None, status="finished", identity=None, ledger=None, **record):
    """Unless `identity` has other steps, the run ends with its last log."""
    folder = Path(folder)
    support.write_jsonl(folder / "metrics.jsonl", logs)
    identity = {"steps": logs[-1]["optimizer_step"] if logs else 1, **(identity or {})}
    record = {"format_version": 1, "identity": identity, "status": status, "cause": None, **record}
    (folder / "run.json").write_text(json.dumps({"tracker_id": f"id of {folder.name}", **record}))
    defaults = defaults or {}
    (folder / "args.json").write_text(json.dumps({**(given or {}), **defaults, "_defaults": defaults}))
    if ledger:
        (folder / "ledger.json").write_text(json.dumps(ledger))
    return folder


def logs_of(values, metric="eval/loss", first_step=1):
    return [{"optimizer_step": step, metric: value} for step, value in enumerate(values, start=first_step)]


def branch_of(trunk, step):
    return {"trunk": str(trunk.resolve()), "trunk_id": f"id of {trunk.name}", "step": step}


def section(page, heading):
    return page.partition(f"<h2>{heading}</h2>")[2].partition("<h2>")[0]


def rows(markup):
    """The texts of the first table's cells."""
    table = ElementTree.fromstring(re.search("<table>.*?</table>", markup, re.DOTALL)[0])
    return [["".join(cell.itertext()).strip() for cell in row] for row in table]


class Chart:
    """A chart as a reader sees it: places are read off its ticks."""

    def __init__(self, page, title):
        figures = [ElementTree.fromstring(text) for text in re.findall("<figure.*?</figure>", page, re.DOTALL)]
        (self.figure,) = [figure for figure in figures if figure.find("figcaption").text == title]
        self.texts = [text.text for text in self.figure.iter("text")]
        self.remarks = [remark.text for remark in self.figure.iter("p")]

    def ticks(self, axis):
        texts = [text for text in self.figure.iter("text") if text.get("class") == axis]
        if axis == "x":
            texts.pop()  # the axis' title
        return {text.text: int(text.get(axis)) for text in texts}

    def groups(self, name):
        return [group for group in self.figure.iter("g") if group.find("title").text.split("\n")[0] == name]

    def paths(self, name, kind):
        return [path for group in self.groups(name) for path in group.iter("path") if path.get("class") == kind]

    def places(self, name, kind="line"):
        places = []
        for path in self.paths(name, kind):
            for stretch in path.get("d").replace("h0", "").split("M")[1:]:
                places += np.array(re.findall(r"-?\d+", stretch), dtype=int).reshape(-1, 2).cumsum(axis=0).tolist()
        return places

    def points(self, name, kind="line"):
        """For two linear axes."""
        scales = []
        for axis in "xy":
            ticks = self.ticks(axis)
            scales.append(np.polyfit(list(ticks.values()), [float(label.replace("k", "e3")) for label in ticks], 1))
        return [(np.polyval(scales[0], x), np.polyval(scales[1], y)) for x, y in self.places(name, kind)]
