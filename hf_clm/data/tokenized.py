"""Sources that are tokens already. They are read where they lie, and nothing of them goes into the token store."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from hf_clm.config.arguments import DataArguments
from hf_clm.data.reading.sources import Source
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.sampling.packing import Packing
from hf_clm.data.store.tally import Tally


@dataclass(frozen=True)
class Loading:
    """What a source may need to know of the run that loads it."""

    options: DataArguments
    tokenizer: PreTrainedTokenizerBase | None
    tokenizer_fingerprint: Callable[[], str]  # It copies the tokenizer, so it is taken only on demand.
    config: PreTrainedConfig
    vocab_size: int
    cache: Path
    quiet: bool
    holds_out: bool = False  # Whether some of the source's documents will be held out.


@dataclass
class TokenizedSource(Source, ABC):
    """It has no `inputs`. Its `reading.kind` is that of the rows that the tokens were made of, or else input_ids."""

    def check(self, loading: Loading) -> None:
        """Refuse what does not fit the run. All sources are asked before any is loaded or tokenized."""

    @abstractmethod
    def load(self, loading: Loading, packing: Packing) -> tuple[Corpus, Tally]: ...

    def describe(self, corpus: Corpus) -> str | None:
        """Its content, for the run's identity. None describes it by `corpus`, which is what it trains on."""
        return None

    def digest_of_documents(self, corpus: Corpus, packing: Packing) -> str | None:
        """For the identity, if `describe` leaves out where the documents lie, and the samples depend on that."""
        return None

    def holds_chats(self) -> bool:
        """Whether its rows went through the chat template."""
        return False

    def trained_on(self) -> str | None:
        """Which tokens are targets, for the plan. None if all are."""
        return None

    def as_last_released(self) -> Source:
        return self

    def as_first_released(self) -> Source:
        return self
