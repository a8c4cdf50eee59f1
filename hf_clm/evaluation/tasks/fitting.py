"""Whether tasks fit a model's tokenizer and context. lm_eval would find out only at the first evaluation."""

import inspect
from collections import Counter
from functools import cache

from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedTokenizerBase

from hf_clm.errors import UserError
from hf_clm.evaluation.tasks.request import GENERATION, LIKELIHOOD, ROLLING_LIKELIHOOD, TaskRequest
from hf_clm.evaluation.tasks.tasks import Tasks
from hf_clm.system import console
from hf_clm.system.device import cpu

_TEXTS_AT_ONCE = 1024


def check(tasks: Tasks, tokenizer: PreTrainedTokenizerBase | None, config: PreTrainedConfig, vocabulary: int) -> None:
    """`vocabulary` is the number of the model's embeddings."""
    from lm_eval.models.utils import resolve_max_length

    from hf_clm.evaluation.tasks.isolation import isolated

    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise UserError("eval_tasks needs a tokenizer. Set tokenizer_name, or give the trainer a processing_class.")
    if tokenizer.eos_token_id is None:
        raise UserError("eval_tasks needs a tokenizer with an end-of-text token. Set eos_token.")
    if tokenizer.vocab_size > vocabulary:
        raise UserError(
            f"eval_tasks: the tokenizer has {tokenizer.vocab_size:,} tokens, and the model only {vocabulary:,}. "
            "Set tokenizer_name to the model's own."
        )

    context = resolve_max_length(config, tokenizer)
    length_of = _lengths(_texts_of(tasks.requests), tokenizer)
    cut_examples = set()
    with isolated(cpu()):
        for request in tasks.requests:
            measure = _likelihood_length if request.kind == LIKELIHOOD else _generation_length
            if request.kind != ROLLING_LIKELIHOOD and measure(request, length_of, context) > context:
                cut_examples.add((request.task, request.example))
    for task, count in Counter(task for task, _ in sorted(cut_examples)).items():
        console.note(
            f"{task}: {count:,} of {console.plural(tasks.examples[task], 'example')} exceed the model's context of "
            f"{context:,} tokens, and lose the start of their prompt, as they do in lm_eval."
        )


def _texts_of(requests: list[TaskRequest]) -> list[str]:
    """Those whose length matters. A text for perplexity is scored in windows."""
    texts = set()
    for request in requests:
        prompt, *rest = request.arguments
        if not isinstance(prompt, str) or (request.kind == LIKELIHOOD and not isinstance(rest[0], str)):
            raise _bad_example(request, "its prompt or its answer is not text")
        if request.kind == LIKELIHOOD:
            texts |= {prompt.rstrip(), prompt + rest[0]}  # lm_eval takes a prompt's last spaces for the answer's.
        if request.kind == GENERATION:
            texts.add(prompt)
    return list(texts)


def _lengths(texts: list[str], tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    lengths = {}
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        chunk = texts[start : start + _TEXTS_AT_ONCE]
        for text, ids in zip(chunk, tokenizer(chunk, verbose=False)["input_ids"], strict=True):
            lengths[text] = len(ids)
    return lengths


def _likelihood_length(request: TaskRequest, length_of: dict[str, int], context: int) -> int:
    """The tokens that the model would read. Raises if no cut can make the request fit."""
    prompt, continuation = request.arguments
    prompt_tokens = length_of[prompt.rstrip()]
    answer_tokens = length_of[prompt + continuation] - prompt_tokens
    if prompt and not prompt_tokens:  # An empty one gets a start token.
        raise _bad_example(request, "its prompt is blank")
    if answer_tokens <= 0:
        raise _bad_example(request, f"the answer {continuation!r} adds no token to the prompt")
    if answer_tokens > context:
        raise _bad_example(request, f"its answer exceeds the model's context of {context:,} tokens")
    return prompt_tokens + answer_tokens - 1  # The last one is only predicted.


def _generation_length(request: TaskRequest, length_of: dict[str, int], context: int) -> int:
    """The prompt's tokens with the most that may follow. Raises if no cut can make the request fit."""
    from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS
    from lm_eval.models.utils import normalize_gen_kwargs

    prompt, stated_options = request.arguments
    options = normalize_gen_kwargs(stated_options, DEFAULT_MAX_GEN_TOKS)
    if unknown := sorted(options.keys() - _generation_options()):
        raise UserError(
            f"eval_tasks: {request.task} has {unknown[0]!r} in its generation_kwargs. Correct or remove it."
        )
    if options["max_gen_toks"] >= context:
        raise UserError(
            f"eval_tasks: {request.task} generates up to {options['max_gen_toks']:,} tokens, and the model's context "
            f"has {context:,}. Lower max_gen_toks in the task's generation_kwargs, or remove the task."
        )
    if not length_of[prompt]:
        raise _bad_example(request, "its prompt is empty")
    return length_of[prompt] + options["max_gen_toks"]


@cache
def _generation_options() -> set[str]:
    """lm_eval's own, and those that it hands to `generate`."""
    return {"until", "max_gen_toks", *vars(GenerationConfig()), *inspect.signature(GenerationMixin.generate).parameters}


def _bad_example(request: TaskRequest, problem: str) -> UserError:
    return UserError(
        f"eval_tasks: {request.task} cannot score example {request.example + 1}: {problem}. "
        "Correct the task or its data, or remove it."
    )
