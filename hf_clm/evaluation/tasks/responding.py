"""A model's responses to requests. lm_eval's own class for Hugging Face models tokenizes, batches and generates."""

import heapq
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import resolve_max_length
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedTokenizerBase
from transformers.modeling_outputs import CausalLMOutput

from hf_clm.errors import RunError, first_line
from hf_clm.evaluation.generation import without_auxiliary_loss
from hf_clm.evaluation.tasks.isolation import isolated
from hf_clm.evaluation.tasks.request import GENERATION, Response, TaskRequest
from hf_clm.model.anatomy import language_model, vocabulary_size
from hf_clm.system.device import Device

_LOGITS_PER_BATCH = 2**29  # 2 GiB in float32, or 4,096 tokens with a vocabulary of 128k
_LONGEST_TEXTS_TOKENIZED = 64  # The text with the most bytes need not have the most tokens.


class BorrowedModel:
    """What lm_eval needs of a model. Given the model itself, it would tie its weights again and turn autocast off."""

    def __init__(
        self, model: nn.Module, device: Device, *, autocast_dtype: torch.dtype | None, logits_dtype: torch.dtype
    ) -> None:
        self.model = language_model(model)
        self.config = self.model.config
        self.device = device.place
        self.autocast = lambda: device.autocast(autocast_dtype)
        self.logits_dtype = logits_dtype

    def __call__(self, input_ids: Tensor) -> CausalLMOutput:
        with torch.no_grad(), self.autocast():
            logits = self.model(input_ids=input_ids, use_cache=False).logits
        return CausalLMOutput(logits=logits.to(self.logits_dtype))

    def generate(self, **options: Any) -> object:
        options |= without_auxiliary_loss(self.model)
        options["synced_gpus"] = False  # With sharded weights, transformers would wait for the other ranks in its way.
        options["disable_compile"] = True  # With a static cache, it would record CUDA graphs for each shape of a batch.
        with self.autocast():
            return cast(GenerationMixin, self.model).generate(**options)


class _Progress:
    """lm_eval tells its cache of each response."""

    def __init__(self, after_response: Callable[[], object]) -> None:
        self.after_response = after_response

    def add_partial(self, *_request_and_response: object) -> None:
        self.after_response()


def respond(
    requests: Sequence[TaskRequest],
    model: BorrowedModel,
    tokenizer: PreTrainedTokenizerBase,
    *,
    device: Device,
    batch_size: int,
    after_response: Callable[[], object],
) -> list[Response]:
    """lm_eval may change the tokenizer's padding."""
    responses: dict[int, Response] = {}
    with isolated(device):
        for kind in dict.fromkeys(request.kind for request in requests):
            positions = [position for position, request in enumerate(requests) if request.kind == kind]
            size = _batch_size([requests[position] for position in positions], model, tokenizer, at_most=batch_size)
            harness = HFLM(model, tokenizer=tokenizer, backend="causal", batch_size=size)
            harness.set_cache_hook(_Progress(after_response))
            instances = [
                Instance(kind, doc={}, arguments=requests[position].arguments, idx=0) for position in positions
            ]
            try:
                responses.update(zip(positions, getattr(harness, kind)(instances), strict=True))
            except (AssertionError, TypeError, ValueError) as error:
                tasks = ", ".join(dict.fromkeys(requests[position].task for position in positions))
                raise RunError(f"eval_tasks: lm_eval failed on an example of {tasks}: {first_line(error)}.") from error
    return [responses[position] for position in range(len(requests))]


def _batch_size(
    requests: list[TaskRequest], model: BorrowedModel, tokenizer: PreTrainedTokenizerBase, *, at_most: int
) -> int:
    """For requests of one kind. lm_eval holds all the logits of a batch three times over, unless it generates."""
    if requests[0].kind == GENERATION:
        return at_most
    texts = ["".join(request.arguments) for request in requests]
    candidates = heapq.nlargest(_LONGEST_TEXTS_TOKENIZED, texts, key=lambda text: len(text.encode(errors="replace")))
    longest = max(len(ids) for ids in tokenizer(candidates, verbose=False)["input_ids"])
    tokens = min(longest, resolve_max_length(model.config, tokenizer))
    logits_of_one = max(1, tokens) * vocabulary_size(model.model)
    return max(1, min(at_most, _LOGITS_PER_BATCH // logits_of_one))
