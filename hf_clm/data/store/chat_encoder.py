"""A chat, or a prompt with its completion, to the text that the model reads and the stretches that it learns."""

from dataclasses import dataclass
from functools import cached_property
from typing import cast

from transformers import PreTrainedTokenizerBase

from hf_clm.data.reading.conversation import Completion, Conversation
from hf_clm.data.reading.values import check_unicode
from hf_clm.data.store.target_text import TargetText, shared_length
from hf_clm.errors import UserError
from hf_clm.model.chat_template import ChatTemplate, template_of
from hf_clm.model.chat_template.answers import Answer, end_of_line_breaks, within_generation_tags
from hf_clm.model.chat_template.rendering import Chat, Span, check_variables
from hf_clm.model.chat_template.template import Rendered
from hf_clm.system.types import JsonObject

RULES_VERSION = 2  # It enters the token store's name. Raise it when a row's tokens or labels change.


@dataclass
class ChatEncoder:
    tokenizer: PreTrainedTokenizerBase
    end_of_text: int
    variables: JsonObject  # chat_template_kwargs
    answers_only: bool = False
    completions_only: bool = False
    like_trl: bool = False
    template_name: str | None = None  # For messages, if it is not the tokenizer's own.

    def token_rules(self) -> JsonObject:
        return {
            "version": RULES_VERSION,
            "templates": self.tokenizer.chat_template,
            "special_tokens": self.tokenizer.special_tokens_map,
            "variables": self.variables,
            "answers_only": self.answers_only,
            "completions_only": self.completions_only,
            "like_trl": self.like_trl,
        }

    @cached_property
    def template(self) -> ChatTemplate:
        """Raises UserError if there is none, or if it is unfit for the job."""
        return self._checked_template(with_tools=False)

    @cached_property
    def _template_for_tools(self) -> ChatTemplate:
        return self._checked_template(with_tools=True)

    def target_text(self, row: Conversation | Completion) -> TargetText:
        """Raises ValueError for a row that the template rejects, or of which it would drop something."""
        if isinstance(row, Completion):
            return self._of_completion(row)
        if not row.turns:
            return TargetText("", targets=None)

        check_variables(row.template_variables or {})
        template = self._template_for_tools if row.tools else self.template
        unweighted = {number for number, turn in enumerate(row.turns) if turn.get("weight") == 0}
        turns = [_without_weight(turn) for turn in row.turns] if unweighted else row.turns
        rendered = template.render(Chat(turns, row.tools, self.variables | (row.template_variables or {})))
        check_unicode(rendered.text)

        first_trained_turn = row.prompt_turns if self.completions_only else 0
        if not self.answers_only and not first_trained_turn:
            return self._of_whole_chat(template, rendered, unweighted)
        return self._of_part_of_a_chat(template, rendered, unweighted, first_trained_turn)

    def _checked_template(self, with_tools: bool) -> ChatTemplate:
        name = self.tokenizer.name_or_path or "the tokenizer"
        if not self.tokenizer.chat_template:
            raise UserError(
                f"the rows are chats, but {name} has no chat template. Set chat_template to chatml or to a Jinja "
                "file, or tokenizer_name to an instruct model. Rows with one answer can also take a prompt_format "
                "with their columns as fields, such as 'Question: {instruction}\\n{input}\\nAnswer: '."
            )
        try:
            template = template_of(self.tokenizer, self.variables, with_tools=with_tools)
            if self.answers_only and not template.has_generation_tags:
                template.check_answers_can_be_found()
        except ValueError as error:
            named = self.template_name or f"of {name}"
            raise UserError(
                f"cannot find the answers in the chat template {named}. On a plain chat of two rounds, {error}"
            ) from error
        return template

    def _of_completion(self, row: Completion) -> TargetText:
        text = row.prompt + row.completion
        if not text:
            return TargetText("", targets=None)
        is_all_trained = not self.completions_only and not self.answers_only
        return TargetText(text, None if is_all_trained else [Span(len(row.prompt), len(text))], is_document=True)

    def _of_whole_chat(self, template: ChatTemplate, rendered: Rendered, unweighted: set[int]) -> TargetText:
        """As any document, it ends with the end-of-text token."""
        text = rendered.text
        adds_end = self._lacks_end_of_text(text)
        if not unweighted:
            return TargetText(text, targets=None, adds_end_of_text=adds_end)
        left_out = _spans_of_turns(unweighted, rendered, template.answers(rendered))
        return TargetText(
            text,
            targets=_without(Span(0, len(text)), left_out),
            adds_end_of_text=adds_end,
            end_is_target=len(rendered.chat.turns) - 1 not in unweighted,
        )

    def _of_part_of_a_chat(
        self, template: ChatTemplate, rendered: Rendered, unweighted: set[int], first_trained_turn: int
    ) -> TargetText:
        tags_suffice = template.has_generation_tags and not unweighted and not first_trained_turn
        if tags_suffice and self.like_trl:
            return self._by_tags_alone(template, rendered)
        try:
            answers = template.answers(rendered)
        except ValueError:
            if tags_suffice:
                return self._by_tags_alone(template, rendered)
            raise

        if self.answers_only:
            trained = [each for each in answers if each.turn >= first_trained_turn and each.turn not in unweighted]
            targets = self._spans_of_answers(template, rendered, trained)
        else:
            completion = self._completion(template, rendered, answers, first_trained_turn)
            targets = _without(completion, _spans_of_turns(unweighted, rendered, answers))
        if not _ends_with_an_answer(rendered) or not targets or targets[-1].end < answers[-1].end:
            return TargetText(rendered.text, targets)
        return self._with_a_stop(rendered.text, targets, has_end_of_turn=template.is_a_token(answers[-1].end_word))

    def _by_tags_alone(self, template: ChatTemplate, rendered: Rendered) -> TargetText:
        adds_end = _ends_with_an_answer(rendered) and self._lacks_end_of_text(rendered.text)
        return TargetText(rendered.text, template.generation_spans(rendered.chat), adds_end_of_text=adds_end)

    def _with_a_stop(self, text: str, targets: list[Span], has_end_of_turn: bool) -> TargetText:
        """For a chat whose last target is its last answer. A model can stop only at a token, so it must learn one."""
        last = targets[-1]
        if text[last.end :].strip() == self._end_of_text_word:  # The template writes it after the end of the turn.
            return TargetText(text, [*targets[:-1], Span(last.start, len(text.rstrip()))])
        if not has_end_of_turn and self._lacks_end_of_text(text):
            return TargetText(text, [*targets[:-1], Span(last.start, len(text))], adds_end_of_text=True)
        return TargetText(text, targets)

    def _lacks_end_of_text(self, text: str) -> bool:
        """TRL never adds one to a chat. Many templates put a line break after it."""
        return not self.like_trl and not text.rstrip().endswith(self._end_of_text_word)

    def _spans_of_answers(self, template: ChatTemplate, rendered: Rendered, answers: list[Answer]) -> list[Span]:
        if template.has_generation_tags:
            tagged = template.generation_spans(rendered.chat)
            return [span for answer in answers for span in within_generation_tags(answer, tagged, rendered.text)]
        if self.like_trl:
            return [Span(answer.start, end_of_line_breaks(rendered.text, answer.end)) for answer in answers]
        return [Span(answer.start, answer.end) for answer in answers]

    def _completion(self, template: ChatTemplate, rendered: Rendered, answers: list[Answer], first_turn: int) -> Span:
        """From the turn with this number to the last."""
        text, chat = rendered.text, rendered.chat
        if self.like_trl:
            prompt = template.prompt(chat._replace(turns=chat.turns[:first_turn]))
            return Span(shared_length(prompt, text), len(text))
        spans = _spans_of_turns(set(range(first_turn, len(chat.turns))), rendered, answers)
        if not spans:
            return Span(len(text), len(text))
        return Span(spans[0].start, spans[-1].end)

    @cached_property
    def _end_of_text_word(self) -> str:
        return cast(str, self.tokenizer.convert_ids_to_tokens(self.end_of_text))


def _ends_with_an_answer(rendered: Rendered) -> bool:
    return rendered.chat.turns[-1]["role"] == "assistant"


def _without_weight(turn: JsonObject) -> JsonObject:
    return {key: value for key, value in turn.items() if key != "weight"}


def _spans_of_turns(numbers: set[int], rendered: Rendered, answers: list[Answer]) -> list[Span]:
    """In order. An assistant's turn is all of its answer, and another role's turn is its text."""
    spans = [Span(answer.start, answer.end) for answer in answers if answer.turn in numbers]
    for piece, start, end in rendered.locations.found:
        if piece.turn in numbers and rendered.chat.turns[piece.turn]["role"] != "assistant":
            spans.append(Span(start, end))
    return sorted(spans)


def _without(whole: Span, left_out: list[Span]) -> list[Span]:
    """`left_out` is in order."""
    spans = []
    start = whole.start
    for gap in left_out:
        spans.append(Span(start, min(gap.start, whole.end)))
        start = max(start, gap.end)
    spans.append(Span(start, whole.end))
    return [span for span in spans if span.start < span.end]
