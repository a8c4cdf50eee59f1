"""What decides a tokenizer's tokens, in a form that saving it again or renaming it does not change."""

import json

from transformers import PreTrainedTokenizerBase

from hf_clm.system import disk
from hf_clm.system.types import Json, JsonObject

VOCABULARY = "vocabulary"
ADDED_TOKENS = "added tokens"
FRAME = "tokens around a text"
_WITHOUT_EFFECT_ON_IDS = ("trim_offsets",)


def digests_of(tokenizer: PreTrainedTokenizerBase) -> dict[str, str]:
    """Each key is also the word for its trait in messages."""
    return {name: disk.digest_of(value) for name, value in _traits(tokenizer).items()}


def _traits(tokenizer: PreTrainedTokenizerBase) -> JsonObject:
    splits_special_tokens = getattr(tokenizer, "split_special_tokens", False)
    added = {
        token_id: [
            token.content,
            token.lstrip,
            token.rstrip,
            token.single_word,
            token.normalized,
            token.special and splits_special_tokens,
        ]
        for token_id, token in tokenizer.added_tokens_decoder.items()
    }
    traits: JsonObject = {
        VOCABULARY: {token: token_id for token, token_id in tokenizer.get_vocab().items() if token_id not in added},
        ADDED_TOKENS: added,
        FRAME: tokenizer("")["input_ids"],
    }
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        return traits | {"model": type(tokenizer).__name__}
    stored = json.loads(backend.to_str())
    model = stored["model"]
    if isinstance(model.get("vocab"), dict):  # A list also holds the scores of a Unigram model.
        del model["vocab"]
    return traits | {
        "merges": model.pop("merges", None),
        "model": _without_unset(model),
        "normalizer": _without_unset(stored["normalizer"]),
        "pre-tokenizer": _without_unset(stored["pre_tokenizer"]),
    }


def _without_unset(value: Json) -> Json:
    """Versions of the library write an unset option as null, as false, as an empty text, or not at all."""
    if isinstance(value, list):
        return [_without_unset(item) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {
        key: _without_unset(item)
        for key, item in value.items()
        if item not in (None, "", []) and item is not False and key not in _WITHOUT_EFFECT_ON_IDS
    }
    return None if kept == {"type": "Sequence"} else kept
