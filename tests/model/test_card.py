"""The model card that goes with each export."""

import pytest
from huggingface_hub import ModelCard

import hf_clm
from hf_clm.model.card import TrainingFacts, model_card
from hf_clm.model.origin import ModelOrigin
from tests import support


def card_of(base_name, output_dir="out"):
    training = TrainingFacts(
        output_dir=output_dir,
        step=1,
        epoch=None,
        tokens_seen=None,
        ledger={},
        scores={},
        optimizer_and_schedule={},
        global_batch=8,
        compute_dtype=None,
        max_grad_norm=None,
        seed=0,
    )
    return ModelCard(model_card(support.tiny_model("llama"), ModelOrigin(base_name), training, adapters_alone=False))


def test_the_model_card_keeps_paths_as_text(settings):
    hf_clm.train(settings, train_file=support.write_jsonl("<b>|![x](y).jsonl", support.id_rows(50)), max_steps=6)
    card = ModelCard.load("out/epoch-1/README.md")
    assert card.data.pipeline_tag == "text-generation"
    assert all(part in card.text for part in ("Base model", "Tokens seen", "onecycle", "eval/loss", "&lt;b&gt;"))
    assert "<b>" not in card.text and "![" not in card.text


def test_a_name_that_looks_like_a_template_is_not_evaluated():
    name = "{{ 7 + 1330 }} {% if %}"
    card = card_of(base_name=name, output_dir=name)
    assert f"# {name}\n" in card.text and f"| Base model | {name} |" in card.text


@pytest.mark.parametrize(
    ("base_name", "listed"), [("some-one/model", True), ("1.5", True), ("/a/folder", False), ("", False), (None, False)]
)
def test_the_metadata_names_only_a_base_model_from_the_hub(base_name, listed):
    expected = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["hf-clm"]}
    if listed:
        expected["base_model"] = base_name
    assert card_of(base_name).data.to_dict() == expected
