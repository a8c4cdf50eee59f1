"""What a job's materials give to a corpus that is being prepared."""

import dataclasses
import functools
import json

from transformers import PreTrainedTokenizerBase

from hf_clm.data.prepared import layout, tokenizer_traits
from hf_clm.data.prepared.endings import EndingEncoder
from hf_clm.data.prepared.manifest import Facts, Manifest
from hf_clm.data.reading.rows import IDS
from hf_clm.data.reading.sources import Source
from hf_clm.data.store.encoder import Encoder
from hf_clm.errors import UserError
from hf_clm.job import prepared_options
from hf_clm.job.materials import Materials
from hf_clm.model.tokenizer import end_of_text
from hf_clm.system import console, disk


def encoder_for(materials: Materials, source: Source) -> Encoder:
    """Its documents are the same under any `packing`."""
    encoder = materials.preparation.tokens.encoder(source)
    if source.reading.kind != IDS:
        return encoder
    encoder.end_ids_with = _end_for_ids(materials)
    if encoder.end_ids_with is None:
        return encoder
    return EndingEncoder(**{field.name: getattr(encoder, field.name) for field in dataclasses.fields(encoder)})


def facts_of(materials: Materials, source: Source) -> Facts:
    tokens = materials.preparation.tokens
    tokenizer = materials.model.tokenizer
    encoder = encoder_for(materials, source)
    holds_chats = tokens.holds_chats(source)
    facts = Facts(
        kind=str(source.reading.kind),
        is_new_shape=source.is_new_shape,
        holds_chats=holds_chats,
        trained_on=tokens.trained_on(source),
        id_type=encoder.dtype.__name__,
        end_of_text=encoder.text.end_of_text if encoder.text else encoder.end_ids_with,
        tokenizer=encoder.text.fingerprint if encoder.text else None,
        tokenizer_traits=None if tokenizer is None else _traits(tokenizer),
        options=prepared_options.applied_to(source, materials.request.settings, tokenizer, holds_chats=holds_chats),
        settings=prepared_options.given_in(materials.request.settings),
    )
    stored: Facts = json.loads(disk.to_json(facts))  # So that it equals what is read back.
    return stored


def summary(manifest: Manifest) -> list[tuple[str, str]]:
    """Rows for the console."""
    lines: dict[str, list[str]] = {"train": [], "evaluation": []}
    for source in manifest["sources"]:
        counts = source["given_counts"] or source["counts"]
        line = f"{source['label']}: {counts['tokens']:,} tokens in {console.plural(counts['documents'], 'document')}"
        if skipped := sum(source["tally"]["skipped"].values()):
            line += f", {console.plural(skipped, 'row')} skipped"
        if len(manifest["sources"]) > 1:
            line += f" ({layout.SOURCES}/{source['folder']})"
        lines[source["role"]].append(line)
    return [("Training", "\n".join(lines["train"]) or "none"), ("Evaluation", "\n".join(lines["evaluation"]) or "none")]


def _end_for_ids(materials: Materials) -> int | None:
    """None if no run of this model could add one."""
    try:
        token_id = end_of_text(materials.model.tokenizer, materials.model.config)
    except UserError:
        return None
    return token_id if token_id < materials.model.vocabulary_size else None


@functools.lru_cache(maxsize=1)  # A mixture may have thousands of sources.
def _traits(tokenizer: PreTrainedTokenizerBase) -> dict[str, str]:
    return tokenizer_traits.digests_of(tokenizer)
