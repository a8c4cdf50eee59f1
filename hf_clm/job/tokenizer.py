"""A job's tokenizer: the user's object, the model's own, or one trained on the corpus."""

import dataclasses

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from hf_clm.config.arguments import ModelArguments
from hf_clm.data.preparation import cache_folder
from hf_clm.data.reading.discovery import Sources
from hf_clm.data.reading.rows import IDS
from hf_clm.data.store import tokenizer_cache
from hf_clm.errors import UserError
from hf_clm.job.request import Request
from hf_clm.model.tokenizer import from_bpe, load_tokenizer, set_chat_template, train_bpe
from hf_clm.system import console, disk, ranks

_TRAINING_CHARACTERS = 500_000_000


def is_needed(request: Request, sources: Sources) -> bool:
    """Rows of input_ids can do without one."""
    return sources.kinds() != {IDS} or bool(request.args.sample_prompts) or bool(request.model_options.chat_template)


def tokenizer_for(
    request: Request, options: ModelArguments, config: PreTrainedConfig, sources: Sources
) -> PreTrainedTokenizerBase | None:
    """Every rank must call this."""
    tokenizer = request.objects.tokenizer
    if options.train_tokenizer_vocab_size:
        tokenizer = from_bpe(ranks.run_and_share(lambda: _trained_bpe(request, sources), here=ranks.is_main()))
    elif tokenizer is None:
        if request.objects.model is not None:
            options = dataclasses.replace(options, model_name_or_path=config.name_or_path or None)
        tokenizer = ranks.local_main_first(lambda: load_tokenizer(options, needed=is_needed(request, sources)))
    if options.chat_template and tokenizer is not None:
        set_chat_template(tokenizer, options.chat_template)
    return tokenizer


def _trained_bpe(request: Request, sources: Sources) -> str:
    """The tokenizer as JSON, from the cache if the same files gave one before."""
    options = request.model_options
    size = options.train_tokenizer_vocab_size or 0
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
