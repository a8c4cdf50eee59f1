"""Files with one very long row, for `python -m benchmarks.data limits`."""

import bz2
import gzip
import itertools
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hf_clm.system.types import JsonObject

MIB = 1 << 20
_CHINESE_CODE_POINTS = range(0x4E00, 0x5200)
_BY_LINE = {"text_split": "line"}
_BY_PARAGRAPH = {"text_split": "paragraph"}


@dataclass
class Case:
    """A file of `head`, a body that is repeated up to a size, and `tail`."""

    title: str
    suffix: str
    head: str
    body: str
    tail: str
    options: JsonObject = field(default_factory=dict)  # The data arguments that it is read with.

    def write(self, file: Path, mebibytes: int) -> None:
        body = self.body.encode()
        if self.suffix.endswith("parquet"):
            import pyarrow as pa
            import pyarrow.parquet as pq

            text = self.body * round(mebibytes * MIB / len(body))
            pq.write_table(pa.table({"text": [text]}), file)
            return
        # An archive is many streams of the same content, so that a bomb is quick to make.
        compress = {".gz": gzip.compress, ".bz2": bz2.compress}.get(file.suffix, bytes)
        block = body * max(1, MIB // len(body))
        compressed_block = compress(block)
        with open(file, "wb") as out:
            out.write(compress(self.head.encode()))
            out.writelines(itertools.repeat(compressed_block, round(mebibytes * MIB / len(block))))
            out.write(compress(self.tail.encode()))


def cases(real_text: str) -> Iterator[Case]:
    """`real_text` is about a MiB long."""
    draw = random.Random(0)
    escaped = json.dumps(real_text).removeprefix('"').removesuffix('"')
    one_line = " ".join(real_text.split())
    letters = "".join(draw.choices("ACGT", k=MIB))
    chinese = "".join(map(chr, draw.choices(_CHINESE_CODE_POINTS, k=MIB // 3)))
    ids = "".join(f"{draw.randrange(32_000)}," for _ in range(MIB // 6))
    short_rows = '{"text": "a b"}\n' * 5000
    short_turns = '{"role": "user", "content": "What is it?"}, {"role": "assistant", "content": "A cat."}, '
    chat_head = '{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "'
    assistant_only = {"assistant_only_loss": True}

    yield Case("JSON Lines", "jsonl", head='{"text": "', body=escaped, tail='"}\n')
    yield Case("after short rows", "jsonl", head=short_rows + '{"text": "', body=letters, tail='"}\n')
    yield Case("with an emoji", "jsonl", head='{"text": "😀', body=escaped, tail='"}\n')
    yield Case("no spaces", "jsonl", head='{"text": "', body=letters, tail='"}\n')
    yield Case("Chinese", "jsonl", head='{"text": "', body=chinese, tail='"}\n')
    yield Case("input_ids", "jsonl", head='{"input_ids": [', body=ids, tail="1]}\n")
    yield Case(
        "input_ids of a digit, packed",
        "jsonl",
        head='{"input_ids": [',
        body="7,",
        tail="1]}\n",
        options={"packing": True},
    )
    yield Case("an unread column", "jsonl", head='{"text": "a b", "other": [', body="{},", tail="1]}\n")
    yield Case("chat", "jsonl", head=chat_head, body=escaped, tail='"}]}\n', options=assistant_only)
    yield Case(
        "chat with an emoji", "jsonl", head=chat_head + "😀", body=escaped, tail='"}]}\n', options=assistant_only
    )
    yield Case(
        "chat of short turns",
        "jsonl",
        head='{"messages": [',
        body=short_turns,
        tail='{"role": "user", "content": "a"}]}\n',
    )
    yield Case("JSON array", "json", head='[{"text": "', body=escaped, tail='"}]')
    yield Case("JSON array, input_ids", "json", head='[{"input_ids": [', body=ids, tail="1]}]")
    yield Case("CSV", "csv", head='id,text\n1,"', body=real_text.replace('"', '""'), tail='"\n')
    yield Case("CSV, an unclosed quote", "csv", head='id,text\n1,a b\n2,"', body="a short row\n3,", tail="the end\n")
    yield Case("text, a line", "txt", head="", body=one_line, tail="\n", options=_BY_LINE)
    yield Case("text, a line with an emoji", "txt", head="😀", body=one_line, tail="\n", options=_BY_LINE)
    yield Case("text, a paragraph", "txt", head="", body=one_line.replace(" ", "\n"), tail="\n", options=_BY_PARAGRAPH)
    yield Case("Parquet", "parquet", head="", body=real_text, tail="")


BOMBS = [
    Case("gzip bomb", "jsonl.gz", head='{"text": "', body="a", tail='"}\n'),
    Case("bz2 bomb", "txt.bz2", head="", body="a", tail="\n", options=_BY_LINE),
]
