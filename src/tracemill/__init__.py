"""Turns agent and RL logs into exact Parquet tables and training sets.

Start with api.py, or with docs/development.md, which follows a log line through the packages to its training row.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tracemill.errors import TracemillError, UsageError
from tracemill.version import __version__

if TYPE_CHECKING:
    from tracemill import release as release
    from tracemill.api import build, open
    from tracemill.explore.collate import collate
    from tracemill.explore.dataset import Dataset
    from tracemill.folder.frames import save_view
    from tracemill.record import Recorder, read_episodes

__all__ = [
    "Dataset",
    "Recorder",
    "TracemillError",
    "UsageError",
    "__version__",
    "build",
    "collate",
    "open",
    "read_episodes",
    "save_view",
]

# Loaded on first use, so that importing the package does not import Arrow or Polars.
_HOMES = {
    "build": "api",
    "open": "api",
    "collate": "explore.collate",
    "Dataset": "explore.dataset",
    "Recorder": "record",
    "read_episodes": "record",
    "save_view": "folder.frames",
}


# Hidden from type checkers, which would otherwise accept any name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "release":
            return import_module("tracemill.release")
        if name not in _HOMES:
            raise AttributeError(f"module 'tracemill' has no attribute {name!r}")
        return getattr(import_module(f"tracemill.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
