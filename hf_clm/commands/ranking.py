"""Scored samples and rows, worst first."""

import math
from collections.abc import Sequence
from typing import NotRequired, TypedDict

import numpy as np

from hf_clm.commands import row_finder
from hf_clm.commands.row_finder import FoundRow
from hf_clm.commands.sample_view import LEGEND, SampleView, as_text, loss_in_words, one_line

_EXCERPT_CHARACTERS = 48
_MOST_ROWS_RANKED = 10


class RowWithText(FoundRow):
    text: str  # That of its targets.


class RankedRow(RowWithText):
    source_name: str | None
    sample: int  # Its index.
    targets: int
    loss: float
    excess: float  # How much it adds to the mean loss of all, beyond what as many average targets would.


class Findings(TypedDict):
    """What --json prints. With a model, the samples are sorted by their loss, and the rows by their excess."""

    samples: list[SampleView]
    model: NotRequired[str]
    loss: NotRequired[float | None]
    rows: NotRequired[list[RankedRow]]


def scored(views: list[SampleView], token_losses: Sequence[np.ndarray], model: str) -> Findings:
    """Rows are ranked by their excess, since the mean of a few targets at a block's edge says little."""
    for view, losses in zip(views, token_losses, strict=True):
        view["loss"] = _mean(losses, view["targets"])
        for row in view["rows"]:
            row["loss"] = _mean(losses[row["start"] : row["end"]], row["targets"])
    all_losses = np.concatenate(token_losses)
    targets = sum(view["targets"] for view in views)
    usual_loss = _mean(all_losses[np.isfinite(all_losses)], targets) or 0.0
    ranked = []
    for view in views:
        for row in view["rows"]:
            if (loss := row["loss"]) is None:
                continue
            spans = [span for span in view["spans"] if span["target"] and row["start"] <= span["start"] < row["end"]]
            ranked.append(
                RankedRow(
                    file=row["file"],
                    unit=row["unit"],
                    row=row["row"],
                    source_name=view["source_name"],
                    sample=view["index"],
                    targets=row["targets"],
                    loss=loss,
                    excess=(loss - usual_loss) * row["targets"] / targets,
                    text=("" if view["tokens"] else " ").join(span["text"] for span in spans),
                )
            )
    return Findings(
        model=model,
        loss=_mean(all_losses, targets),
        rows=sorted(ranked, key=lambda row: badness(row["excess"]), reverse=True),
        samples=sorted(views, key=lambda view: badness(view["loss"]), reverse=True),
    )


def _mean(losses: np.ndarray, targets: int) -> float | None:
    return float(losses.sum(dtype=float)) / targets if targets else None


def badness(loss: float | None) -> float:
    """For sorting. A loss that is no number is the worst."""
    if loss is None:
        return -math.inf
    return math.inf if math.isnan(loss) else loss


def findings_as_text(findings: Findings, *, with_places: bool) -> str:
    parts = [as_text(view, with_places=with_places) for view in findings["samples"]]
    if "rows" in findings:
        parts.insert(0, _ranking(findings))
    return "\n\n".join([*parts, LEGEND])


def _ranking(findings: Findings) -> str:
    cells = [
        [loss_in_words(row["excess"], "+.4f"), loss_in_words(row["loss"]), f"{row['targets']:,}", str(row["sample"])]
        for row in findings["rows"][:_MOST_ROWS_RANKED]
    ]
    title = f"Under {findings['model']} the loss is {loss_in_words(findings['loss'])}. These rows raise it most:"
    return "\n".join([title, *row_table(["excess", "loss", "targets", "sample"], cells, findings["rows"])])


def row_table(headings: list[str], figures: list[list[str]], rows: Sequence[RowWithText]) -> list[str]:
    """A line for each list of figures, with its row's place and the start of its text."""
    table = [[*headings, "row", "text"]]
    for cells, row in zip(figures, rows, strict=False):
        table.append([*cells, one_line(row_finder.describe(row)), _excerpt(row["text"])])
    widths = [max(len(line[column]) for line in table) for column in range(len(headings) + 1)]
    lines = []
    for *cells, place, text in table:
        aligned = [cell.rjust(width) for cell, width in zip(cells, widths, strict=False)]
        lines.append("  " + "  ".join([*aligned, place.ljust(widths[-1]), text]))
    return lines


def _excerpt(text: str) -> str:
    return one_line(text[:_EXCERPT_CHARACTERS].rstrip(" ")) + ("…" if len(text) > _EXCERPT_CHARACTERS else "")
