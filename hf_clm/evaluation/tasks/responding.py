"""A model's responses to requests. lm_eval's own class for Hugging Face models tokenizes, batches and generates."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedTokenizerBase
from transformers.modeling_outputs import CausalLMOutput

from hf_clm.errors import RunError, first_line
from hf_clm.evaluation.generation import without_auxiliary_loss
from hf_clm.evaluation.tasks.isolation import isolated
from hf_clm.evaluation.tasks.request import Response, TaskRequest
from hf_clm.model.anatomy import language_model
from hf_clm.system.device import Device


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
        with self.autocast():
            # With sharded weights, transformers would wait for the other ranks in a way of its own.
            return cast(GenerationMixin, self.model).generate(**options, synced_gpus=False)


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
        harness = HFLM(model, tokenizer=tokenizer, backend="causal", batch_size=batch_size)
        harness.set_cache_hook(_Progress(after_response))
        for kind in dict.fromkeys(request.kind for request in requests):
            positions = [position for position, request in enumerate(requests) if request.kind == kind]
            instances = [
                Instance(kind, doc={}, arguments=requests[position].arguments, idx=0) for position in positions
            ]
            try:
                responses.update(zip(positions, getattr(harness, kind)(instances), strict=True))
            except (AssertionError, TypeError, ValueError) as error:
                tasks = ", ".join(dict.fromkeys(requests[position].task for position in positions))
                raise RunError(f"eval_tasks: lm_eval failed on an example of {tasks}: {first_line(error)}.") from error
    return [responses[position] for position in range(len(requests))]
