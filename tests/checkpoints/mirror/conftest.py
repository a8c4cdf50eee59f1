import pytest

from hf_clm.checkpoints.mirror import background, object_storage
from tests.object_storage import s3  # noqa: F401


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(background, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(background, "_LONGEST_PAUSE_SECONDS", 0.05)
    monkeypatch.setattr(background, "_LONGEST_PAUSE_AT_THE_END_SECONDS", 0.05)
    monkeypatch.setattr(object_storage, "RETRY_WAITS", (0.0, 0.0, 0.0))
