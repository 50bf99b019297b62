import pytest
from support import needs_module


@pytest.fixture(autouse=True)
def private_settings(tmp_path_factory, monkeypatch):
    """The placeholder key is made here, and not in the home folder."""
    needs_module("kingfisher_sdk")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.getbasetemp() / "settings"))
