"""From a path to its tokens, without a run around them."""

import itertools
from pathlib import Path

from hf_clm.data.reading import files
from hf_clm.data.reading.inputs import FileInput
from hf_clm.data.reading.rows import Reading
from hf_clm.data.reading.settling import settle_kind
from hf_clm.data.sampling.corpus import Corpus
from hf_clm.data.store.chat_encoder import ChatEncoder
from hf_clm.data.store.encoder import Encoder
from hf_clm.data.store.text_encoder import TextEncoder
from hf_clm.data.store.token_store import TokenStore
from tests import support


def opened(path, tokenizer=None, skip_bad_rows=False, vocabulary=1000, end_ids_with=None, **reading_options):
    """The inputs that `path` stands for, and an encoder for their rows."""
    tokenizer = tokenizer or support.tiny_tokenizer()
    selection = files.select((str(path),), preferred_splits=("train",))
    inputs = [FileInput(file) for file in selection.files]
    reading = settle_kind(inputs, Reading(**reading_options, skip_bad_rows=skip_bad_rows))
    text = None if reading.kind == "input_ids" else TextEncoder(tokenizer, tokenizer.eos_token_id)
    chats = ChatEncoder(tokenizer, tokenizer.eos_token_id, variables={}) if reading.makes_chats else None
    return inputs, Encoder(reading, vocabulary, text, end_ids_with, chats=chats, skip_bad_rows=skip_bad_rows)


def load(path, overwrite=False, **options):
    """The corpus and its tally, through a token store in the working folder."""
    inputs, encoder = opened(path, **options)
    batches, tally = TokenStore(Path("cache"), encoder).load(inputs, overwrite, quiet=True)
    return Corpus.of(batches), tally


def documents_of(corpus):
    """Each document as a list of ids."""
    bounds = itertools.pairwise(corpus.bounds.tolist())
    return [corpus.read(start, end)[0].tolist() for start, end in bounds]


def documents(path, **options):
    corpus, _ = load(path, **options)
    return documents_of(corpus)
