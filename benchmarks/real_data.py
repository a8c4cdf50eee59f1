"""Real text that every machine has, from Python's own library, as the token ids that all contenders get."""

import ast
import json
import random
import sysconfig
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from transformers import AutoTokenizer

Row = dict[str, list[int]]
Conversation = list[dict[str, str]]
IGNORED = -100


def _modules() -> Iterator[tuple[str, str]]:
    """The name and the code of each."""
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        yield file.stem, file.read_text(encoding="utf-8")


def packed_text(model: str, count: int, block: int) -> list[Row]:
    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = []
    for _, text in _modules():
        ids += [*tokenizer(text, verbose=False)["input_ids"], tokenizer.eos_token_id]
        if len(ids) >= count * block:
            break
    return [{"input_ids": ids[start : start + block]} for start in range(0, count * block, block)]


def library_chats() -> list[Conversation]:
    """A user asks for a function by its docstring, and the assistant answers with its code."""
    chats = []
    for module, text in _modules():
        for node in ast.parse(text).body:
            if not isinstance(node, ast.FunctionDef):
                continue
            docstring = ast.get_docstring(node)
            if docstring and len(node.body) > 1:
                del node.body[0]  # The answer leaves the docstring out.
                question = f"Write `{module}.{node.name}` in Python. {docstring}"
                answer = f"```python\n{ast.unparse(node)}\n```"
                chats.append([{"role": "user", "content": question}, {"role": "assistant", "content": answer}])
    random.Random(0).shuffle(chats)
    return chats


def chats(model: str, count: int, longest: int, file: str | None) -> list[Row]:
    """In the model's own template, with labels on the last answer. `file` has JSON Lines with `messages`."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    lines = Path(file).read_text(encoding="utf-8").splitlines() if file else []
    conversations = [json.loads(line)["messages"] for line in lines] or library_chats()

    def encoded(messages: Conversation) -> Row:
        ids = tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=True)["input_ids"]
        return {"input_ids": ids, "labels": [IGNORED] * len(prompt) + ids[len(prompt) :]}

    short_enough = (row for row in map(encoded, conversations) if len(row["input_ids"]) <= longest)
    rows = list(islice(short_enough, count))
    if len(rows) < count:
        raise ValueError(f"{count} chats of up to {longest} tokens are needed, and there are {len(rows)}")
    return rows
