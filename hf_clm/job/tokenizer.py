"""A job's tokenizer: the user's object, the model's own, or one trained on the corpus."""

import copy
import dataclasses
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeAlias, TypeVar

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from hf_clm.config.arguments import ModelArguments
from hf_clm.data.preparation import cache_folder
from hf_clm.data.prepared.source import prepared_among
from hf_clm.data.reading.discovery import Sources
from hf_clm.data.reading.rows import IDS
from hf_clm.data.store import tokenizer_cache
from hf_clm.errors import UserError
from hf_clm.job import prepared_tokenizer
from hf_clm.job.request import Request
from hf_clm.model import new_tokens, template_source
from hf_clm.model.new_tokens import NewToken
from hf_clm.model.tokenizer import from_bpe, load_tokenizer, set_chat_template, train_bpe
from hf_clm.system import console, disk, ranks

Options = TypeVar("Options", bound=ModelArguments)

_TRAINING_CHARACTERS = 500_000_000
# Given the function that trains a tokenizer, it returns the JSON of the one that separate jobs agree on.
Share: TypeAlias = Callable[[Callable[[], str]], str]


def is_needed(request: Request, sources: Sources) -> bool:
    """Rows of input_ids can do without one."""
    options = request.model_options
    is_changed = bool(options.chat_template) or _changes_its_tokens(options)
    all_sources = sources.train + sources.evaluation
    are_all_ids = bool(all_sources) and not any(source.needs_tokenizer for source in all_sources)
    return not are_all_ids or bool(request.args.sample_prompts) or is_changed


def _changes_its_tokens(options: ModelArguments) -> bool:
    return bool(options.add_tokens or options.eos_token or options.pad_token or options.chat_template_path)


def tokenizer_for(
    request: Request, options: ModelArguments, config: PreTrainedConfig, sources: Sources, share: Share | None = None
) -> tuple[PreTrainedTokenizerBase | None, tuple[NewToken, ...]]:
    """Also returns the tokens that add_tokens has added to it. Every rank must call this."""
    tokenizer = request.objects.tokenizer
    if _changes_its_tokens(options) or any(source.holds_chats() for source in prepared_among(sources)):
        tokenizer = copy.deepcopy(tokenizer)  # The user's object may serve other models, which lack the new rows.
    if request.branch and request.branch.tokenizer_json:
        tokenizer = from_bpe(request.branch.tokenizer_json)
    elif options.train_tokenizer_vocab_size:
        train = partial(_trained_bpe, request, options, sources)
        tokenizer = from_bpe(ranks.run_and_share(partial(share, train) if share else train, here=ranks.is_main()))
    elif tokenizer is None:
        if request.objects.model is not None:
            options = dataclasses.replace(options, model_name_or_path=config.name_or_path or None)
        tokenizer = ranks.local_main_first(lambda: _loaded(options, sources, needed=is_needed(request, sources)))
    if tokenizer is None:
        return None, ()
    options = template_source.take_over(tokenizer, options)
    added = new_tokens.add_to_tokenizer(tokenizer, options.add_tokens) if options.add_tokens else ()
    if options.eos_token:
        new_tokens.give_role(tokenizer, "eos_token", options.eos_token)
    if options.pad_token:
        new_tokens.give_role(tokenizer, "pad_token", options.pad_token)
    if options.chat_template:
        set_chat_template(tokenizer, options.chat_template)
    prepared_tokenizer.fit(tokenizer, options, sources)
    return tokenizer, added


def with_corpus_settings(options: Options, sources: Sources) -> Options:
    """A model from scratch that names no tokenizer gets a trained one just as the corpus's own settings would."""
    part = prepared_tokenizer.first_with_tokenizer(Sources(train=sources.train))
    is_open = options.model_type and not options.tokenizer_name and not options.train_tokenizer_vocab_size
    if part is None or not is_open or not (size := part.facts["settings"].get("train_tokenizer_vocab_size")):
        return options
    add_tokens = options.add_tokens or part.facts["settings"].get("add_tokens")
    return dataclasses.replace(options, train_tokenizer_vocab_size=size, add_tokens=add_tokens)


def _loaded(options: ModelArguments, sources: Sources, *, needed: bool) -> PreTrainedTokenizerBase | None:
    part = prepared_tokenizer.first_with_tokenizer(sources)
    if part is None or options.tokenizer_name or (options.model_name_or_path and not needed):
        return load_tokenizer(options, needed=needed)
    is_on_the_hub = options.model_name_or_path and not Path(options.model_name_or_path).expanduser().exists()
    own = load_tokenizer(options, needed=bool(is_on_the_hub))  # A failed download is no lack of a tokenizer.
    if own is not None:
        return own
    if options.model_name_or_path:
        console.note(f"{options.model_name_or_path} has no tokenizer, so it gets {part.corpus.tokenizer_label}.")
    return part.corpus.load_tokenizer(trust_remote_code=options.trust_remote_code)


def _trained_bpe(request: Request, options: ModelArguments, sources: Sources) -> str:
    """The tokenizer as JSON, from the cache if the same files gave one before."""
    size = options.train_tokenizer_vocab_size or 0
    if prepared := prepared_tokenizer.trained_bpe(sources, size):
        return prepared
    text_sources = [source for source in sources.train if source.reading.kind != IDS]
    if not text_sources:
        raise UserError("train_tokenizer_vocab_size needs text, and the training data holds input_ids. Remove it.")
    fingerprints = [(source.reading, [file.sampled_digest() for file in source.inputs]) for source in text_sources]
    cache_file = cache_folder(options.cache_dir) / "tokenizers" / f"{disk.digest_of([size, fingerprints])}.json"
    stored = None if request.settings.get("overwrite_cache") else tokenizer_cache.read(cache_file)
    if stored:
        return stored

    console.say(f"Training a tokenizer of {size:,} tokens.")
    characters_each = _TRAINING_CHARACTERS // len(text_sources)
    trained = train_bpe((text for source in text_sources for text in source.texts(characters_each)), size)
    tokenizer_cache.write(cache_file, trained)
    return trained
