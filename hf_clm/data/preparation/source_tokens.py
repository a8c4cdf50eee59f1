"""A source's way to tokens: the encoder that fits its rows, and the token store that keeps the result."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from hf_clm.config.arguments import DataArguments
from hf_clm.data import ledger
from hf_clm.data.preparation.targets import TargetSettings
from hf_clm.data.reading.conversation import Conversation
from hf_clm.data.reading.discovery import Source, Sources
from hf_clm.data.reading.inputs import StoredInput
from hf_clm.data.reading.objects import ObjectInput, RecordedInput
from hf_clm.data.reading.rows import CHAT_KINDS, IDS, MESSAGES, PROMPT, Reading
from hf_clm.data.reading.settling import FIRST_ROWS_BYTES
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.sampling.packing import Packing
from hf_clm.data.store.chat_encoder import RULES_VERSION, ChatEncoder
from hf_clm.data.store.encoder import MOST_DEFAULT_THREADS, Encoder
from hf_clm.data.store.former_chats import may_keep_former_tokens
from hf_clm.data.store.location import writing_to
from hf_clm.data.store.tally import Tally
from hf_clm.data.store.text_encoder import TextEncoder
from hf_clm.data.store.token_store import TokenStore
from hf_clm.data.tokenized import Loading, TokenizedSource
from hf_clm.errors import UserError
from hf_clm.model.chat_template.rendering import check_variables
from hf_clm.model.tokenizer import end_of_text
from hf_clm.system import console, ranks
from hf_clm.system.cores import usable_cores
from hf_clm.system.types import JsonObject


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
    _chat_encoders: dict[str | None, ChatEncoder] = field(default_factory=dict)

    @cached_property
    def text_encoder(self) -> TextEncoder:
        """All sources share one, since making it copies the tokenizer."""
        assert self.tokenizer is not None
        return TextEncoder(self.tokenizer, end_of_text(self.tokenizer, self.config))

    @cached_property
    def loading(self) -> Loading:
        return Loading(
            options=self.options,
            tokenizer=self.tokenizer,
            tokenizer_fingerprint=lambda: self.text_encoder.fingerprint,
            config=self.config,
            vocab_size=self.vocab_size,
            cache=self.cache,
            quiet=self.quiet,
        )

    def encoder(self, source: Source) -> Encoder:
        encoder = Encoder(
            reading=source.reading,
            vocab_size=self.vocab_size,
            assistant_only=self.targets.answers_only(source.reading.kind),
            skip_bad_rows=self.options.skip_bad_rows,
            threads=self.options.preprocessing_num_workers or min(MOST_DEFAULT_THREADS, usable_cores()),
        )
        if source.reading.kind != IDS:
            encoder.text = self.text_encoder
        elif self.options.packing is True and not self.targets.like_trl:
            encoder.end_ids_with = end_of_text(self.tokenizer, self.config)
        if source.reading.makes_chats:
            encoder.chats = self._chat_encoder(source.reading.kind)
        return encoder

    def holds_chats(self, source: Source) -> bool:
        """Whether its rows go through the chat template. Prompts may be texts or turns, and the first row tells."""
        if isinstance(source, TokenizedSource):
            return source.holds_chats()
        reading = source.reading
        if reading.kind == MESSAGES:
            return True
        if reading.kind not in CHAT_KINDS or reading.prompt_format:
            return False
        if reading.kind != PROMPT:
            return True
        first_rows = replace(reading, looks_ahead=True, chunk_bytes=FIRST_ROWS_BYTES)
        for item in source.inputs:
            for chunk in item.chunks(first_rows, None):
                for value in chunk.parse().values:
                    return isinstance(value, Conversation)
        return False

    def trained_on(self, source: Source) -> str | None:
        if isinstance(source, TokenizedSource):
            return source.trained_on()
        return self.targets.describe(source.reading.kind)

    def check_source(self, source: Source) -> None:
        """Raise for an unfit tokenizer or chat template, which the user should learn before the slow work."""
        if isinstance(source, TokenizedSource):
            source.check(self.loading)
        else:
            self.encoder(source).token_rules()

    def check_settings(self, sources: Sources) -> None:
        """Refuse or note what cannot act on these sources, before the slow work."""
        self.targets.check(sources.kinds())
        variables = self.options.chat_template_kwargs or {}
        try:
            check_variables(variables)
        except ValueError as error:
            raise UserError(str(error)) from error

        of_rows = [source for source in sources.train + sources.evaluation if not isinstance(source, TokenizedSource)]
        encoders = [self.encoder(source) for source in of_rows if self.holds_chats(source)]
        # Asking for a template refuses an unfit one. All the sources have the same.
        templates = [encoder.chats.template for encoder in encoders if encoder.chats]
        if variables and not any(map(self.holds_chats, sources.train + sources.evaluation)):
            console.note("chat_template_kwargs has no effect: no rows go through the chat template.")
        for name in variables:
            if templates and not re.search(rf"\b{re.escape(name)}\b", templates[0].source):
                console.note(f"chat_template_kwargs: {name} has no effect: the chat template does not read it.")

    def streamed_token_rules(self, source: Source) -> JsonObject:
        """For the run's identity. Streamed chats keep the first rules' digest, and so their default run folder."""
        encoder = self.encoder(source)
        return encoder.token_rules(as_first_chat_rules=may_keep_former_tokens(encoder))

    def streamed_chat_rules(self, sources: Sequence[Source]) -> JsonObject:
        """The key of the run's identity that tells a stream of chats from one that began under the first rules."""
        if self.options.streaming and any(may_keep_former_tokens(self.encoder(source)) for source in sources):
            return {"chat rules": RULES_VERSION}
        return {}

    def is_stored(self, source: Source) -> bool:
        if isinstance(source, TokenizedSource):
            return True
        inputs = self._stored_inputs(source)
        return TokenStore.for_inputs(self.cache, self.encoder(source), inputs).has_all(inputs)

    def load(self, source: Source, packing: Packing, holds_out: bool = False) -> tuple[Corpus, Tally]:
        """The source's documents, after tokenizing those that the store lacks."""
        if isinstance(source, TokenizedSource):
            return source.load(replace(self.loading, holds_out=holds_out), packing)
        inputs = self._stored_inputs(source)
        store = TokenStore.for_inputs(self.cache, self.encoder(source), inputs)
        documents, tally = store.load(inputs, overwrite=self.overwrite, quiet=self.quiet, used_for=source.label)
        if not tally.tokens:
            why = "it has no rows"
            if tally.skipped:
                why = f"all its rows were skipped ({ledger.describe_skipped(tally.skipped)})"
            advice = f"The first: {tally.first_bad[0]}" if tally.first_bad else "Check the files."
            raise UserError(f"{source.label}: the data set is empty: {why}. {advice}")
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

    def _chat_encoder(self, kind: str | None) -> ChatEncoder:
        """One for each kind of row, since each has to try its template out."""
        if kind not in self._chat_encoders:
            self._chat_encoders[kind] = ChatEncoder(
                tokenizer=self.text_encoder.tokenizer,
                end_of_text=self.text_encoder.end_of_text,
                variables=self.options.chat_template_kwargs or {},
                answers_only=self.targets.answers_only(kind),
                completions_only=self.targets.completions_only(kind),
                like_trl=self.targets.like_trl,
                template_name=self.targets.template_name,
            )
        return self._chat_encoders[kind]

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
