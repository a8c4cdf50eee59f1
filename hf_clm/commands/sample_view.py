"""A sample as `hf-clm inspect` shows it: its tokens as text, in spans that are all targets or all context."""

import itertools
import math
import os.path
import re
import sys
from typing import NotRequired, TypedDict, cast

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_clm.commands import row_finder
from hf_clm.commands.row_finder import FoundRow, RowFinder
from hf_clm.commands.sample_choice import ChosenSample
from hf_clm.data.collator import labels_in_loss
from hf_clm.data.reading.rows import IGNORED
from hf_clm.system import console
from hf_clm.system.console import plural

LEGEND = "The loss counts the tokens of each TARGET line. ↵ is a line break, and · a space at the end of a line."
_MOST_TOKENS_IN_A_CHARACTER = 4
# The console spells out control characters. These would reorder or break a line, too.
_LAYOUT_CHARACTER = re.compile("[\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")


class Span(TypedDict):
    start: int  # In tokens.
    end: int
    target: bool
    text: str  # A character whose bytes lie in several spans is in the last of them.


class RowView(FoundRow):
    """A row, or the part of it that lies in one sample."""

    start: int  # In the sample's tokens.
    end: int
    targets: int
    loss: NotRequired[float | None]  # The mean over its targets. None without any.


class SampleView(TypedDict):
    """What --json prints for a sample."""

    split: str  # "train" or "eval"
    eval_set: str | None
    source: str | None  # Its paths.
    source_name: str | None  # In a mixture.
    index: int
    step: int | None
    input_ids: list[int]
    labels: list[int]  # As the loss takes them: IGNORED for each token that is not predicted.
    position_ids: NotRequired[list[int]]
    targets: int
    row_starts: list[int]
    tokens: list[str] | None  # As the vocabulary spells them. None without a tokenizer that knows them.
    text: str  # Without such a tokenizer, the ids.
    spans: list[Span]
    rows: list[RowView]
    loss: NotRequired[float | None]  # The mean over its targets. None without any.


def view_of(
    chosen: ChosenSample, tokenizer: PreTrainedTokenizerBase | None, finder: RowFinder | None = None
) -> SampleView:
    ids = chosen.sample["input_ids"].tolist()
    labels = labels_in_loss(chosen.sample)
    is_target = labels != IGNORED
    changes = np.flatnonzero(np.diff(is_target)) + 1
    bounds = sorted({0, *changes.tolist(), *chosen.row_starts, len(ids)})

    tokens = None
    if tokenizer is not None and max(ids) < len(tokenizer):
        tokens = cast(list[str], tokenizer.convert_ids_to_tokens(ids))
        texts = _texts(ids, bounds, tokenizer)
        text = "".join(texts)
    else:
        texts = [" ".join(map(str, ids[start:end])) for start, end in itertools.pairwise(bounds)]
        text = " ".join(texts)
    view = SampleView(
        split="train" if chosen.eval_set is None else "eval",
        eval_set=chosen.eval_set or None,
        source=chosen.source,
        source_name=chosen.source_name,
        index=chosen.index,
        step=chosen.step,
        input_ids=ids,
        labels=labels.tolist(),
        targets=int(is_target.sum()),
        row_starts=chosen.row_starts,
        tokens=tokens,
        text=text,
        spans=[
            Span(start=start, end=end, target=bool(is_target[start]), text=span_text)
            for (start, end), span_text in zip(itertools.pairwise(bounds), texts, strict=True)
        ],
        rows=_row_views(chosen, is_target, finder) if finder else [],
    )
    if "position_ids" in chosen.sample:
        view["position_ids"] = chosen.sample["position_ids"].tolist()
    return view


def _row_views(chosen: ChosenSample, is_target: np.ndarray, finder: RowFinder) -> list[RowView]:
    rows = []
    stretches = itertools.pairwise([*chosen.row_starts, len(is_target)])
    for (start, end), token in zip(stretches, chosen.first_tokens, strict=True):
        found = finder.find(chosen.places, token)
        rows.append(RowView(**found, start=start, end=end, targets=int(is_target[start:end].sum())))
    return rows


def _texts(ids: list[int], bounds: list[int], tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """The sample's text, cut at these tokens. A span that was decoded alone could lose a space or break a character."""

    def decoded(end: int) -> str:
        return str(tokenizer.decode(ids[:end], skip_special_tokens=False, clean_up_tokenization_spaces=False))

    text = decoded(len(ids))
    places = [0]
    for bound in bounds[1:]:
        place = places[-1]
        # Where the tokens end within a character, some decoders spoil the characters before it too.
        for end in range(bound, max(0, bound - _MOST_TOKENS_IN_A_CHARACTER), -1):
            start_of_text = decoded(end)
            if text.startswith(start_of_text):
                place = max(place, len(start_of_text))
                break
            place = max(place, len(os.path.commonprefix([start_of_text, text])))  # noqa: RUF071 (these are no paths)
        places.append(place)
    return [text[start:end] for start, end in itertools.pairwise(places)]


def show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # That of a pipe may lack some of the data's characters.
    console.say(text.encode(encoding, "backslashreplace").decode(encoding))


def loss_in_words(loss: float | None, form: str = ".4f") -> str:
    return format(loss, form) if loss is not None and math.isfinite(loss) else "not finite"


def one_line(text: str) -> str:
    return "".join(_lines(text.replace("\t", " ")))


def _row_heading(view: SampleView, number: int, *, with_places: bool) -> str:
    """It is empty where there is nothing to say."""
    count = len(view["row_starts"])
    parts = []
    if count > 1:
        parts.append(f"row {number + 1} of {count}{', isolated' if 'position_ids' in view else ''}")
    if with_places:
        row = view["rows"][number]
        place = one_line(row_finder.describe(row))
        if count > 1 and row.get("loss") is not None:
            place += f", loss {loss_in_words(row['loss'])}"
        parts.append(place)
    return ": ".join(parts)


def as_text(view: SampleView, *, with_places: bool = False) -> str:
    lines = [_heading(view)]
    row_numbers = {start: number for number, start in enumerate(view["row_starts"])}
    for span in view["spans"]:
        number = row_numbers.get(span["start"])
        if number is not None and (heading := _row_heading(view, number, with_places=with_places)):
            lines.append(f"  --------+-- {heading}")
        margin = "TARGET" if span["target"] else "context"
        if span["text"]:
            lines += [f"  {margin:>7} | {line}" for line in _lines(span["text"])]
        else:
            lines.append(f"  {margin:>7} ({plural(span['end'] - span['start'], 'token')} without a whole character)")
    other_labels = sum(
        label not in (token, IGNORED) for token, label in zip(view["input_ids"], view["labels"], strict=True)
    )
    if other_labels:
        lines.append(f"  The label of {plural(other_labels, 'target')} is another id than the token shown; see --json.")
    return "\n".join(lines)


def _heading(view: SampleView) -> str:
    heading = f"{'Sample' if view['split'] == 'train' else 'Evaluation sample'} {view['index']}"
    if view["eval_set"]:
        heading += f" of {view['eval_set']}"
    if view["step"]:
        heading += f", in step {view['step']:,}"
    if view["source_name"] not in (None, view["source"]):
        heading += f" ({view['source_name']}: {view['source']})"
    elif view["source"]:
        heading += f" ({view['source']})"
    targets = plural(view["targets"], "target") if view["targets"] else "no target, so it is skipped"
    loss = f", loss {loss_in_words(view['loss'])}" if view.get("loss") is not None else ""
    return f"{heading}: {plural(len(view['input_ids']), 'token')}, {targets}{loss}"


def _lines(text: str) -> list[str]:
    text = _LAYOUT_CHARACTER.sub(lambda match: f"\\u{ord(match.group()):04x}", text)
    *ended_lines, last_line = text.split("\n")
    lines = [f"{line}↵" for line in ended_lines]
    if last_line:
        lines.append(last_line.rstrip(" ").ljust(len(last_line), "·"))
    return lines
