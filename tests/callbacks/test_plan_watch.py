import pytest
import torch
from transformers import AutoModelForCausalLM, TrainerCallback

import hf_clm
from tests import support

COMPILED = {"torch_compile_backend": "eager", "packing": True, "block_size": 16, "max_steps": 5}


def test_a_plan_that_holds_needs_no_word(settings, capsys):
    trainer = hf_clm.train(settings, **COMPILED, lora_r=2, activation_checkpointing=True)
    assert {"compiled per block", "fused LoRA"} <= set(trainer.tuning.labels)
    assert "warning" not in capsys.readouterr().err


def test_compiled_code_that_does_not_run(settings, capsys):
    class StopsCompiling(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            torch.compiler.set_stance("force_eager")

    try:
        hf_clm.train(settings, **COMPILED, callbacks=[StopsCompiling()])
    finally:
        torch.compiler.set_stance("default")
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
    assert "the plan says 'compiled whole', but that did not run in 3 steps: torch.compile ran no graph" in line


@pytest.mark.slow
def test_code_that_keeps_recompiling(settings, capsys):
    class ChangesAConstant(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            model.model.norm.variance_epsilon *= 1.01

    torch.compiler.reset()
    hf_clm.train(settings, **{**COMPILED, "max_steps": 4}, callbacks=[ChangesAConstant()])
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
    assert "compilation keeps recompiling, in 3 of 3 steps" in line and "variance_epsilon" in line


def test_speed_ups_that_a_users_own_objects_leave_idle(base, capsys):
    def pad_left(rows):
        return {name: value.flip(1) for name, value in hf_clm.ClmCollator()(rows).items()}

    model = AutoModelForCausalLM.from_pretrained(base)
    rows = [{"input_ids": row} for row in support.id_rows(16)]
    args = hf_clm.ClmTrainingArguments("out", use_cpu=True, max_steps=2, eval_on_start=True)
    sgd = torch.optim.SGD(model.parameters(), lr=0.1)
    trainer = hf_clm.ClmTrainer(
        model, args, data_collator=pad_left, train_dataset=rows, eval_dataset=rows[:1], optimizers=(sgd, None)
    )
    trainer.train()
    lines = [line for line in capsys.readouterr().err.splitlines() if "did not run in 2 steps" in line]
    assert [line.split("'")[1] for line in lines] == ["no attention mask", "no padding", "clipping inside AdamW"]
    assert "foreign collator" in lines[0] and "not torch's fused AdamW" in lines[2]
