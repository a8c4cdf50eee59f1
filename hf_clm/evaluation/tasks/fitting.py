"""Whether tasks fit a model's tokenizer and context. lm_eval would find out only at the first evaluation."""

from collections import Counter

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from hf_clm.errors import UserError
from hf_clm.evaluation.tasks.request import GENERATION, LIKELIHOOD, TaskRequest
from hf_clm.evaluation.tasks.tasks import Tasks
from hf_clm.system import console

_SPECIAL_TOKENS = 4  # No tokenizer adds more to a text, or makes more than one token of a byte.


def check(tasks: Tasks, tokenizer: PreTrainedTokenizerBase | None, config: PreTrainedConfig, vocabulary: int) -> None:
    """`vocabulary` is the number of the model's embeddings."""
    from lm_eval.models.utils import resolve_max_length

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
    cut_examples = {
        (request.task, request.example) for request in tasks.requests if _is_cut(request, tokenizer, context)
    }
    for task, count in Counter(task for task, _ in sorted(cut_examples)).items():
        console.note(
            f"{task}: {count:,} of {console.plural(tasks.examples[task], 'example')} exceed the model's context of "
            f"{context:,} tokens, and lose the start of their prompt, as they do in lm_eval."
        )


def _is_cut(request: TaskRequest, tokenizer: PreTrainedTokenizerBase, context: int) -> bool:
    """Raises if no cut can make it fit."""
    from lm_eval.defaults import DEFAULT_MAX_GEN_TOKS
    from lm_eval.models.utils import normalize_gen_kwargs

    def exceeds(text: str, tokens: int) -> bool:
        is_surely_shorter = len(text.encode()) + _SPECIAL_TOKENS <= tokens
        return not is_surely_shorter and len(tokenizer.encode(text, verbose=False)) > tokens

    where = f"eval_tasks: {request.task}, example {request.example + 1}"
    if request.kind == GENERATION:
        prompt, options = request.arguments
        new_tokens = normalize_gen_kwargs(options, DEFAULT_MAX_GEN_TOKS)["max_gen_toks"]
        if new_tokens >= context:
            raise UserError(
                f"eval_tasks: {request.task} generates up to {new_tokens:,} tokens, and the model's context has "
                f"{context:,}. Lower max_gen_toks in the task's generation_kwargs, or remove the task."
            )
        return exceeds(prompt, context - new_tokens)
    if request.kind == LIKELIHOOD:
        prompt, continuation = request.arguments
        if not isinstance(prompt, str) or not isinstance(continuation, str):
            raise UserError(f"{where}: the prompt and the answer must be text. Check doc_to_text and doc_to_target.")
        if not continuation:
            raise UserError(f"{where}: the answer is empty, so there is nothing to score. Correct or remove it.")
        if exceeds(continuation, context):
            raise UserError(f"{where}: the answer exceeds the model's context of {context:,} tokens. Remove the task.")
        return exceeds(prompt + continuation, context + 1)  # The last token is only predicted.
    return False  # A text for perplexity is scored in windows.
