import os

import pytest

os.environ.update(OMP_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", GLOO_SOCKET_IFNAME="lo")


@pytest.fixture(autouse=True)
def data_dir(tmp_path, monkeypatch):
    """Each test has its own journals, and none of the developer's settings."""
    for name in [name for name in os.environ if name.startswith("TRAINWARDEN_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("TRAINWARDEN_DIR", str(tmp_path / "trainwarden"))
    return tmp_path / "trainwarden"
