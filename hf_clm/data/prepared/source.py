"""A prepared corpus as a source of a run."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from hf_clm.data.prepared import layout, opening
from hf_clm.data.prepared.manifest import Facts
from hf_clm.data.prepared.opening import Part
from hf_clm.data.reading.rows import IDS
from hf_clm.data.reading.sources import Sources
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.sampling.packing import Packing
from hf_clm.data.store.tally import Tally
from hf_clm.data.tokenized import Loading, TokenizedSource
from hf_clm.errors import UserError
from hf_clm.model.tokenizer import end_of_text


@dataclass
class PreparedSource(TokenizedSource):
    parts: list[Part] = field(default_factory=list)  # They are read as one, and hold one kind of row.

    @property
    def facts(self) -> Facts:
        return self.parts[0].facts

    @property
    def file_count(self) -> int:
        return sum(part.stored["inputs"] for part in self.parts)

    @property
    def has_chosen_split(self) -> bool:
        return any(key in self.facts["settings"] for key in ("dataset_train_split", "dataset_test_split"))

    def files(self) -> list[Path]:
        """Those that a run could otherwise overwrite."""
        folders = [part.corpus.folder.path for part in self.parts]
        names = (layout.MANIFEST, layout.LEDGER)
        return [folder / name for folder in folders if isinstance(folder, Path) for name in names]

    def holds_chats(self) -> bool:
        return any(part.facts["holds_chats"] for part in self.parts)

    def trained_on(self) -> str | None:
        return self.facts["trained_on"]

    def check(self, loading: Loading) -> None:
        for part in self.parts:
            tally = part.stored["tally"]
            if tally["largest_id"] >= loading.vocab_size:
                raise UserError(
                    f"{part.label} holds token id {tally['largest_id']}, from {tally['largest_id_at']}, which is "
                    f"outside the model's vocabulary of {loading.vocab_size}. Was it made with another tokenizer?"
                )

    def load(self, loading: Loading, packing: Packing) -> tuple[Corpus, Tally]:
        is_ids = self.reading.kind == IDS
        as_given = is_ids and (loading.options.packing is not True or packing.like_trl)
        total = Tally()
        for part in self.parts:
            if not as_given:
                _check_end_of_text(part, loading)
            total.add(part.tally(as_given=as_given))
        if not total.tokens:
            raise UserError(f"{self.label}: the data set is empty: all its rows were skipped. Check its ledger.json.")
        corpora = [part.open(loading.cache, as_given=as_given) for part in self.parts]
        return opening.joined(corpora, loading.cache, self.label), total


def prepared_among(sources: Sources) -> list[PreparedSource]:
    """Those for training come first."""
    return [source for source in sources.train + sources.evaluation if isinstance(source, PreparedSource)]


def _check_end_of_text(part: Part, loading: Loading) -> None:
    stored, wanted = part.facts["end_of_text"], end_of_text(loading.tokenizer, loading.config)
    if stored is None:
        raise UserError(
            f"packing: true ends each row of ids with an end-of-text token, and {part.label} was prepared for a model "
            "without one. Set packing: whole or false, or prepare it again for this model."
        )
    if stored != wanted:
        tokenizer = loading.tokenizer
        fix = f"Set config_overrides: {{eos_token_id: {stored}}}"
        if tokenizer is not None and tokenizer.eos_token_id is not None and stored < len(tokenizer):
            fix = f"Set eos_token: {json.dumps(tokenizer.convert_ids_to_tokens(stored), ensure_ascii=False)}"
        raise UserError(
            f"the documents of {part.label} end with token {stored}, and this run's end-of-text token is {wanted}. "
            f"{fix}, or prepare the corpus again for this model."
        )
    if stored >= loading.vocab_size:
        raise UserError(
            f"the documents of {part.label} end with token {stored}, which is outside the model's vocabulary of "
            f"{loading.vocab_size}. Prepare the corpus again for this model."
        )
