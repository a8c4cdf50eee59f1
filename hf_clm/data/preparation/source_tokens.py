"""A source's way to tokens: the encoder that fits its rows, and the token store that keeps the result."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from hf_clm.config.arguments import DataArguments
from hf_clm.data import ledger
from hf_clm.data.preparation.block_size import packing_of
from hf_clm.data.preparation.targets import TargetSettings
from hf_clm.data.reading.discovery import Source, Sources
from hf_clm.data.reading.inputs import StoredInput
from hf_clm.data.reading.objects import ObjectInput, RecordedInput
from hf_clm.data.reading.rows import IDS, MESSAGES, Reading
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.store.encoder import Encoder
from hf_clm.data.store.location import writing_to
from hf_clm.data.store.tally import Tally
from hf_clm.data.store.text_encoder import TextEncoder
from hf_clm.data.store.token_store import TokenStore
from hf_clm.errors import UserError
from hf_clm.model.tokenizer import end_of_text
from hf_clm.system import ranks

_MOST_DEFAULT_THREADS = 16


@dataclass
class SourceTokens:
    options: DataArguments
    tokenizer: PreTrainedTokenizerBase | None  # Rows of ids need none.
    config: PreTrainedConfig
    vocab_size: int
    cache: Path
    overwrite: bool
    quiet: bool
    targets: TargetSettings
    _object_digests: dict[ObjectInput, str] = field(default_factory=dict)

    @cached_property
    def text_encoder(self) -> TextEncoder:
        """All sources share one, since making it copies the tokenizer."""
        assert self.tokenizer is not None
        return TextEncoder(self.tokenizer, end_of_text(self.tokenizer, self.config))

    def encoder(self, source: Source) -> Encoder:
        encoder = Encoder(
            reading=source.reading,
            vocab_size=self.vocab_size,
            assistant_only=self.options.assistant_only_loss,
            skip_bad_rows=self.options.skip_bad_rows,
            threads=self.options.preprocessing_num_workers or min(_MOST_DEFAULT_THREADS, os.cpu_count() or 1),
        )
        if source.reading.kind != IDS:
            encoder.text = self.text_encoder
        elif packing_of(source, self.options, self.config).packed:
            encoder.end_ids_with = end_of_text(self.tokenizer, self.config)
        return encoder

    def check_settings(self, sources: Sources) -> None:
        if self.options.assistant_only_loss and MESSAGES not in sources.kinds():
            raise UserError("assistant_only_loss needs rows with messages, and the data has none. Remove it.")

    def is_stored(self, source: Source) -> bool:
        return self._store(source).has_all(self._stored_inputs(source))

    def load(self, source: Source) -> tuple[Corpus, Tally]:
        """The source's documents, after tokenizing those that the store lacks."""
        store = self._store(source)
        documents, tally = store.load(self._stored_inputs(source), overwrite=self.overwrite, quiet=self.quiet)
        if not tally.tokens:
            why = "it has no rows"
            if tally.skipped:
                why = f"all its rows were skipped ({ledger.describe_skipped(tally.skipped)})"
            raise UserError(f"{source.label}: the data set is empty: {why}. Check the files.")
        return Corpus.of(documents), tally

    def learn_object_digests(self, sources: list[Source]) -> None:
        """The store knows a Python object by its rows. One process of each node reads them, and tells the others."""
        objects: list[tuple[ObjectInput, Reading]] = []
        for source in sources:
            objects += [(item, source.reading) for item in source.inputs if isinstance(item, ObjectInput)]
        if not objects:
            return
        digests_read_here: list[str] = []

        def read() -> None:
            for object_input, reading in objects:
                digests_read_here.append(self._digest(object_input, reading))

        ranks.run_and_share(read, here=ranks.is_local_main())
        # A node's ranks are consecutive, so its reader is the last one up to this rank that has read anything.
        up_to_this_rank = ranks.gather(digests_read_here)[: ranks.rank() + 1]
        digests_of_readers = [digests for digests in up_to_this_rank if digests]
        object_inputs = [object_input for object_input, _ in objects]
        self._object_digests = dict(zip(object_inputs, digests_of_readers[-1], strict=True))

    def _store(self, source: Source) -> TokenStore:
        return TokenStore(self.cache, self.encoder(source))

    def _digest(self, object_input: ObjectInput, reading: Reading) -> str:
        if object_input in self._object_digests:
            return self._object_digests[object_input]
        with writing_to(self.cache):
            return object_input.recorded(reading, self.cache).digest

    def _stored_inputs(self, source: Source) -> list[StoredInput]:
        inputs: list[StoredInput] = []
        for item in source.inputs:
            if isinstance(item, ObjectInput) and not source.known_by_pickle:
                inputs.append(RecordedInput(item, self._digest(item, source.reading), self.cache))
            else:
                inputs.append(item)
        return inputs
