import json
import shutil
from pathlib import Path

import msgpack
import pytest
import torch
from transformers import AutoModelForCausalLM

import hf_clm
from tests import support

SAVED = Path(__file__).with_name("flax")


def run(model, **more):
    rows = support.write_jsonl("rows.jsonl", [[1, 2, 3]] * 8)
    return hf_clm.train(
        model_name=str(model),
        data_dir=rows,
        output_dir="out",
        max_steps=1,
        learning_rate=0,
        **{"from_flax": True, **more},
    )


@pytest.mark.parametrize("kind", ["gpt2", "gptj", "gpt_neo", "llama"])
def test_the_logits_are_those_of_flax(kind):
    run(SAVED / kind, use_cpu=True)
    expected = support.read(SAVED / kind, "expected.json")
    logits = AutoModelForCausalLM.from_pretrained("out")(torch.tensor(expected["ids"])).logits
    torch.testing.assert_close(logits, torch.tensor(expected["logits"]), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tree: tree["transformer"].pop("ln_f"), "lacks 2 weights"),
        (lambda tree: tree.update(extra=tree["transformer"]["ln_f"]), "no place for extra"),
        (lambda tree: tree["transformer"].update(wpe=tree["transformer"]["wte"]), "has the shape"),
    ],
)
def test_every_weight_is_accounted_for(change, message):
    file = Path(shutil.copytree(SAVED / "gpt2", "model"), "flax_model.msgpack")
    tree = msgpack.unpackb(file.read_bytes())
    change(tree)
    file.write_bytes(msgpack.packb(tree))
    with pytest.raises(hf_clm.UserError, match=message):
        run("model")


def test_refusals(base):
    with pytest.raises(hf_clm.UserError, match="set from_flax: true"):
        run(SAVED / "gpt2", from_flax=False)
    with pytest.raises(hf_clm.UserError, match=r"has no flax_model\.msgpack"):
        run(base)
    file = Path(shutil.copytree(SAVED / "gpt2", "model"), "flax_model.msgpack")
    file.write_bytes(file.read_bytes()[:500])
    with pytest.raises(hf_clm.UserError, match="cut off"):
        run("model")
    Path("model/config.json").write_text(json.dumps({"model_type": "opt"}))
    with pytest.raises(hf_clm.UserError, match="not opt"):
        run("model")
