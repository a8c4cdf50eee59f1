"""Files with one very long row, for `python -m benchmarks.data limits`."""

import bz2
import gzip
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MIB = 1 << 20


@dataclass
class Case:
    """A file of `head`, a body that is repeated up to a size, and `tail`."""

    title: str
    suffix: str
    head: str
    body: str
    tail: str
    options: dict[str, Any] = field(default_factory=dict)

    def write(self, file: Path, mebibytes: int) -> None:
        body = self.body.encode()
        if self.suffix.endswith("parquet"):
            import pyarrow as pa
            import pyarrow.parquet as pq

            pq.write_table(pa.table({"text": [self.body * round(mebibytes * MIB / len(body))]}), file)
            return
        # An archive is many streams of the same content, so that a bomb is quick to make.
        compress = {".gz": gzip.compress, ".bz2": bz2.compress}.get(file.suffix, bytes)
        block = body * max(1, MIB // len(body))
        packed = compress(block)
        with open(file, "wb") as out:
            out.write(compress(self.head.encode()))
            out.writelines(packed for _ in range(round(mebibytes * MIB / len(block))))
            out.write(compress(self.tail.encode()))


def cases(source: str) -> Iterator[Case]:
    """`source` is a MiB of real text."""
    draw = random.Random(0)
    escaped, flat = json.dumps(source)[1:-1], " ".join(source.split())
    letters = "".join(draw.choices("ACGT", k=MIB))
    chinese = "".join(map(chr, draw.choices(range(0x4E00, 0x5200), k=MIB // 3)))
    ids = "".join(f"{draw.randrange(32_000)}," for _ in range(MIB // 6))
    chat = '{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "'
    turns = '{"role": "user", "content": "What is it?"}, {"role": "assistant", "content": "A cat."}, '
    yield Case("JSON Lines", "jsonl", '{"text": "', escaped, '"}\n')
    yield Case("after short rows", "jsonl", '{"text": "a b"}\n' * 5000 + '{"text": "', letters, '"}\n')
    yield Case("with an emoji", "jsonl", '{"text": "😀', escaped, '"}\n')
    yield Case("no spaces", "jsonl", '{"text": "', letters, '"}\n')
    yield Case("Chinese", "jsonl", '{"text": "', chinese, '"}\n')
    yield Case("input_ids", "jsonl", '{"input_ids": [', ids, "1]}\n")
    yield Case("input_ids of a digit, packed", "jsonl", '{"input_ids": [', "7,", "1]}\n", {"packing": True})
    yield Case("an unread column", "jsonl", '{"text": "a b", "other": [', "{},", "1]}\n")
    yield Case("chat", "jsonl", chat, escaped, '"}]}\n', {"assistant_only_loss": True})
    yield Case("chat with an emoji", "jsonl", chat + "😀", escaped, '"}]}\n', {"assistant_only_loss": True})
    yield Case("chat of short turns", "jsonl", '{"messages": [', turns, '{"role": "user", "content": "a"}]}\n')
    yield Case("JSON array", "json", '[{"text": "', escaped, '"}]')
    yield Case("JSON array, input_ids", "json", '[{"input_ids": [', ids, "1]}]")
    yield Case("CSV", "csv", 'id,text\n1,"', source.replace('"', '""'), '"\n')
    yield Case("CSV, an unclosed quote", "csv", 'id,text\n1,a b\n2,"', "a short row\n3,", "the end\n")
    yield Case("text, a line", "txt", "", flat, "\n", {"text_split": "line"})
    yield Case("text, a line with an emoji", "txt", "😀", flat, "\n", {"text_split": "line"})
    yield Case("text, a paragraph", "txt", "", flat.replace(" ", "\n"), "\n", {"text_split": "paragraph"})
    yield Case("Parquet", "parquet", "", source, "")


BOMBS = [
    Case("gzip bomb", "jsonl.gz", '{"text": "', "a", '"}\n'),
    Case("bz2 bomb", "txt.bz2", "", "a", "\n", {"text_split": "line"}),
]
