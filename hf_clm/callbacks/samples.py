"""Text from the model at each evaluation."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.checkpoints.state import stopped_by
from hf_clm.config.recipe import compute_dtype_of
from hf_clm.config.training import ClmTrainingArguments
from hf_clm.model.anatomy import context_length, language_model
from hf_clm.model.undisturbed import undisturbed
from hf_clm.system import console, ranks
from hf_clm.system.device import device_at
from hf_clm.system.metric_names import STEP


class SampleCallback(TrainerCallback):
    """Continues `prompts` at each evaluation and at the end, to the console, samples.jsonl and `state.samples`.

    With `chat`, a prompt is a user's turn. Every rank generates, as sharded weights require, and always with the same
    draws, so that samples differ only by what the model has learned.
    """

    def __init__(self, prompts: Sequence[str], max_new_tokens: int = 64, chat: bool = False) -> None:
        self.prompts, self.max_new_tokens, self.chat = prompts, max_new_tokens, chat

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        folder = RunFolder(Path(args.output_dir))
        ranks.run_and_share(lambda: folder.refuse_collisions(["samples.jsonl"]), here=args.should_save)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        model, tokenizer = kwargs["model"], kwargs["processing_class"]
        device = device_at(args.device)
        with undisturbed(model, device), device.autocast(_autocast_dtype(args)):
            texts = [self._continue(model, tokenizer, prompt, args) for prompt in self.prompts]
        state.samples = [
            {STEP: state.global_step, "prompt": p, "text": t} for p, t in zip(self.prompts, texts, strict=True)
        ]
        for record in state.samples:
            console.say("  sample:\n" + "\n".join(f"    | {line}" for line in self.shown(record).split("\n")))
            if args.should_save:
                RunFolder(Path(args.output_dir)).append("samples.jsonl", record)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        current = any(record[STEP] == state.global_step for record in getattr(state, "samples", []))
        if not current and not stopped_by(state):
            self.on_evaluate(args, state, control, **kwargs)

    def shown(self, record: dict[str, Any]) -> str:
        return record["prompt"] + "\n→ " * self.chat + record["text"]

    def _continue(self, model: Any, tokenizer: Any, prompt: str, args: TrainingArguments) -> str:
        if self.chat:
            turn = [{"role": "user", "content": prompt}]
            ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=True)["input_ids"]
        else:
            ids = tokenizer(prompt)["input_ids"] or [tokenizer.bos_token_id or tokenizer.eos_token_id or 0]
        context = context_length(language_model(model).config) or len(ids) + self.max_new_tokens
        new = min(self.max_new_tokens, max(context // 2, context - len(ids)))
        inputs = torch.tensor([ids[-(context - new) :]], device=args.device)
        device_at(args.device).seed(0)
        try:
            output = model.generate(
                input_ids=inputs,
                attention_mask=torch.ones_like(inputs),
                max_new_tokens=new,
                do_sample=True,
                top_k=40,
                temperature=0.7,
                use_cache=True,
                synced_gpus=args.world_size > 1,
                pad_token_id=tokenizer.eos_token_id or 0,
            )
        except RuntimeError as error:
            if "probability tensor" not in str(error):
                raise
            return " [the model's output is not finite]"
        # Decoded alone, the new tokens would lose a leading space in some tokenizers.
        known = [token for token in output[0].tolist() if token < len(tokenizer)]
        whole, start = (tokenizer.decode(tokens, skip_special_tokens=True) for tokens in (known, inputs[0]))
        return whole[len(start) :]


def _autocast_dtype(args: TrainingArguments) -> torch.dtype | None:
    """On a stock Trainer, the model computes as accelerate has set it up."""
    return compute_dtype_of(args) if isinstance(args, ClmTrainingArguments) else None
