import pytest

from tests import support
from tests.data.prepared import corpora


@pytest.fixture
def run(text_base):
    """The settings of a short run on texts.jsonl, with relative paths."""
    support.write_jsonl("texts.jsonl", [*corpora.text_rows(30), {"text": ""}])
    return {
        "model_name_or_path": text_base, "train_file": "texts.jsonl", "output_dir": "out", "cache_dir": "cache",
        "block_size": 32, "per_device_train_batch_size": 2, "max_steps": 3, "learning_rate": 3e-3, "use_cpu": True,
    }  # fmt: skip
