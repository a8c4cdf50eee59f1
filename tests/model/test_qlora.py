import pytest

import hf_clm
from tests import support


@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_a_run_ends_with_a_plain_model(settings, bits):
    hf_clm.train(settings, lora_r=4, learning_rate=1e-2, **{bits: True})
    folder = settings["output_dir"]
    assert "quantization_config" not in support.read(folder, "config.json")
    loss = support.mean_loss(folder, support.id_rows(7, seed=1))
    assert loss == pytest.approx(support.logged(folder, "eval/loss")[-1], abs=1e-3)
