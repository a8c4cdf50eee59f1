"""Perplexity, accuracy, bits per byte, and the metrics that `evaluate` modules compute."""

import math
import re
import uuid
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_clm.errors import UserError, first_line

if TYPE_CHECKING:  # These two are slow to import, so each function imports what it needs.
    from datasets import Features
    from evaluate import EvaluationModule

_LARGEST_EXPONENT = 700  # math.exp overflows a little above it.
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


def perplexity(loss: float) -> float:
    if loss > _LARGEST_EXPONENT:
        return math.inf
    return math.exp(loss)


@cache
def accuracy_metric() -> "EvaluationModule":
    """evaluate's own accuracy needs the network, and every prediction in memory. This one takes counts."""
    import datasets
    import evaluate

    class TokenAccuracy(evaluate.Metric):
        def _info(self) -> evaluate.MetricInfo:
            count = {"dtype": "int64", "_type": "Value"}
            features = datasets.Features.from_dict({"correct": count, "predicted": count})
            return evaluate.MetricInfo(
                "The share of tokens that the model ranks first.", citation="", features=features
            )

        def _compute(self, correct: list[int], predicted: list[int]) -> dict[str, float]:
            return {"accuracy": sum(correct) / sum(predicted) if sum(predicted) else math.nan}

    return TokenAccuracy(keep_in_memory=True)


def load_modules(names: Sequence[str]) -> dict[str, "EvaluationModule"]:
    return {name: _load_module(name) for name in names}


def _load_module(name: str) -> "EvaluationModule":
    import evaluate

    try:
        module = evaluate.load(name, experiment_id=uuid.uuid4().hex)
    except Exception as error:  # A module's own code runs here.
        raise UserError(
            f"eval_metrics: cannot load {name!r}: {first_line(error)}. Without the network, give a path."
        ) from error
    for inputs in _accepted_inputs(module):
        if "predictions" not in inputs or "references" not in inputs:
            raise UserError(f"eval_metrics: {name} must take predictions and references, not {', '.join(inputs)}.")
    return module


def _accepted_inputs(module: "EvaluationModule") -> list["Features"]:
    """A module declares one form of input, or a list of them."""
    return module.features if isinstance(module.features, list) else [module.features]


def feed(
    module: "EvaluationModule", rows: Sequence[tuple[np.ndarray, np.ndarray]], tokenizer: PreTrainedTokenizerBase | None
) -> None:
    """Give a module (predicted, true) ids in the form that it declares: text, a list for each row, or single ids."""
    predictions = [predicted.tolist() for predicted, _ in rows]
    references = [true.tolist() for _, true in rows]
    declared = _accepted_inputs(module)[0]["predictions"]
    takes_text = getattr(declared, "dtype", None) == "string"
    takes_lists = hasattr(declared, "feature")
    if takes_text:
        if tokenizer is None:
            raise UserError(f"eval_metrics: {module.name} compares text, which needs a tokenizer. Set tokenizer_name.")
        predictions = tokenizer.batch_decode(predictions)
        references = tokenizer.batch_decode(references)
    elif not takes_lists:
        predictions = [token for row in predictions for token in row]
        references = [token for row in references for token in row]
    module.add_batch(predictions=predictions, references=references)


def results_of(name: str, module: "EvaluationModule") -> dict[str, float]:
    try:
        results = module.compute()
    except Exception as error:  # A module's own code runs here.
        raise UserError(
            f"eval_metrics: {name} failed: {first_line(error)}. Remove it, or wrap it in a module of your own."
        ) from error
    return {key: float(value) for key, value in results.items() if isinstance(value, int | float | np.number)}


def token_bytes(tokenizer: PreTrainedTokenizerBase, vocabulary: int) -> np.ndarray:
    """How many bytes of text each id stands for. A special token stands for none."""
    decoder = repr(getattr(getattr(tokenizer, "backend_tokenizer", None), "decoder", None))
    if "ByteLevel" in decoder or hasattr(tokenizer, "byte_encoder"):
        size_of = _size_of_byte_level_token
    elif "WordPiece" in decoder:
        size_of = _size_of_word_piece
    else:
        size_of = _size_of_sentence_piece

    sizes = np.zeros(max(vocabulary, len(tokenizer)), np.int64)
    for token, token_id in tokenizer.get_vocab().items():
        if token_id < len(sizes):
            sizes[token_id] = size_of(token)
    for token_id, added_token in tokenizer.added_tokens_decoder.items():
        if token_id < len(sizes):
            is_special = added_token.special or token_id in tokenizer.all_special_ids
            sizes[token_id] = 0 if is_special else len(added_token.content.encode())
    return sizes


def _size_of_byte_level_token(token: str) -> int:
    """Each character spells one byte."""
    return len(token)


def _size_of_word_piece(token: str) -> int:
    """A piece that does not continue a word follows a space."""
    if token.startswith("##"):
        return len(token.removeprefix("##").encode())
    return len(f" {token}".encode())


def _size_of_sentence_piece(token: str) -> int:
    if _BYTE_TOKEN.fullmatch(token):
        return 1
    return len(token.replace("▁", " ").encode())
