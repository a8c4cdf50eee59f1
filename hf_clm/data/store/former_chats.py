"""Whether chats get the same tokens as under the first chat rules, so that the token store of those rules serves.

Most do. Where a file has something that those rules got wrong, such as a turn's weight, it needs a store of its own.
"""

import contextlib
from collections.abc import Hashable, Sequence
from pathlib import Path

import numpy as np

from hf_clm.data.reading.conversation import Conversation
from hf_clm.data.reading.inputs import StoredInput
from hf_clm.data.reading.rows import MESSAGES
from hf_clm.data.store.documents import Tokens
from hf_clm.data.store.encoder import Encoder
from hf_clm.data.store.former_chat_encoder import FormerChatEncoder
from hf_clm.data.store.target_text import TargetEncoder
from hf_clm.model.chat_template.rendering import DATE_VARIABLE
from hf_clm.system import disk

_LONGEST_COMPARED_CHAT = 1 << 20  # In characters. Encoding a longer one twice costs more than sharing a store saves.


def may_keep_former_tokens(encoder: Encoder) -> bool:
    """As far as the settings and the template tell."""
    chats = encoder.chats
    if chats is None or encoder.reading.kind != MESSAGES or encoder.reading.shape_rules():
        return False
    if chats.variables or chats.like_trl or DATE_VARIABLE in chats.template.source:
        return False
    return chats.template.has_generation_tags or not chats.answers_only


def keep_former_tokens(inputs: Sequence[StoredInput], fingerprints: list[str], encoder: Encoder, folder: Path) -> bool:
    """Each input is read once, without tokenizing it. A memo in `folder` keeps the answers."""
    memo = folder / f"chats-{disk.digest_of(encoder.token_rules())}.json"
    remembered = _read_memo(memo)
    answers = dict(remembered)
    comparison = _Comparison(encoder)
    for item, fingerprint in zip(inputs, fingerprints, strict=True):
        if fingerprint not in answers:
            answers[fingerprint] = comparison.agrees_on_input(item)
        if not answers[fingerprint]:
            break
    if answers != remembered:
        with contextlib.suppress(OSError):  # A read-only store still opens.
            folder.mkdir(parents=True, exist_ok=True)
            disk.write_json(memo, answers, indent=None)
    return all(answers.get(fingerprint) for fingerprint in fingerprints)


class _Comparison:
    """Both rules encode one chat of each build, since a template goes by a chat's build and not by its words."""

    def __init__(self, encoder: Encoder) -> None:
        assert encoder.text is not None and encoder.chats is not None
        self._reading = encoder.reading
        self._chats = encoder.chats
        self._targets = TargetEncoder(encoder.text)
        self._former = FormerChatEncoder(encoder.text)
        self._agreed_builds: set[Hashable] = set()

    def agrees_on_input(self, item: StoredInput) -> bool:
        for chunk in item.chunks(self._reading, None):
            rows = chunk.parse()
            if rows.bad or not all(self._agrees_on(chat) for chat in rows.values):
                return False
        return True

    def _agrees_on(self, chat: Conversation) -> bool:
        if not chat.turns:
            return True
        if not chat.is_plain:
            return False
        build = _build_of(chat)
        if build not in self._agreed_builds:
            if sum(len(turn.get("content", "")) for turn in chat.turns) > _LONGEST_COMPARED_CHAT:
                return False
            try:
                former = self._former.encode(chat.turns, chat.tools, self._chats.answers_only)
                ((ids, labels, _),) = self._targets.encode([self._chats.target_text(chat)])
            except ValueError:
                return False
            if not np.array_equal(former.ids, ids):
                return False
            if not np.array_equal(former.labels_or_ids, Tokens(ids, labels).labels_or_ids):
                return False
            self._agreed_builds.add(build)
        return True


def _build_of(chat: Conversation) -> Hashable:
    turns = []
    for turn in chat.turns:
        content = turn.get("content", "")
        calls = tuple(tuple(call) for call in turn.get("tool_calls", ()))
        turns.append((turn["role"], tuple(turn), calls, bool(content), content[:1].isspace(), "</think>" in content))
    return bool(chat.tools), tuple(turns)


def _read_memo(memo: Path) -> dict[str, bool]:
    try:
        return {fingerprint: answer for fingerprint, answer in disk.read_json(memo).items() if isinstance(answer, bool)}
    except (OSError, ValueError, AttributeError):
        return {}
