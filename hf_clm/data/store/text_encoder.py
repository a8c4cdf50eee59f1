"""Text to token ids, with each special token added once."""

from array import array
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from tokenizers import Encoding, Tokenizer
from transformers import PreTrainedTokenizerBase

from hf_clm.data.reading.rows import Fragment
from hf_clm.data.store.long_text import SHORTEST_LONG_TEXT, LongText, Window
from hf_clm.system import disk
from hf_clm.system.types import Json

_BATCH_BYTES = 1 << 18  # How much the tokenizer is given at once.
_OVERHEAD_BYTES = 16  # Each text counts as this much longer, so that a batch of very short texts stays small too.
_PROBE_TEXT = "a b"


class TextEncoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, end_of_text: int) -> None:
        self.tokenizer = tokenizer
        self.end_of_text = end_of_text
        self._backend = _copy_of_backend(tokenizer)
        prefix, suffix = self._special_tokens_around_text()
        if suffix[-1:] != [end_of_text]:
            suffix.append(end_of_text)
        # Each document starts with the prefix and ends with the suffix.
        self._prefix = array("I", prefix)
        self._suffix = array("I", suffix)
        self.fingerprint = self._fingerprint()
        if self._backend is not None:
            # We add the special tokens ourselves, so all it would do is to trim the spaces off the tokens' offsets.
            self._backend.post_processor = None

    def _fingerprint(self) -> str:
        """A digest of all that decides a text's tokens. It enters the token store's name and the run's identity."""
        if self._backend is not None:
            rules: Json = self._backend.to_str()
        else:
            rules = [type(self.tokenizer).__name__, self.tokenizer.get_vocab()]
        splits_special_tokens = getattr(self.tokenizer, "split_special_tokens", False)
        return disk.digest_of([rules, splits_special_tokens, self._prefix.tolist(), self._suffix.tolist()])

    def texts(self, values: Sequence[str | Fragment]) -> tuple[np.ndarray, np.ndarray]:
        """All the documents' ids, and how many each has. An empty document has none."""
        texts = [_text_to_tokenize(value) for value in values]
        # All the documents share one series of batches, which keeps the tokenizer's threads busy.
        tokenized_pieces = self.tokenize_each(_pieces_of(texts))
        ids = array("I")
        lengths = []
        for value, text in zip(values, texts, strict=True):
            start = len(ids)
            if isinstance(text, LongText):
                _append_windows(ids, text.windows(tokenized_pieces, self._tokenize))
            else:
                ids.fromlist(next(tokenized_pieces))
            if isinstance(value, Fragment):
                self._finish_fragment(ids, start, value)
            elif len(ids) == start or value.isspace():
                del ids[start:]
            else:
                self._add_prefix(ids, start)
                self._add_suffix(ids, start)
            lengths.append(len(ids) - start)
        return np.frombuffer(ids, np.int32), np.array(lengths, int)

    def frame(self, ids: array) -> int:
        """Add the special tokens of a document to one text's ids. Returns how many were put before them."""
        length = len(ids)
        self._add_prefix(ids, 0)
        added_before = len(ids) - length
        self._add_suffix(ids, 0)
        return added_before

    @property
    def gives_offsets(self) -> bool:
        return self._backend is not None

    def encodings_of(self, texts: Iterable[str]) -> Iterator[Encoding]:
        """Each text's tokens, with their places in it."""
        assert self._backend is not None
        for batch in _batches(texts):
            yield from self._backend.encode_batch(batch, add_special_tokens=False)

    # In the next three methods, `ids[start:]` are the tokens of the document at hand.

    def _add_prefix(self, ids: array, start: int) -> None:
        if self._prefix and ids[start : start + len(self._prefix)] != self._prefix:
            ids[start:start] = self._prefix

    def _add_suffix(self, ids: array, start: int) -> None:
        suffix_start = len(ids) - len(self._suffix)
        if suffix_start < start or ids[suffix_start:] != self._suffix:
            ids.extend(self._suffix)

    def _finish_fragment(self, ids: array, start: int, fragment: Fragment) -> None:
        """A fragment is tokenized with the text just before it, whose own tokens are stored already."""
        context = array("I", self._tokenize(fragment.before))
        if ids[start : start + len(context)] == context:
            del ids[start : start + len(context)]
        else:
            # A token spans the cut, so the fragment is tokenized again on its own.
            del ids[start:]
            _append_windows(ids, self.windows_of(fragment.text))
        is_first = not fragment.before
        is_last = not fragment.continues
        if is_first and is_last and len(ids) == start:
            return
        if is_first:
            self._add_prefix(ids, start)
        if is_last:
            self._add_suffix(ids, start)

    def _special_tokens_around_text(self) -> tuple[list[int], list[int]]:
        """What the tokenizer itself puts before a text, and after it."""
        bare = self._tokenize(_PROBE_TEXT)
        framed = list(self.tokenizer(_PROBE_TEXT)["input_ids"])
        for start in range(len(framed)):
            end = start + len(bare)
            if framed[start:end] == bare:
                return framed[:start], framed[end:]
        return [], []

    def tokenize_each(self, texts: Iterable[str]) -> Iterator[list[int]]:
        """This is lazy, since making a million Python integers at once costs a tenth of the tokenizer's own time."""
        for batch in _batches(texts):
            if self._backend is None:
                yield from self.tokenizer(batch, add_special_tokens=False)["input_ids"]
            else:
                for encoding in self._backend.encode_batch_fast(batch, add_special_tokens=False):
                    yield encoding.ids

    def _tokenize(self, text: str) -> list[int]:
        return next(self.tokenize_each([text]))

    def windows_of(self, text: str) -> Iterator[Window]:
        long_text = LongText(text)
        return long_text.windows(self.tokenize_each(long_text.pieces()), self._tokenize)


def _copy_of_backend(tokenizer: PreTrainedTokenizerBase) -> Tokenizer | None:
    """We tokenize with a copy, so that truncation or padding saved with the tokenizer cannot apply."""
    original = getattr(tokenizer, "backend_tokenizer", None)
    if original is None:
        return None
    backend = type(original).from_str(original.to_str())
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = original.encode_special_tokens
    return backend


def _text_to_tokenize(value: str | Fragment) -> str | LongText:
    text = value.before + value.text if isinstance(value, Fragment) else value
    return text if len(text) < SHORTEST_LONG_TEXT else LongText(text)


def _pieces_of(texts: Iterable[str | LongText]) -> Iterator[str]:
    for text in texts:
        if isinstance(text, LongText):
            yield from text.pieces()
        else:
            yield text


def _append_windows(ids: array, windows: Iterable[Window]) -> None:
    for window in windows:
        ids.fromlist(window.ids[window.kept])


def _batches(texts: Iterable[str]) -> Iterator[list[str]]:
    batch = []
    batch_bytes = 0
    for text in texts:
        batch.append(text)
        text_bytes = len(text) if text.isascii() else len(text.encode())
        batch_bytes += text_bytes + _OVERHEAD_BYTES
        if batch_bytes >= _BATCH_BYTES:
            yield batch
            batch = []
            batch_bytes = 0
    if batch:
        yield batch
