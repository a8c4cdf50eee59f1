"""The data's share of a run's identity: all that decides the training samples.

Stored runs are compared with these keys and values, and the default run folder is named by their hash.
"""

from collections.abc import Sequence
from typing import TypeVar

from hf_clm.data.preparation.block_size import packing_of
from hf_clm.data.preparation.source_tokens import SourceTokens
from hf_clm.data.reading.discovery import Source
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.sampling.packing import SPLIT
from hf_clm.data.tokenized import TokenizedSource
from hf_clm.system import disk
from hf_clm.system.types import JsonObject

Value = TypeVar("Value")


def identity_of(
    sources: Sequence[Source], contents: Sequence[str], corpora: Sequence[Corpus], tokens: SourceTokens
) -> JsonObject:
    """`contents` has each training source's description, from `describe_stored` or `describe_streamed`.

    `corpora` is empty for a stream.
    """
    options = tokens.options
    uses_tokenizer = any(source.needs_tokenizer for source in sources)
    packings = [packing_of(source, options, tokens.config) for source in sources]
    identity: JsonObject = {
        "tokenizer": tokens.text_encoder.fingerprint if uses_tokenizer else None,
        "training data": "; ".join(contents),
        "block_size": _one_or_all([packing.block_size for packing in packings]),
        "packing": _one_or_all(["whole" if packing.whole else packing.packed for packing in packings]),
        "train_file weights": _one_or_all([source.weight for source in sources]),
        "shuffle_buffer": options.shuffle_buffer if options.streaming else None,
        "isolate_documents": options.isolate_documents,
        "streaming": options.streaming,
        "max_train_samples": options.max_train_samples,
        **tokens.streamed_chat_rules(sources),
    }
    if any(packing.too_long != SPLIT for packing in packings):  # Runs that split have never had this key.
        identity["too_long"] = _one_or_all([packing.too_long for packing in packings])
    document_digests = [
        source.digest_of_documents(corpus, packing)
        for source, corpus, packing in zip(sources, corpora, packings, strict=False)
        if isinstance(source, TokenizedSource)
    ]
    if any(document_digests):
        identity["documents in the token files"] = disk.digest_of(document_digests)
    return identity


def describe_stored(source: Source, corpus: Corpus) -> str:
    if isinstance(source, TokenizedSource) and (description := source.describe(corpus)):
        return description
    return f"{corpus.tokens} tokens in {corpus.documents} documents, digest {corpus.digest()}"


def describe_streamed(source: Source, tokens: SourceTokens) -> str:
    input_digests = [item.sampled_digest() for item in source.inputs]
    return disk.digest_of([tokens.streamed_token_rules(source), input_digests])


def _one_or_all(values: list[Value]) -> Value | list[Value]:
    return values[0] if len(values) == 1 else values
