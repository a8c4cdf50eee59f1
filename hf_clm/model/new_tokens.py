"""New entries and roles for a tokenizer's tokens, and rows for them in a model."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from tokenizers import AddedToken
from transformers import PreTrainedModel, PreTrainedTokenizerBase, set_seed

from hf_clm.errors import UserError, suggestion
from hf_clm.model.anatomy import vocabulary_layers, vocabulary_size
from hf_clm.system import console

_TOKENS_SHOWN = 5


class NewToken(NamedTuple):
    text: str
    id: int
    pieces: tuple[int, ...]  # the ids that the text had before


def add_to_tokenizer(tokenizer: PreTrainedTokenizerBase, texts: Sequence[str]) -> tuple[NewToken, ...]:
    """They are not special tokens, which decoding may skip, and are found in a text before it is normalized."""
    vocabulary = tokenizer.get_vocab()
    pieces = {text: _pieces_of(tokenizer, text) for text in texts}
    known = [text for text in texts if _is_one_token(tokenizer, text, pieces[text], vocabulary)]
    if known:
        console.note(f"add_tokens leaves as it is what the tokenizer has already: {listed(known)}.")
    new_texts = [text for text in texts if text not in known]
    tokenizer.add_tokens([AddedToken(text, special=False, normalized=False) for text in new_texts])

    added = tokenizer.get_added_vocab()
    for text in new_texts:
        # A byte-level decoder reads the letters of some alphabets as the bytes that they stand for in its vocabulary.
        decoded = str(tokenizer.decode([added[text]]))
        if decoded.strip() != text.strip():
            raise UserError(
                f"add_tokens: this tokenizer would decode {text!r} as {decoded!r}, so the model could never write it. "
                "Remove it, or spell it in ASCII."
            )
    return tuple(NewToken(text, added[text], tuple(pieces[text])) for text in new_texts)


def _pieces_of(tokenizer: PreTrainedTokenizerBase, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False)


def _is_one_token(tokenizer: PreTrainedTokenizerBase, text: str, pieces: list[int], vocabulary: dict[str, int]) -> bool:
    """A vocabulary may spell a token otherwise than its text does, as with Ġthe."""
    candidates = [vocabulary[text]] if text in vocabulary else []
    if len(pieces) == 1:
        candidates += pieces
    return any(tokenizer.decode([token_id]) == text for token_id in candidates)


def give_role(tokenizer: PreTrainedTokenizerBase, key: str, text: str) -> None:
    """`key` is eos_token or pad_token. The token becomes special at once, as it would in the saved tokenizer."""
    if text not in tokenizer.get_vocab():
        hint = suggestion(text, tokenizer.get_added_vocab())
        raise UserError(f"{key}: the tokenizer has no token {text!r}. To make it one, list it in add_tokens too.{hint}")
    tokenizer.add_special_tokens({key: text}, replace_extra_special_tokens=False)


def not_among(tokens: Sequence[NewToken], texts: Collection[str]) -> list[NewToken]:
    return [token for token in tokens if token.text not in texts]


def listed(texts: Sequence[str]) -> str:
    shown = ", ".join(repr(text) for text in texts[:_TOKENS_SHOWN])
    more = len(texts) - _TOKENS_SHOWN
    return f"{shown} and {more:,} more" if more > 0 else shown


def grow_at_random(model: PreTrainedModel, rows: int, seed: int) -> None:
    """For tokens that came with the tokenizer, whose pieces are not known. Their rows start near the mean of all."""
    size = vocabulary_size(model)
    set_seed(seed)
    model.resize_token_embeddings(rows)
    console.note(f"the embeddings grow from {size:,} to {rows:,} rows, to fit the tokenizer.")


@torch.no_grad()
def start_rows(model: PreTrainedModel, tokens: Sequence[NewToken]) -> None:
    """Set each token's rows to the mean of its pieces'. The model grows only if it has too few spare rows."""
    rows_needed = max(token.id for token in tokens) + 1
    if rows_needed > vocabulary_size(model):
        model.resize_token_embeddings(rows_needed, mean_resizing=False)
    first_new_id = min(token.id for token in tokens)
    for layer in vocabulary_layers(model).values():
        for parameter in layer.parameters(recurse=False):  # the weight, and a head's bias
            for token in tokens:
                # A tokenizer may drop a text, such as a space, without a trace.
                rows = parameter[list(token.pieces)] if token.pieces else parameter[:first_new_id]
                parameter[token.id] = rows.float().mean(dim=0)
