"""Writing token files, and preparing them without a model."""

import itertools
import struct
from pathlib import Path

import numpy as np

from hf_clm.config.arguments import DataArguments
from hf_clm.data.preparation import Preparation, discover
from tests import support

END = 2  # The tiny models' end-of-text id. Their start id is 1.
MEGATRON_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "float64": 6, "float32": 7, "uint16": 8}


def texts(count, seed=0, **lengths):
    """Ids without the special ones."""
    return [[max(3, each) for each in row] for row in support.id_rows(count, seed=seed, **lengths)]


def documents(count, seed=0, **lengths):
    return [[*row, END] for row in texts(count, seed, **lengths)]


def joined(rows):
    return list(itertools.chain.from_iterable(rows))


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)
    return str(path)


def megatron_index(lengths, first_sequences, dtype="uint16", modes=b""):
    """test_real_writers.py compares it with Megatron's own."""
    lengths = np.array(lengths, np.int64)
    pointers = (np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, MEGATRON_CODES[dtype], len(lengths), len(first_sequences))
    lists = [lengths.astype("<i4"), pointers.astype("<i8"), np.array(first_sequences, "<i8")]
    return header + b"".join(each.tobytes() for each in lists) + modes


def megatron(prefix, rows, dtype="uint16"):
    write(f"{prefix}.bin", np.array(joined(rows), dtype).tobytes())
    write(f"{prefix}.idx", megatron_index([len(row) for row in rows], range(len(rows) + 1), dtype))
    return str(prefix)


def flat(path, rows, dtype="uint16"):
    return write(path, np.array(joined(rows), dtype).tobytes())


def llm_c(path, rows, magic=20240520, version=1, dtype="uint16"):
    ids = np.array(joined(rows), dtype)
    return write(path, struct.pack("<3i", magic, version, len(ids)).ljust(1024, b"\0") + ids.tobytes())


def npy(path, array):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    np.save(path, array)
    return str(path)


def prepared(train_file, config=None, tokenizer=None, evaluate=True, **options):
    config = config or support.tiny_config("llama")
    options = DataArguments(train_file=train_file, **options)
    preparation = Preparation(options, tokenizer, config, config.vocab_size, cache=Path("cache"), quiet=True)
    sources = discover(options, hub={}, evaluate=evaluate)
    return preparation.prepare(sources, trains=True, eval_asked=False, eval_declined=not evaluate, seed=0)


def ids_of(samples):
    return [samples[index]["input_ids"].tolist() for index in range(len(samples))]


def rows_of(train_file, **options):
    return ids_of(prepared(train_file, packing=False, **options).train)


def entry_of(data):
    return data.ledger["train"]["sources"][0]
