"""Preparing the data of a run: load each source, hold documents out, cut samples, and mix them."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from hf_clm.config.arguments import DataArguments
from hf_clm.data import ledger
from hf_clm.data.ledger import Account, Ledger
from hf_clm.data.preparation.block_size import packing_of
from hf_clm.data.preparation.first_looks import FirstLooks
from hf_clm.data.preparation.holdout import holdout_percentage
from hf_clm.data.preparation.identity import describe_stored, identity_of
from hf_clm.data.preparation.source_tokens import SourceTokens
from hf_clm.data.preparation.targets import TargetSettings
from hf_clm.data.reading.discovery import Source, Sources
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.sampling.packing import SPLIT, Packing
from hf_clm.data.sampling.pooled_source import source_class
from hf_clm.data.sampling.samples import Mixture, Samples, limited
from hf_clm.data.sampling.source_label import SourceLabel
from hf_clm.data.sampling.stream import Stream
from hf_clm.data.sampling.survey import nothing_to_predict
from hf_clm.data.tokenized import TokenizedSource
from hf_clm.errors import UserError
from hf_clm.system.types import JsonObject

TrainingSet: TypeAlias = Samples | Mixture | Stream
_UNNAMED = ""  # The name of an evaluation set that is the only one.


@dataclass
class Data:
    train: TrainingSet | None
    evaluation: dict[str, Samples]  # By name.
    ledger: Ledger
    identity: JsonObject  # All that decides the training samples. It is empty if the run does not train.
    trains_on_chats: bool = False  # Whether any training rows go through the chat template.

    @property
    def eval_dataset(self) -> Samples | dict[str, Samples] | None:
        """The evaluation sets in the form that Trainer takes."""
        if _UNNAMED in self.evaluation:
            return self.evaluation[_UNNAMED]
        return self.evaluation or None


@dataclass
class _LoadedSource:
    source: Source
    corpus: Corpus
    account: Account


@dataclass
class _EvaluationSet:
    samples: Samples
    account: Account


class Preparation:
    def __init__(
        self,
        options: DataArguments,
        tokenizer: PreTrainedTokenizerBase | None,
        config: PreTrainedConfig,
        vocab_size: int,
        cache: Path,
        overwrite: bool = False,
        quiet: bool = False,
        targets: TargetSettings | None = None,
    ) -> None:
        self.options = options
        self.config = config
        self._tokens = SourceTokens(
            options=options,
            tokenizer=tokenizer,
            config=config,
            vocab_size=vocab_size,
            cache=cache,
            overwrite=overwrite,
            quiet=quiet,
            targets=targets or TargetSettings.of_options(options),
        )

    @property
    def tokens(self) -> SourceTokens:
        return self._tokens

    def read_objects(self, sources: Sources, trains: bool) -> None:
        """Read the Python objects that go into the token store. All ranks call this together, before `prepare`."""
        stores_training_data = trains and not self.options.streaming
        stored = sources.train + sources.evaluation if stores_training_data else sources.evaluation
        self._tokens.learn_object_digests(stored)

    def is_prepared(self, source: Source) -> bool:
        return self._tokens.is_stored(source)

    def prepare(
        self,
        sources: Sources,
        trains: bool,
        eval_asked: bool,
        eval_declined: bool,
        seed: int | None,
        first_looks: FirstLooks | None = None,
    ) -> Data:
        """`seed` orders a stream, and is None for the data's own order. `first_looks` may have another rank's."""
        self._tokens.check_settings(sources)
        percentage = holdout_percentage(
            self.options.validation_split_percentage,
            has_eval_data=bool(sources.evaluation),
            eval_asked=eval_asked,
            eval_declined=eval_declined,
        )
        reads_training_data = trains or percentage > 0
        if reads_training_data and not sources.train:
            raise UserError(sources.no_train_split or "there is no training data. Set train_file or dataset_name.")
        for source in sources.train + sources.evaluation:
            self._tokens.check_source(source)

        train: TrainingSet | None = None
        train_accounts: list[Account] = []
        train_corpora: list[Corpus] = []
        contents: list[str] = []
        evaluation: list[_EvaluationSet] = []
        if trains and self.options.streaming:
            if percentage:
                raise UserError("streaming cannot hold documents out. Give a validation_file, or do not evaluate.")
            _check_streamable(sources.train)
            train_accounts = [self._new_account(source, self._packing(source)) for source in sources.train]
            first_looks = first_looks or FirstLooks()
            contents = first_looks.contents_of(sources.train, self._tokens)
            train = self._stream(sources.train, train_accounts, _labels(sources.train, contents), seed, first_looks)
        elif reads_training_data:
            loaded_sources = []
            for source, name in zip(sources.train, _metric_names(sources.train), strict=True):
                loaded = self._load(source, self._packing(source), holds_out=percentage > 0)
                if percentage:
                    evaluation.append(self._hold_out(loaded, percentage, name))
                loaded_sources.append(loaded)
            contents = [describe_stored(loaded.source, loaded.corpus) for loaded in loaded_sources]
            train = self._stored_training_set(loaded_sources, _labels(sources.train, contents))
            train_accounts = [loaded.account for loaded in loaded_sources]
            train_corpora = [loaded.corpus for loaded in loaded_sources]
        evaluation += [self._evaluation_set(source, train_corpora) for source in sources.evaluation]
        for each in evaluation:
            _require_targets([each.account])

        return Data(
            train=train,
            evaluation={each.account.name: each.samples for each in evaluation},
            ledger=ledger.combine(train=train_accounts, evaluation=[each.account for each in evaluation]),
            identity=identity_of(sources.train, contents, train_corpora, self._tokens) if trains else {},
            trains_on_chats=trains and any(self._tokens.holds_chats(source) for source in sources.train),
        )

    def _packing(self, source: Source) -> Packing:
        return packing_of(source, self.options, self.config, like_trl=self._tokens.targets.like_trl)

    def _evaluation_packing(self, source: Source) -> Packing:
        return packing_of(source, self.options.for_evaluation(), self.config, like_trl=self._tokens.targets.like_trl)

    def _new_account(self, source: Source, packing: Packing) -> Account:
        return Account(
            name=source.name,
            path=source.label,
            column=str(source.reading.kind),
            files=source.file_count,
            packing=packing,
            left_out=source.left_out,
            trained_on=self._tokens.trained_on(source),
            notes=source.notes,
        )

    def _load(self, source: Source, packing: Packing, holds_out: bool = False) -> _LoadedSource:
        corpus, tally = self._tokens.load(source, packing, holds_out=holds_out)
        account = self._new_account(source, packing)
        account.tally = tally
        return _LoadedSource(source, corpus, account)

    def _hold_out(self, loaded: _LoadedSource, percentage: float, name: str) -> _EvaluationSet:
        """Take a share of the documents out of `loaded`."""
        loaded.corpus, held_out = loaded.corpus.hold_out(percentage)
        samples = Samples(held_out, self._evaluation_packing(loaded.source), limit=self.options.max_eval_samples)
        return _EvaluationSet(samples, loaded.account.hold_out(name, kept=loaded.corpus, held_out=samples))

    def _evaluation_set(self, source: Source, train_corpora: list[Corpus]) -> _EvaluationSet:
        loaded = self._load(source, self._evaluation_packing(source))
        samples = Samples(loaded.corpus, loaded.account.packing, limit=self.options.max_eval_samples)
        loaded.account.record_samples(samples)
        counts = [loaded.corpus.shared_with(corpus) for corpus in train_corpora]
        known = [count for count in counts if count is not None]
        if known or not counts:
            # A document that several training sources hold is counted for each, so the sum needs a cap.
            loaded.account.also_in_train = min(sum(known), loaded.corpus.documents)
        return _EvaluationSet(samples, loaded.account)

    def _stored_training_set(self, loaded_sources: list[_LoadedSource], labels: list[SourceLabel]) -> Samples | Mixture:
        datasets = [
            Samples(loaded.corpus, loaded.account.packing, label=label)
            for loaded, label in zip(loaded_sources, labels, strict=True)
        ]
        datasets = limited(datasets, self.options.max_train_samples)
        for loaded, samples in zip(loaded_sources, datasets, strict=True):
            loaded.account.record_samples(samples)
            if not len(samples):
                _require_targets([loaded.account])
        _require_targets([loaded.account for loaded in loaded_sources])
        if len(datasets) == 1:
            return datasets[0]
        # Either all the sources have a weight, or none has.
        weights = [loaded.source.weight for loaded in loaded_sources if loaded.source.weight is not None]
        mixture = Mixture(datasets, weights or None)
        for number, loaded in enumerate(loaded_sources):
            loaded.account.share = float(mixture.shares[number])
            loaded.account.repeats = mixture.draws[number] / len(datasets[number])
        return mixture

    def _stream(
        self,
        sources: list[Source],
        accounts: list[Account],
        labels: list[SourceLabel],
        seed: int | None,
        first_looks: FirstLooks,
    ) -> Stream:
        streamed_sources = []
        looks = []
        without_target = []
        for source, account, label in zip(sources, accounts, labels, strict=True):
            streamed = source_class(account.packing)(
                inputs=source.inputs,
                encoder=self._tokens.encoder(source),
                packing=account.packing,
                limit=self.options.max_train_samples,
                label=label,
            )
            streamed_sources.append(streamed)
            look = first_looks.at(streamed, account)
            looks.append(look)
            if look.lacks_targets:
                without_target.append(nothing_to_predict(source.label, account.packing, look.cuts))
        if len(without_target) == len(sources):
            raise without_target[0]
        weights = [
            source.weight or streamed.default_weight for source, streamed in zip(sources, streamed_sources, strict=True)
        ]
        stream = Stream(streamed_sources, weights, window=self.options.shuffle_buffer, seed=seed)
        stream.typical_length = sum(look.tokens for look in looks) / sum(look.samples for look in looks)
        return stream


def _check_streamable(sources: list[Source]) -> None:
    for source in sources:
        if isinstance(source, TokenizedSource):
            raise UserError(
                f"streaming tokenizes rows as it trains, and {source.label} holds tokens already. "
                "They are read in place, only as they are needed, so set streaming: false. "
                "Rows in the same mixture are then tokenized before training."
            )


def _require_targets(accounts: list[Account]) -> None:
    """Raise unless one of these stored sources has a target."""
    errors = []
    for account in accounts:
        assert account.survey is not None
        # Splitting keeps nearly all targets, so they lie where an estimate has not looked.
        if account.survey.target_share or (account.survey.is_estimate and account.packing.too_long == SPLIT):
            return
        errors.append(nothing_to_predict(account.path, account.packing, account.survey.cuts))
    raise errors[0]


def _labels(sources: list[Source], contents: list[str]) -> list[SourceLabel]:
    by_source = zip(sources, _metric_names(sources), contents, strict=True)
    return [SourceLabel(name=name, path=source.label, content=content) for source, name, content in by_source]


def _metric_names(sources: list[Source]) -> list[str]:
    """A name of its own for each source of a mixture, also where two differ only in what a metric cannot hold."""
    if len(sources) == 1:
        return [_UNNAMED]
    plain_names = [re.sub(r"[^\w.-]+", "_", source.name).strip("_") for source in sources]
    names: list[str] = []
    for number, plain_name in enumerate(plain_names, start=1):
        name = plain_name
        while not name or name in names or (name != plain_name and name in plain_names):
            name = f"{name or 'source'}_{number}"
        names.append(name)
    return names
