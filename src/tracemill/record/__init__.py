"""Write logs in the formats that the adapters read. Nothing here imports Arrow or Polars."""

from tracemill.record.episode_reader import read_episodes
from tracemill.record.recorder import Recorder

__all__ = ["Recorder", "read_episodes"]
