"""The conversation of `hf-clm chat`. The answers go to standard output, and all else to standard error."""

import contextlib
import io
import sys
from collections.abc import Iterator, Mapping
from typing import cast

import torch
from torch import Tensor
from transformers import GenerationMixin, PreTrainedTokenizerBase, TextStreamer

from hf_clm.commands.chat_model import ChatModel
from hf_clm.errors import RunError, UserError
from hf_clm.model.anatomy import context_length, language_model
from hf_clm.system import closed_output, console
from hf_clm.system.closed_output import TolerantStream
from hf_clm.system.types import JsonObject

_CLEAR = "/clear"
_TURNS_OF_AN_EXCHANGE = 2  # a message and its answer


class Session:
    def __init__(
        self, chat: ChatModel, *, system: str | None, max_new_tokens: int, sampling: Mapping[str, float | bool]
    ) -> None:
        self.chat = chat
        self.max_new_tokens = max_new_tokens
        self.sampling = sampling
        self.context = context_length(language_model(chat.model).config) or sys.maxsize
        self.opening: list[JsonObject] = [{"role": "system", "content": system}] if system else []
        self.history: list[JsonObject] = []
        # A template that refuses the system prompt says so now, and not after each message.
        chat.format.prompt_ids([*self.opening, {"role": "user", "content": "Hello"}], chat.tokenizer)

    def run(self) -> None:
        _tolerate_any_character()
        if sys.stdin.isatty():
            _tell(f"Talking to {self.chat.name}. Ctrl-C stops an answer, {_CLEAR} starts anew, and Ctrl-D leaves.")
        for message in _messages():
            if message.strip() == _CLEAR:
                self.history.clear()
            elif message.strip():
                try:
                    self._reply_to(message)
                except UserError as error:
                    if not sys.stdin.isatty():  # later answers could not be matched to their messages
                        raise
                    _tell(f"note: {error}")
            if closed_output.is_closed():
                return

    def _reply_to(self, message: str) -> None:
        asking = {"role": "user", "content": message}
        ids = self._prompt_that_fits(asking)
        if len(ids) >= self.context:
            raise UserError(
                f"this message makes {len(ids):,} tokens, and the model's context holds {self.context:,}. Shorten it."
            )
        answer = self._answer(ids)
        if self.chat.format.has_turns and answer:
            self.history += [asking, {"role": "assistant", "content": answer}]

    def _prompt_that_fits(self, asking: JsonObject) -> list[int]:
        """Forget the oldest exchanges until there is room for an answer, or for half the context."""
        longest = self.context - min(self.max_new_tokens, self.context // 2)
        history = self.history
        while True:
            ids = self.chat.format.prompt_ids([*self.opening, *history, asking], self.chat.tokenizer)
            if len(ids) <= longest or not history:
                break
            history = history[_TURNS_OF_AN_EXCHANGE:]
        if len(history) < len(self.history) and len(ids) < self.context:
            forgotten = console.plural((len(self.history) - len(history)) // _TURNS_OF_AN_EXCHANGE, "exchange")
            _tell(f"note: the chat has outgrown the context of {self.context:,} tokens, so it loses {forgotten}.")
            self.history = history
        return ids

    def _answer(self, ids: list[int]) -> str:
        """Print it as it is generated."""
        room = min(self.max_new_tokens, self.context - len(ids))
        printer = _Printer(self.chat.tokenizer, self.chat.stop_ids)
        try:
            self._generate(ids, room, printer)
        except KeyboardInterrupt:
            printer.end()
            if not sys.stdin.isatty():  # the next messages are waiting, and nobody could stop them all
                raise
            _tell("note: stopped.")
        else:
            if not printer.has_stopped and room == self.max_new_tokens:
                _tell(f"note: the answer was cut off after {console.plural(room, 'token')}. Raise --max_new_tokens.")
            elif not printer.has_stopped:
                _tell(f"note: the answer was cut off, since the context of {self.context:,} tokens is full.")
        return cast(str, self.chat.tokenizer.decode(printer.answer_ids, skip_special_tokens=True))

    def _generate(self, ids: list[int], max_new_tokens: int, printer: TextStreamer) -> None:
        model = self.chat.model
        inputs = torch.tensor([ids], device=language_model(model).device)
        try:
            cast(GenerationMixin, model).generate(
                input_ids=inputs,
                attention_mask=torch.ones_like(inputs),
                max_new_tokens=max_new_tokens,
                eos_token_id=self.chat.stop_ids or None,
                pad_token_id=0,  # one row needs no padding, and a published id may be invalid
                num_beams=1,  # beams cannot be streamed
                num_return_sequences=1,
                use_cache=True,
                streamer=printer,
                **self.sampling,
            )
        except RuntimeError as error:
            if "probability tensor" not in str(error):
                raise
            raise RunError("the model's output is not finite. Try --dtype float32, or an earlier export.") from error


class _Printer(TextStreamer):
    """It keeps the answer's tokens, so that an answer that was stopped is in the history as far as it came."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stop_ids: list[int]) -> None:
        super().__init__(tokenizer, skip_special_tokens=True)
        self.stop_ids = stop_ids
        self.answer_ids: list[int] = []
        self.has_stopped = False
        self._has_seen_prompt = False

    def put(self, value: Tensor) -> None:
        if not self._has_seen_prompt:
            self._has_seen_prompt = True
            return
        for token in value.flatten().tolist():
            if token in self.stop_ids:
                self.has_stopped = True
            elif token < len(self.tokenizer):  # the model's vocabulary may be larger
                self.answer_ids.append(token)
                super().put(torch.tensor([token]))

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        print(console.printable(text), end="\n" if stream_end else "", file=TolerantStream(sys.stdout), flush=True)


def _tolerate_any_character() -> None:
    """No tokenizer takes undecodable bytes, and a model may write what the terminal's encoding lacks."""
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")


def _messages() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line.rstrip("\r\n") for line in sys.stdin)
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (importing it gives input() its line editing)
    while True:
        try:
            message = input("> ")
        except KeyboardInterrupt:  # as in a shell, this drops the line
            _tell("")
            continue
        except EOFError:
            _tell("")
            return
        yield message


def _tell(text: str) -> None:
    print(console.printable(text), file=TolerantStream(sys.stderr), flush=True)
