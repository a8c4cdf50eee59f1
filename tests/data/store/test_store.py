"""What the token store keeps, and when it tokenizes again."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import pytest
from tokenizers import Tokenizer, models, normalizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from hf_clm.data.store import filling
from hf_clm.data.store.encoder import Encoder
from tests import support
from tests.data.loading import documents, load
from tests.support import id_rows, write_jsonl


@pytest.fixture
def encoded(monkeypatch):
    """The documents that were really encoded, by file."""
    seen = []
    encode = Encoder.encode

    def counting(self, chunk, label):
        batch, tally = encode(self, chunk, label)
        seen.extend([label] * tally.documents)
        return batch, tally

    monkeypatch.setattr(Encoder, "encode", counting)
    return seen


def test_only_what_changed_is_tokenized(encoded):
    for name in "ab":
        write_jsonl(f"data/{name}.jsonl", [{"text": f"cat {name}"}])
    first = documents("data")
    Path("data/a.jsonl").rename("data/a2.jsonl")
    encoded.clear()
    assert documents("data") == first and not encoded
    write_jsonl("data/0.jsonl", [{"text": "added"}])
    assert documents("data")[1:] == first and encoded == ["data/0.jsonl"]
    write_jsonl("data/b.jsonl", [{"text": "dog b"}])
    assert documents("data")[2] != first[1] and encoded[1:] == ["data/b.jsonl"]
    documents("data", overwrite=True)
    assert len(encoded) == 5


def test_a_damaged_part_is_made_again():
    rows = write_jsonl("a.jsonl", id_rows(9))
    load(rows)
    part = next(Path("cache").rglob("*.arrow"))
    part.write_bytes(part.read_bytes()[:100])
    assert documents(rows) == id_rows(9)


def write_texts(name, texts):
    table = datasets.Dataset.from_dict({"text": texts})
    match Path(name).suffix:
        case ".txt":
            Path(name).write_text("\n\n".join(texts))
        case ".json":
            Path(name).write_text(json.dumps(texts))
        case ".jsonl":
            table.to_json(name)
        case ".csv":
            table.to_csv(name)
        case ".parquet":
            table.to_parquet(name)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet", "file.txt", "line.txt", "paragraph.txt"])
def test_an_interrupted_preparation_continues(name, monkeypatch):
    write_texts(name, support.texts(60))
    options = {"chunk_bytes": 500}
    if name.endswith("txt"):
        options["text_split"] = Path(name).stem
    monkeypatch.setattr(filling, "_PART_TOKENS", 0)  # Each chunk gets a part of its own.
    encode = Encoder.encode
    calls = []
    limit = 10

    def dying(self, chunk, label):
        calls.append(label)
        if len(calls) > limit:
            raise KeyboardInterrupt
        return encode(self, chunk, label)

    monkeypatch.setattr(Encoder, "encode", dying)
    with pytest.raises(KeyboardInterrupt):
        load(name, **options)
    limit = 1000
    calls.clear()
    continued = documents(name, **options)
    chunks_to_continue = len(calls)
    calls.clear()
    assert continued == documents(name, **options, overwrite=True)
    chunks_from_scratch = len(calls)
    # Of the first ten chunks, only those in flight at the interruption are lost.
    assert chunks_to_continue <= chunks_from_scratch - 7


def test_two_preparations_at_once(encoded):
    rows = write_jsonl("a.jsonl", id_rows(3000))
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: documents(rows, chunk_bytes=2000), range(2))) == [id_rows(3000)] * 2
    assert len(encoded) == 3000


@pytest.mark.parametrize(("vocabulary", "dtype"), [(65536, "uint16"), (65537, "uint32")])
def test_datasets_opens_the_store(vocabulary, dtype):
    rows = [[1, 2, vocabulary - 1], [3, 4]]
    load(write_jsonl("a.jsonl", rows), vocabulary=vocabulary)
    part = next(Path("cache").rglob("*.arrow"))
    stored = datasets.Dataset.from_file(str(part))
    assert list(stored["input_ids"]) == rows and stored.features["input_ids"].feature.dtype == dtype
    assert support.read(part.parent, "store.json")["format_version"] == 1


def sentencepiece_like(template):
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.train_from_iterator(
        support.WORDS, trainers.BpeTrainer(vocab_size=80, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    )
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    backend.enable_truncation(5)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


@pytest.mark.parametrize("template", ["$A", "<s> $A", "<s> $A </s>"])
def test_special_tokens_are_never_doubled(template):
    rows = write_jsonl("a.jsonl", [{"text": "the cat"}, {"text": "the cat</s>"}, {"text": " \n"}])
    tokenizer = sentencepiece_like(template)
    plain, already_ended = documents(rows, tokenizer=tokenizer)  # The blank row gives no document.
    assert plain == already_ended
    assert plain.count(tokenizer.eos_token_id) == 1 and plain[-1] == tokenizer.eos_token_id
    assert plain.count(tokenizer.bos_token_id) == template.count("<s>")


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_a_long_document_has_the_tokens_of_the_whole(kind, tokenizer):
    if kind == "pieces":
        tokenizer = sentencepiece_like("<s> $A")
    gaps = itertools.cycle(["\n", "\n\n  ", " "])
    text = "".join(sentence + next(gaps) for sentence in support.texts(2000))
    Path("a.txt").write_text(text)
    wanted = [[*tokenizer(text, truncation=False)["input_ids"], tokenizer.eos_token_id]]
    assert documents("a.txt", tokenizer=tokenizer, chunk_bytes=70_000) == wanted
    assert documents(write_jsonl("a.jsonl", [{"text": text}]), tokenizer=tokenizer) == wanted
