import gc
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

# For the tests that download a model. xdist's workers inherit the changes below, so the user's values are handed on.
_hub = {name: os.environ.get(name) for name in ("HF_HOME", "HF_HUB_OFFLINE")}
USERS_HUB = json.loads(os.environ.setdefault("HF_CLM_TESTS_USERS_HUB", json.dumps(_hub)))

# Before any library reads them. Child processes inherit these.
os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1")
os.environ["WANDB_BASE_URL"] = "http://127.0.0.1:9"
os.environ["PATH"] = str(Path(sys.executable).parent) + os.pathsep + os.environ["PATH"]
for name in ("WANDB_API_KEY", "WANDB_MODE", "WANDB_PROJECT", "WANDB_DIR", "HF_TOKEN"):
    os.environ.pop(name, None)
# The clients of object storage must reach only the servers that tests start, and never ask a cloud for credentials.
for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_", "GOOGLE_"))]:
    del os.environ[name]
os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_ENDPOINT_URL="http://127.0.0.1:9")
os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
os.environ.update(NO_GCE_CHECK="true", FSSPEC_GCS_TOKEN="anon", STORAGE_EMULATOR_HOST="http://127.0.0.1:9")
os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"

# The server that forks processes starts in some test's folder, and must find this checkout from there.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent.parent), os.getenv("PYTHONPATH")]))

# A tiny run flushes a hundred files, which on a disk takes as long as its training. TMPDIR picks another place.
_IN_MEMORY = "/dev/shm"
_ROOM_NEEDED = 4 * 2**30
if "TMPDIR" not in os.environ and os.access(_IN_MEMORY, os.W_OK) and shutil.disk_usage(_IN_MEMORY).free > _ROOM_NEEDED:
    # Compilers load libraries from their caches, which a folder in memory may not allow.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{tempfile.gettempdir()}/torchinductor_{os.getuid()}")
    os.environ["TMPDIR"] = tempfile.tempdir = _IN_MEMORY

_HOME = tempfile.TemporaryDirectory(prefix="hf-clm-tests-")
os.environ.update(
    HF_HOME=_HOME.name,
    NETRC=f"{_HOME.name}/netrc",
    WANDB_CACHE_DIR=_HOME.name,
    WANDB_DATA_DIR=_HOME.name,
    WANDB_CONFIG_DIR=_HOME.name,
)

import hypothesis  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402

from tests import support  # noqa: E402

hypothesis.settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)  # `-m` selects in this hook too, and must see the marks.
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        if item.get_closest_marker("slow_after_first"):
            if item.function in seen:
                item.add_marker(pytest.mark.slow)
            seen.add(item.function)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_sessionfinish():
    gc.unfreeze()  # Extension modules report frozen objects as leaks.


@pytest.fixture(autouse=True, scope="module")
def _imports_frozen():
    """accelerate collects garbage in every run, and searching the libraries' objects takes 0.4 s each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _wandb_forgets():
    """It reads its variables once, so one test's WANDB_MODE would hold for the next."""
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()


@pytest.fixture(autouse=True)
def _no_charts(request, monkeypatch):
    """The report's charts take most of a tiny run's time."""
    if not request.node.get_closest_marker("charts"):
        monkeypatch.setattr("hf_clm.report.page.chart", lambda *_, **__: "")


@pytest.fixture(scope="session")
def tokenizer():
    return support.tiny_tokenizer()


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A tiny Llama without a tokenizer, as a folder."""
    folder = tmp_path_factory.mktemp("base")
    support.tiny_model("llama").save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def text_base(tmp_path_factory, tokenizer):
    """A tiny Llama with a tokenizer."""
    folder = tmp_path_factory.mktemp("text-base")
    support.tiny_model("llama", vocab_size=len(tokenizer), eos_token_id=0, bos_token_id=0).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def settings(base, tmp_path):
    """A run of 2 epochs of 6 steps, on rows of unequal length."""
    return support.standard_settings(base, tmp_path)


@pytest.fixture
def text_settings(text_base, tmp_path):
    train = support.write_jsonl(tmp_path / "texts.jsonl", [{"text": text} for text in support.texts(40)])
    held = support.write_jsonl(tmp_path / "held.jsonl", [{"text": text} for text in support.texts(6, seed=1)])
    return {
        "model_name_or_path": text_base, "train_file": train, "validation_file": held,
        "output_dir": str(tmp_path / "out"),
        "block_size": 32, "per_device_train_batch_size": 8, "num_train_epochs": 1, "learning_rate": 3e-3,
        "use_cpu": True,
    }  # fmt: skip
