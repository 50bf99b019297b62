"""Lets a program write its own logs, in formats that the adapters read. Nothing here imports Arrow or Polars.

Start with `recorder.py`. It hands ideas to `session.py`, model calls to `calls.py`, a training loop's rollouts to
`rollouts.py` and verifiers' episodes to `episodes.py`. `files.py` makes their writes survive kills.
"""

from tracemill.record.episodes import read_episodes
from tracemill.record.recorder import Recorder

__all__ = ["Recorder", "read_episodes"]
