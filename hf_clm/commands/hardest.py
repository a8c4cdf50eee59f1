"""The documents that a model finds hardest, for `hf-clm eval --worst`."""

from collections.abc import Iterator, Mapping

import numpy as np
from transformers import PreTrainedTokenizerBase

from hf_clm.commands import ranking
from hf_clm.commands.ranking import RowWithText
from hf_clm.commands.row_finder import RowFinder
from hf_clm.commands.sample_view import loss_in_words
from hf_clm.data.collator import labels_in_loss
from hf_clm.data.reading.rows import IGNORED
from hf_clm.data.sampling import whole_blocks
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.sampling.samples import Samples
from hf_clm.data.sampling.windows import Windows
from hf_clm.system import ranks

_TOKENS_SHOWN = 200
_SUMS = np.dtype([("document", np.int64), ("loss", np.float64), ("targets", np.int64)])


class HardDocument(RowWithText):
    eval_set: str | None
    loss: float  # The mean over its targets.
    targets: int


class DocumentLosses:
    """Sums by document what an evaluation computes by sample. A document may lie in several samples, on any ranks."""

    def __init__(self, sets: Mapping[str, Samples | Windows]) -> None:
        self.sets = sets
        # For each sample that this rank has scored. The corpus may have far more documents than are evaluated.
        self._sums: dict[str, list[np.ndarray]] = {name: [] for name in sets}

    def add(self, name: str, index: int, token_losses: np.ndarray) -> None:
        samples = self.sets[name]
        by_token = np.empty(len(token_losses), _SUMS)
        by_token["document"] = samples.corpus.bounds.searchsorted(_tokens_of(samples, index), "right") - 1
        by_token["loss"] = token_losses
        by_token["targets"] = labels_in_loss(samples[index]) != IGNORED
        self._sums[name].append(_by_document([by_token]))

    def hardest(self, count: int, finder: RowFinder) -> list[HardDocument]:
        """Of all sets together, the hardest first. Every rank must call this."""
        documents = [document for name in self.sets for document in self._hardest_of(name, count, finder)]
        return sorted(documents, key=lambda document: ranking.badness(document["loss"]), reverse=True)[:count]

    def _hardest_of(self, name: str, count: int, finder: RowFinder) -> Iterator[HardDocument]:
        corpus = self.sets[name].corpus
        sums = _by_document(ranks.gather(_by_document(self._sums[name])))
        sums = sums[sums["targets"] > 0]
        means = sums["loss"] / sums["targets"]
        for place in np.argsort(-np.nan_to_num(means, nan=np.inf), kind="stable")[:count].tolist():
            document = int(sums["document"][place])
            yield HardDocument(
                **finder.find(corpus.places, int(corpus.bounds[document])),
                eval_set=name or None,
                loss=float(means[place]),
                targets=int(sums["targets"][place]),
                text=_start_of_targets(corpus, document, finder.tokenizer),
            )


def _by_document(parts: list[np.ndarray]) -> np.ndarray:
    """Sums with one entry for each document, in the corpus's order."""
    entries = np.concatenate([np.zeros(0, _SUMS), *parts])
    documents, places = np.unique(entries["document"], return_inverse=True)
    sums = np.empty(len(documents), _SUMS)
    sums["document"] = documents
    for name in ("loss", "targets"):
        sums[name] = np.bincount(places, weights=entries[name])
    return sums


def _tokens_of(samples: Samples | Windows, index: int) -> np.ndarray:
    """Where each of a sample's tokens lies in the corpus."""
    if isinstance(samples, Windows):
        window = samples.window(index)
        return np.arange(window.start, window.end)
    spans = samples.pieces.spans(np.array([index]))
    return whole_blocks.ranges(spans.starts, spans.ends - spans.starts)


def _start_of_targets(corpus: Corpus, document: int, tokenizer: PreTrainedTokenizerBase | None) -> str:
    """Chats begin alike, so their answers tell more than their start."""
    start, end = corpus.bounds[document : document + 2].tolist()
    if not corpus.has_labels:
        end = min(end, start + _TOKENS_SHOWN)
    tokens = corpus.read(start, end)
    ids = tokens.ids[tokens.labels_or_ids != IGNORED][:_TOKENS_SHOWN].tolist()
    if tokenizer is None or max(ids) >= len(tokenizer):
        return " ".join(map(str, ids))
    return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def as_text(documents: list[HardDocument], model: str) -> str:
    headings = ["loss", "targets"]
    cells = [[loss_in_words(document["loss"]), f"{document['targets']:,}"] for document in documents]
    if any(document["eval_set"] for document in documents):
        headings.append("set")
        cells = [[*figures, document["eval_set"] or ""] for figures, document in zip(cells, documents, strict=True)]
    return "\n".join([f"The hardest documents for {model}:", *ranking.row_table(headings, cells, documents)])
