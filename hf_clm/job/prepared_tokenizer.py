"""A run on a prepared corpus must have the tokenizer that made it. A model without one gets the corpus's."""

import json

from transformers import PreTrainedTokenizerBase

from hf_clm.config.arguments import ModelArguments
from hf_clm.data.prepared import tokenizer_traits
from hf_clm.data.prepared.opening import Part
from hf_clm.data.prepared.source import PreparedSource, prepared_among
from hf_clm.data.prepared.tokenizer_traits import ADDED_TOKENS, VOCABULARY
from hf_clm.data.reading.rows import IDS
from hf_clm.data.reading.sources import Sources
from hf_clm.errors import UserError
from hf_clm.model import new_tokens
from hf_clm.model.tokenizer import END_OF_TEXT
from hf_clm.system import console, disk


def first_with_tokenizer(sources: Sources) -> Part | None:
    """One whose tokens it made comes before one of ids, which only has it beside them."""
    parts = [part for part in _parts(sources) if part.corpus.has_tokenizer]
    return min(parts, key=lambda part: part.facts["kind"] == IDS, default=None)


def trained_bpe(sources: Sources, size: int) -> str | None:
    """The tokenizer that was trained for a prepared source, as it was before any option changed it."""
    for source in sources.train:
        if isinstance(source, PreparedSource) and source.needs_tokenizer:
            part = source.parts[0]
            trained_size = part.facts["settings"].get("train_tokenizer_vocab_size")
            if trained_size != size:
                then = f"with {trained_size}" if trained_size else "without it"
                raise UserError(
                    f"train_tokenizer_vocab_size is {size}, but {part.label} was prepared {then}, and its tokens "
                    "cannot change. Remove train_tokenizer_vocab_size, and the model takes the corpus's tokenizer."
                )
            stored = json.loads(part.corpus.tokenizer_file("tokenizer.json"))
            stored["added_tokens"] = [token for token in stored["added_tokens"] if token["content"] == END_OF_TEXT]
            return json.dumps(stored)
    return None


def fit(tokenizer: PreTrainedTokenizerBase, options: ModelArguments, sources: Sources) -> None:
    """Refuse another tokenizer, and give this one the chat template that the prepared chats were written in."""
    parts = [part for part in _parts(sources) if part.facts["tokenizer_traits"]]
    if not parts:
        return
    traits = tokenizer_traits.digests_of(tokenizer)
    one_of_each = {(part.corpus, part.facts["kind"] == IDS): part for part in reversed(parts)}
    for part in one_of_each.values():
        _check_same(tokenizer, traits, options, part)
    _fit_template(tokenizer, options, sources)


def _parts(sources: Sources) -> list[Part]:
    return [part for source in prepared_among(sources) for part in source.parts]


def _check_same(
    tokenizer: PreTrainedTokenizerBase, traits: dict[str, str], options: ModelArguments, part: Part
) -> None:
    if not _differing(traits, part.facts["tokenizer_traits"] or {}, part):
        return
    # This version of transformers may describe the same files otherwise than the one that prepared the corpus.
    stored = part.corpus.load_tokenizer(trust_remote_code=options.trust_remote_code)
    differing = _differing(traits, tokenizer_traits.digests_of(stored), part)
    if not differing:
        return

    name = options.tokenizer_name or tokenizer.name_or_path or "this run"
    how, fix = _how_it_differs(tokenizer, stored, differing)
    fix = fix or _advice(part, options)
    raise UserError(f"{part.label} was prepared with another tokenizer than that of {name}: {how}. {fix}.")


def _advice(part: Part, options: ModelArguments) -> str:
    location = part.corpus.tokenizer_label
    if part.corpus.folder.is_remote:
        location = f"a local copy of {location}"
    condition = " if the model knows those tokens" if options.model_name_or_path else ""
    return f"Prepare the corpus again with this tokenizer, or set tokenizer_name to {location}{condition}"


def _differing(traits: dict[str, str], stored: dict[str, str], part: Part) -> list[str]:
    """Ids were not made by the tokenizer, so they need only mean the same."""
    names = [VOCABULARY] if part.facts["kind"] == IDS else list(dict.fromkeys([*traits, *stored]))
    return [name for name in names if traits.get(name) != stored.get(name)]


def _how_it_differs(
    tokenizer: PreTrainedTokenizerBase, stored: PreTrainedTokenizerBase, differing: list[str]
) -> tuple[str, str | None]:
    """Also returns the fix, if there is a lesser one than changing the tokenizer."""
    here, there = tokenizer.get_vocab(), stored.get_vocab()
    lacking = sorted(there.keys() - here.keys(), key=there.__getitem__)
    extra = sorted(here.keys() - there.keys(), key=here.__getitem__)
    if differing == [ADDED_TOKENS] and lacking and not extra:
        return f"the corpus's also has {new_tokens.listed(lacking)}", f"Set add_tokens: {json.dumps(lacking)}"
    if differing == [ADDED_TOKENS] and extra and not lacking:
        return f"the corpus's lacks {new_tokens.listed(extra)}", None
    if len(here) != len(there):
        return f"the corpus's has {len(there):,} tokens, and this one {len(here):,}", None
    for token, token_id in sorted(there.items(), key=lambda item: item[1]):
        if here.get(token) != token_id:
            other = tokenizer.convert_ids_to_tokens(token_id)
            return f"token {token_id} is {token!r} in the corpus's, and {other!r} in this one", None
    if stored.eos_token and stored.eos_token != tokenizer.eos_token:
        how = f"the corpus's ends a text with {stored.eos_token!r}, and this one with {tokenizer.eos_token!r}"
        return how, f"Set eos_token: {json.dumps(stored.eos_token)}"
    return f"they have the same tokens, but differ in their {' and '.join(differing)}", None


def _fit_template(tokenizer: PreTrainedTokenizerBase, options: ModelArguments, sources: Sources) -> None:
    parts = [part for part in _parts(sources) if part.facts["holds_chats"]]
    if not parts:
        return
    first = parts[0]
    made_with = first.facts["options"]
    for part in parts:
        if part.facts["options"]["chat_template"] != made_with["chat_template"]:
            raise UserError(
                f"{first.label} and {part.label} were prepared with different chat templates, and a model has one. "
                "Prepare one of them again with the other's chat_template."
            )
    if made_with["bos_token"] not in (None, tokenizer.bos_token):
        raise UserError(
            f"the chats of {first.label} begin with {made_with['bos_token']!r}, and this tokenizer's start token is "
            f"{tokenizer.bos_token!r}. {_advice(first, options)}."
        )
    if disk.digest_of(tokenizer.chat_template) == made_with["chat_template"]:
        return

    if options.chat_template or options.chat_template_path:
        key = "chat_template" if options.chat_template else "chat_template_path"
        raise UserError(
            f"{key} gives another template than {first.label} was prepared with, and its tokens cannot change. "
            f"Remove {key}, and the corpus's is used, or prepare another corpus with it."
        )
    if tokenizer.chat_template:
        if sources.train and first not in _parts(Sources(train=sources.train)):
            raise UserError(
                f"{first.label} was prepared with another chat template than the model's, and evaluation data does "
                "not choose the model's. Set chat_template to the corpus's, or prepare it again for this model."
            )
        console.note(f"the tokenizer takes the chat template of {first.label}, in place of its own.")
    tokenizer.chat_template = first.corpus.load_tokenizer(trust_remote_code=options.trust_remote_code).chat_template
