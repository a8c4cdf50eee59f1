"""A sample as `hf-clm inspect` shows it: its tokens as text, in spans that are all targets or all context."""

import itertools
import os.path
import re
from typing import NotRequired, TypedDict, cast

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_clm.commands.sample_choice import ChosenSample
from hf_clm.data.collator import labels_in_loss
from hf_clm.data.reading.rows import IGNORED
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


class SampleView(TypedDict):
    """What --json prints for a sample."""

    split: str  # "train" or "eval"
    eval_set: str | None
    source: str | None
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


def view_of(chosen: ChosenSample, tokenizer: PreTrainedTokenizerBase | None) -> SampleView:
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
    )
    if "position_ids" in chosen.sample:
        view["position_ids"] = chosen.sample["position_ids"].tolist()
    return view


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


def as_text(view: SampleView) -> str:
    lines = [_heading(view)]
    row_starts = view["row_starts"]
    for span in view["spans"]:
        if len(row_starts) > 1 and span["start"] in row_starts:
            isolated = ", isolated" if "position_ids" in view else ""
            lines.append(f"  --------+-- row {row_starts.index(span['start']) + 1} of {len(row_starts)}{isolated}")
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
    if view["source"]:
        heading += f" ({view['source']})"
    targets = plural(view["targets"], "target") if view["targets"] else "no target, so it is skipped"
    return f"{heading}: {plural(len(view['input_ids']), 'token')}, {targets}"


def _lines(text: str) -> list[str]:
    text = _LAYOUT_CHARACTER.sub(lambda match: f"\\u{ord(match.group()):04x}", text)
    *ended_lines, last_line = text.split("\n")
    lines = [f"{line}↵" for line in ended_lines]
    if last_line:
        lines.append(last_line.rstrip(" ").ljust(len(last_line), "·"))
    return lines
