"""Text from the model at each evaluation."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import nn
from transformers import (
    GenerationMixin,
    PreTrainedTokenizerBase,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from hf_clm.callbacks.events import Event
from hf_clm.checkpoints.output_dir import output_dir_of
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.checkpoints.state import Continuation, start_state, stopped_by
from hf_clm.config.recipe import compute_dtype_of
from hf_clm.config.training import ClmTrainingArguments
from hf_clm.errors import UserError
from hf_clm.evaluation.generation import without_auxiliary_loss
from hf_clm.model.anatomy import context_length, language_model
from hf_clm.model.chat_format import ChatFormat, stop_ids_in
from hf_clm.model.undisturbed import undisturbed
from hf_clm.system import console, ranks
from hf_clm.system.device import device_at

SAMPLES_FILE = "samples.jsonl"


class SampleCallback(TrainerCallback):
    """Continues `prompts` at each evaluation and at the end, to the console, samples.jsonl and `state.samples`.

    With `chat`, a prompt is a user's turn, in the format that the model is trained in. Every rank generates, as sharded
    weights require, and always with the same draws, so that samples differ only by what the model has learned.
    """

    def __init__(self, prompts: Sequence[str], max_new_tokens: int = 64, chat: bool = False) -> None:
        self.prompts = prompts
        self.max_new_tokens = max_new_tokens
        self.chat = chat

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        folder = RunFolder(output_dir_of(args))
        ranks.run_and_share(lambda: folder.refuse_collisions([SAMPLES_FILE]), here=args.should_save)

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        event = Event(kwargs)
        if event.tokenizer is None:
            raise UserError("SampleCallback needs a tokenizer. Pass one to the trainer as processing_class.")
        device = device_at(args.device)
        continuations = []
        with undisturbed(event.model, device), device.autocast(_autocast_dtype(args)):
            for prompt in self.prompts:
                text = self._continue(prompt, model=event.model, tokenizer=event.tokenizer, args=args)
                continuations.append(Continuation(optimizer_step=state.global_step, prompt=prompt, text=text))
        start_state(state)["samples"] = continuations
        for continuation in continuations:
            self._print(continuation)
            if args.should_save:
                RunFolder(output_dir_of(args)).append(SAMPLES_FILE, continuation)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        latest = start_state(state).get("samples", [])
        is_up_to_date = any(continuation["optimizer_step"] == state.global_step for continuation in latest)
        if not is_up_to_date and not stopped_by(state):
            self.on_evaluate(args, state, control, **kwargs)

    def _print(self, continuation: Continuation) -> None:
        separator = "\n→ " if self.chat else ""
        whole = continuation["prompt"] + separator + continuation["text"]
        console.say("  sample:\n" + "\n".join(f"    | {line}" for line in whole.split("\n")))

    def _continue(
        self, prompt: str, *, model: nn.Module, tokenizer: PreTrainedTokenizerBase, args: TrainingArguments
    ) -> str:
        ids, new_tokens = self._fit_into_context(self._encode(prompt, model, tokenizer), model)
        inputs = torch.tensor([ids], device=args.device)
        device_at(args.device).seed(0)
        try:
            output = cast(GenerationMixin, model).generate(
                input_ids=inputs,
                attention_mask=torch.ones_like(inputs),
                max_new_tokens=new_tokens,
                do_sample=True,
                top_k=40,
                temperature=0.7,
                use_cache=True,
                synced_gpus=args.world_size > 1,
                pad_token_id=tokenizer.eos_token_id or 0,
                **without_auxiliary_loss(model),
            )
        except RuntimeError as error:
            if "probability tensor" not in str(error):
                raise
            return " [the model's output is not finite]"
        # The model's vocabulary may be larger than the tokenizer's.
        known_ids = [token for token in output[0].tolist() if token < len(tokenizer)]
        if self.chat and known_ids[-1] in stop_ids_in(language_model(model).generation_config):
            known_ids.pop()  # decoding would skip it only if it is a special token
        # Decoded alone, the new tokens would lose a leading space in some tokenizers.
        whole = tokenizer.decode(known_ids, skip_special_tokens=True)
        beginning = tokenizer.decode(ids, skip_special_tokens=True)
        return str(whole[len(beginning) :])

    def _encode(self, prompt: str, model: nn.Module, tokenizer: PreTrainedTokenizerBase) -> list[int]:
        if self.chat:
            chat_format = ChatFormat.of(model) or ChatFormat()
            ids = chat_format.prompt_ids([{"role": "user", "content": prompt}], tokenizer)
        else:
            ids = tokenizer(prompt)["input_ids"]
        return ids or [tokenizer.bos_token_id or tokenizer.eos_token_id or 0]

    def _fit_into_context(self, ids: list[int], model: nn.Module) -> tuple[list[int], int]:
        """The end of the prompt, and how many tokens may follow it. A long prompt yields up to half the context."""
        context = context_length(language_model(model).config) or len(ids) + self.max_new_tokens
        room = max(context // 2, context - len(ids))
        new_tokens = min(self.max_new_tokens, room)
        prompt_tokens = context - new_tokens
        return ids[-prompt_tokens:], new_tokens


def _autocast_dtype(args: TrainingArguments) -> torch.dtype | None:
    """On a stock Trainer, the model computes as accelerate has set it up."""
    return compute_dtype_of(args) if isinstance(args, ClmTrainingArguments) else None
