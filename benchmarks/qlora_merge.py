"""python -m benchmarks.qlora_merge: the held-out loss of each way to merge QLoRA's adapters, after a short run."""

import json
import tempfile
from pathlib import Path

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import hf_clm
from benchmarks import real_data

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TRAINED_CHATS = 256
_HELD_OUT_CHATS = 64
_LONGEST_CHAT = 128  # tokens


@torch.no_grad()
def _losses_and_choices(model: nn.Module, rows: list[real_data.Row]) -> tuple[Tensor, Tensor]:
    """For each target, its loss and the token that the model finds likeliest."""
    losses, choices = [], []
    for row in rows:
        targets = torch.tensor(row["labels"][1:])
        is_target = targets != real_data.IGNORED
        logits = model.eval()(torch.tensor([row["input_ids"]])).logits[0, :-1][is_target]
        losses.append(nn.functional.cross_entropy(logits, targets[is_target], reduction="none"))
        choices.append(logits.argmax(dim=-1))
    return torch.cat(losses), torch.cat(choices)


def _compare(folder: Path) -> None:
    rows = real_data.chats(MODEL, _TRAINED_CHATS + _HELD_OUT_CHATS, _LONGEST_CHAT, None)
    train_file = folder / "chats.jsonl"
    train_file.write_text("".join(json.dumps(row) + "\n" for row in rows[:_TRAINED_CHATS]))
    run = folder / "run"
    trainer = hf_clm.train(
        model=MODEL,
        train_dataset=train_file,
        output_dir=str(run),
        lora_r=16,
        load_in_4bit=True,
        learning_rate=5e-4,
        per_device_train_batch_size=4,
        num_train_epochs=1,
        eval_strategy="no",
        use_cpu=True,
    )

    def load(name: str | Path, dtype: torch.dtype = torch.float32, *, in_4_bits: bool = False) -> nn.Module:
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4") if in_4_bits else None
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, quantization_config=nf4, device_map="cpu")

    models = {
        "as trained": lambda: trainer.model,
        "merged into the dequantized weights": lambda: load(run),
        "the same, rounded to bfloat16": lambda: load(run, torch.bfloat16).float(),
        "the same, quantized to nf4 again": lambda: load(run, in_4_bits=True),
        "merged into the original weights": lambda: PeftModel.from_pretrained(load(MODEL), run / "adapter"),
        "before training, in nf4": lambda: load(MODEL, in_4_bits=True),
        "before training, unquantized": lambda: load(MODEL),
    }
    trained_choices = None
    for label, model in models.items():
        losses, choices = _losses_and_choices(model(), rows[_TRAINED_CHATS:])
        if trained_choices is None:
            trained_choices = choices
        agreement = (choices == trained_choices).float().mean()
        print(f"{label:<40}loss {losses.mean():.4f}, the trained model's choice at {agreement:.1%} of {len(losses):,}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        _compare(Path(temporary))
