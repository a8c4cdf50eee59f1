"""From sources to the samples of a run, with the ledger that accounts for them."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hf_clm.config.arguments import DataArguments
from hf_clm.data import ledger
from hf_clm.data.reading.discovery import Source, Sources
from hf_clm.data.reading.inputs import StoredInput
from hf_clm.data.reading.objects import ObjectInput, RecordedInput
from hf_clm.data.reading.rows import IDS, MESSAGES, TEXT, Reading
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.sampling.samples import Mixture, Samples
from hf_clm.data.sampling.stream import Stream, StreamedSource
from hf_clm.data.store.encoder import Encoder
from hf_clm.data.store.text_encoder import TextEncoder
from hf_clm.data.store.token_store import TokenStore, recipe_of, writing_to
from hf_clm.errors import UserError
from hf_clm.model.anatomy import context_length
from hf_clm.model.tokenizer import end_of_text
from hf_clm.system import console, disk, ranks

_DEFAULT_BLOCK = 1024
_DEFAULT_HOLDOUT = 5


@dataclass
class Data:
    train: Any = None  # Samples, a Mixture or a Stream
    evaluation: dict[str, Any] = field(default_factory=dict)  # by name; the one unnamed set is ""
    ledger: dict[str, Any] = field(default_factory=dict)
    identity: dict[str, Any] = field(default_factory=dict)  # all that decides the training samples

    @property
    def eval_dataset(self) -> Any:
        return self.evaluation.get("", self.evaluation or None)


def cache_folder(cache_dir: str | None) -> Path:
    from huggingface_hub import constants

    return Path(cache_dir or constants.HF_HOME).expanduser() / "hf-clm"


def check_cache_folder(cache_dir: str | None) -> None:
    """Before the first download. Whether it can be written shows later, since a full store needs no writing."""
    folder = cache_folder(cache_dir)
    for path in (folder, *folder.parents):
        if os.path.isdir(path):
            return
        if os.path.lexists(path):
            key = "cache_dir" if cache_dir else "HF_HOME"
            raise UserError(f"cannot write the token store {folder}: {path} is not a folder. Set {key} to a folder.")


def check_block_size(block_size: int | None, config: Any) -> None:
    context = context_length(config)
    if block_size and context and block_size > context:
        raise UserError(
            f"block_size {block_size} is longer than the model's context of {context}. "
            f"Set block_size to {context} or less."
        )


@dataclass
class Preparation:
    options: DataArguments
    tokenizer: Any
    config: Any
    vocab_size: int
    cache: Path
    overwrite: bool = False
    quiet: bool = False
    digests: dict[int, str] = field(default_factory=dict)  # of the objects' rows, by the input's id

    def __post_init__(self) -> None:
        self._text: TextEncoder | None = None

    def prepare(self, sources: Sources, trains: bool, eval_asked: bool, eval_declined: bool, seed: int | None) -> Data:
        """`seed` orders a stream, and is None for the data's own order."""
        options, data = self.options, Data()
        if options.assistant_only_loss and MESSAGES not in sources.kinds():
            raise UserError("assistant_only_loss needs rows with messages, and the data has none. Remove it.")
        percentage = options.validation_split_percentage
        if percentage and (sources.evaluation or eval_declined):
            why = "there is evaluation data" if sources.evaluation else "evaluation is turned off"
            console.note(f"validation_split_percentage has no effect: {why}.")
        if sources.evaluation or eval_declined:
            percentage = 0
        elif percentage is None:
            percentage = _DEFAULT_HOLDOUT if eval_asked else 0
        if eval_asked and not sources.evaluation and not percentage:
            raise UserError(
                "evaluation is asked for, but validation_split_percentage is 0. Raise it, or give a validation_file."
            )
        if (trains or percentage) and not sources.train:
            raise UserError(sources.no_train_split or "there is no training data. Set train_file or dataset_name.")
        for source in (*sources.train, *sources.evaluation):
            self._encoder(source).recipe()  # its errors come before any tokenizing

        accounts: dict[str, list[ledger.Account]] = {"train": [], "eval": []}
        corpora: list[Corpus] = []
        if options.streaming and trains:
            if percentage:
                raise UserError("streaming cannot hold documents out. Give a validation_file, or do not evaluate.")
            data.train = self._stream(sources.train, seed)
            accounts["train"] = [self._account(source) for source in sources.train]
        elif trains or percentage:
            for source in sources.train:
                corpus, account = self._load(source)
                if percentage:
                    corpus, held = corpus.hold_out(percentage)
                    name = ledger.metric_name(source.name) if len(sources.train) > 1 else ""
                    data.evaluation[name] = self._samples(source, held, options.max_eval_samples)
                    accounts["eval"].append(account.hold_out(name, corpus, data.evaluation[name]))
                corpora.append(corpus)
                accounts["train"].append(account)
            data.train = self._mixed(sources.train, corpora, accounts["train"])
        for source in sources.evaluation:
            corpus, account = self._load(source)
            data.evaluation[source.name] = account.cut_into(self._samples(source, corpus, options.max_eval_samples))
            account.also_in_train = min(corpus.documents, sum(corpus.shared_with(other) for other in corpora))
            accounts["eval"].append(account)
        data.ledger = ledger.combine(accounts)
        if trains:
            data.identity = self._identity(sources.train, corpora)
        return data

    def _packed(self, source: Source) -> bool:
        return source.reading.kind == TEXT if self.options.packing is None else self.options.packing

    def _block_size(self, source: Source) -> int:
        context = context_length(self.config)
        if self._packed(source):
            return self.options.block_size or min(_DEFAULT_BLOCK, context or _DEFAULT_BLOCK)
        return self.options.block_size or context or (2**31 if source.reading.kind == IDS else _DEFAULT_BLOCK)

    def _encoder(self, source: Source) -> Encoder:
        threads = self.options.preprocessing_num_workers or min(16, os.cpu_count() or 1)
        encoder = Encoder(
            source.reading,
            self.vocab_size,
            None,
            None,
            self.options.assistant_only_loss,
            self.options.skip_bad_rows,
            threads,
        )
        if source.reading.kind != IDS:
            encoder.text = self._text = self._text or TextEncoder(
                self.tokenizer, end_of_text(self.tokenizer, self.config)
            )
        elif self._packed(source):
            encoder.end_ids_with = end_of_text(self.tokenizer, self.config)
        return encoder

    def _account(self, source: Source) -> ledger.Account:
        return ledger.Account(
            source.name,
            source.label,
            str(source.reading.kind),
            len(source.inputs),
            self._packed(source),
            self._block_size(source),
            source.left_out,
        )

    def is_prepared(self, source: Source) -> bool:
        return TokenStore(self.cache, self._encoder(source)).holds(self._stored_inputs(source))

    def read_objects(self, sources: Sources, trains: bool) -> None:
        """Learn the digests of the objects that go into the token store. One process of each node reads them."""
        stored = [*([] if self.options.streaming or not trains else sources.train), *sources.evaluation]
        objects = [(file, s.reading) for s in stored for file in s.inputs if isinstance(file, ObjectInput)]
        if not objects:
            return
        own: list[str] = []
        ranks.together(lambda: own.extend(self._digest(*pair) for pair in objects), here=ranks.is_local_main())
        of_this_node = [theirs for theirs in ranks.gather(own)[: ranks.rank() + 1] if theirs][-1]
        self.digests = {id(file): digest for (file, _), digest in zip(objects, of_this_node, strict=True)}

    def _digest(self, source: ObjectInput, reading: Reading) -> str:
        with writing_to(self.cache):
            return self.digests.get(id(source)) or source.recorded(reading, self.cache).digest

    def _stored_inputs(self, source: Source) -> list[StoredInput]:
        return [
            RecordedInput(file, self._digest(file, source.reading), self.cache)
            if isinstance(file, ObjectInput) and not source.by_object
            else file
            for file in source.inputs
        ]

    def _load(self, source: Source) -> tuple[Corpus, ledger.Account]:
        store = TokenStore(self.cache, self._encoder(source))
        batches, tally = store.load(self._stored_inputs(source), self.overwrite, self.quiet)
        if not tally.tokens:
            skipped = (
                f"all its rows were skipped ({ledger.reasons(tally.skipped)})" if tally.skipped else "it has no rows"
            )
            raise UserError(f"{source.label}: the data set is empty: {skipped}. Check the files.")
        account = self._account(source)
        account.tally = tally
        return Corpus.of(batches), account

    def _samples(self, source: Source, corpus: Corpus, limit: int | None) -> Samples:
        return Samples(corpus, self._block_size(source), self._packed(source), self.options.isolate_documents, limit)

    def _mixed(self, sources: list[Source], corpora: list[Corpus], accounts: list[ledger.Account]) -> Any:
        parts = [self._samples(source, corpus, None) for source, corpus in zip(sources, corpora, strict=True)]
        limit, total = self.options.max_train_samples, sum(map(len, parts))
        if limit and limit < total:  # each source keeps its share of the samples
            limits = [max(1, limit * len(part) // total) for part in parts]
            limits[limits.index(max(limits))] += limit - sum(limits)
            parts = [self._samples(s, c, max(1, n)) for s, c, n in zip(sources, corpora, limits, strict=True)]
        for account, part in zip(accounts, parts, strict=True):
            account.cut_into(part)
        if len(parts) == 1:
            return parts[0]
        mixture = Mixture(parts, None if sources[0].weight is None else [source.weight or 0 for source in sources])
        for account, part, share, draws in zip(accounts, parts, mixture.shares, mixture.draws, strict=True):
            account.share, account.repeats = float(share), draws / len(part)
        return mixture

    def _stream(self, sources: list[Source], seed: int | None) -> Stream:
        options = self.options
        streamed = [
            StreamedSource(
                s.inputs,
                self._encoder(s),
                self._block_size(s),
                self._packed(s),
                options.isolate_documents,
                options.max_train_samples,
            )
            for s in sources
        ]
        weights = [source.weight or sum(file.size for file in source.inputs) or 1 for source in sources]
        stream = Stream(streamed, weights, options.shuffle_buffer, seed)
        # The first rows are read now, so that bad data is met before the model loads.
        lengths = [length for source in streamed for length in source.first_lengths(256)]
        stream.typical_length = sum(lengths) / len(lengths)
        return stream

    def _identity(self, sources: list[Source], corpora: list[Corpus]) -> dict[str, Any]:
        if corpora:
            data = [f"{c.tokens} tokens in {c.documents} documents, digest {c.digest()}" for c in corpora]
        else:
            data = [
                disk.digest_of([recipe_of(self._encoder(s)), [file.glance() for file in s.inputs]]) for s in sources
            ]
        identity: dict[str, Any] = {
            "tokenizer": self._text.fingerprint if self._text and any(s.reading.kind != IDS for s in sources) else None,
            "training data": "; ".join(data),
            "block_size": [self._block_size(source) for source in sources],
            "packing": [self._packed(source) for source in sources],
            "train_file weights": [source.weight for source in sources],
            "shuffle_buffer": self.options.shuffle_buffer if self.options.streaming else None,
            **{key: getattr(self.options, key) for key in ("isolate_documents", "streaming", "max_train_samples")},
        }
        return {
            key: value[0] if isinstance(value, list) and len(value) == 1 else value for key, value in identity.items()
        }
