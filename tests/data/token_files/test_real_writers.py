"""Files that Megatron's and datatrove's own code has written."""

import importlib.util
from pathlib import Path

import pytest

from tests import support
from tests.data.token_files import files
from tests.data.token_files.files import entry_of, ids_of, prepared, rows_of

pytestmark = pytest.mark.slow

# Importing megatron changes torch's settings, so it happens in another process.
MEGATRON = """
import numpy
from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder

for dtype in DType:
    builder = IndexedDatasetBuilder(f"{dtype.name}.bin", dtype=getattr(numpy, dtype.name))
    for row in settings["rows"]:
        builder.add_item(torch.tensor(row))
        builder.end_document()
    builder.finalize(f"{dtype.name}.idx")

builder = IndexedDatasetBuilder("merged.bin", dtype=numpy.uint16)
builder.add_document([3, 4, 5, 6, 7], [2, 3])
builder.end_document()
builder.add_index("uint16")
builder.finalize("merged.idx")

builder = IndexedDatasetBuilder("modes.bin", multimodal=True)
builder.add_document([3, 4, 5], [2, 1], modes=[0, 1])
builder.add_document([6, 7], [2], modes=[0])
builder.finalize("modes.idx")
"""


def test_megatron_core():
    if not importlib.util.find_spec("megatron"):
        pytest.skip("megatron-core installs only on Linux")
    rows = files.documents(9)
    support.forked({"rows": rows}, target=support.script(MEGATRON))
    for dtype in files.MEGATRON_CODES:
        assert rows_of(dtype) == rows
        files.megatron("ours", rows, dtype)
        assert Path("ours.idx").read_bytes() == Path(f"{dtype}.idx").read_bytes()
    merged = prepared("merged", packing=False)
    assert ids_of(merged.train) == [[3, 4, 5, 6, 7], *rows] and entry_of(merged)["skipped"] == 1
    assert rows_of("modes") == [[3, 4, 5], [6, 7]]


def test_datatrove(tokenizer):
    from datatrove.data import Document
    from datatrove.pipeline.tokens import DocumentTokenizer
    from datatrove.pipeline.tokens.megatron_tokenizer import MegatronDocumentTokenizer

    tokenizer.backend_tokenizer.save("tokenizer.json")
    common = {"tokenizer_name_or_path": "tokenizer.json", "eos_token": tokenizer.eos_token}
    writers = [
        MegatronDocumentTokenizer("pairs", **common),
        DocumentTokenizer("own", shuffle_documents=False, **common),
    ]
    texts = support.texts(10)
    for writer in writers:
        for rank, share in enumerate([texts[:4], texts[4:]]):
            writer.run((Document(text, id=text) for text in share), rank=rank, world_size=2)

    config = support.tiny_config("llama", vocab_size=len(tokenizer), max_position_embeddings=512)
    expected = [[*tokenizer(text)["input_ids"], tokenizer.eos_token_id] for text in texts]
    assert rows_of("pairs", config=config) == rows_of("own", config=config) == expected
