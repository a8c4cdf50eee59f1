import re

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.optim.test_rehearsal import rehearse


@pytest.mark.parametrize(
    ("changes", "warns"),
    [
        ({"dtype": "bfloat16"}, True),
        ({"dtype": "auto"}, True),
        ({"dtype": "bfloat16", "learning_rate": 1e-3}, False),
        ({"dtype": "bfloat16", "lora_r": 2}, False),
        ({"dtype": "bfloat16", "optim": "adamw_torch_8bit", "optim_args": "bf16_stochastic_round=True"}, False),
        ({"bf16": True}, False),
    ],
    ids=str,
)
def test_bfloat16_weights_at_a_fine_tuning_rate(changes, warns, settings, base, capsys):
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained("half")
    rehearse(settings, **{"model_name_or_path": "half", "learning_rate": 2e-5, **changes})
    stated = re.search(r"larger than ([\d.]+)\. Those will never change.*bf16: true", capsys.readouterr().err)
    assert bool(stated) == warns
    if warns:
        weights = torch.linspace(1e-4, 1, 10**5).bfloat16()
        moves = (weights.float() - 2e-5).bfloat16() != weights
        assert float(weights[moves].max()) == pytest.approx(float(stated[1]), rel=0.01)
