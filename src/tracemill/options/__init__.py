"""What a user can ask for. Nothing here imports Arrow, NumPy or Polars, so that `--help` is quick.

Start with building.py, which declares the options of a build; release.py has those of a release. parsing.py turns given
values into these structs. outputs.py lists the views and exports, and hooks/ runs a user's functions.
"""

from tracemill.options.building import Options
from tracemill.options.outputs import EXPORTS, TEXT_VIEWS, VIEWS

__all__ = ["EXPORTS", "TEXT_VIEWS", "VIEWS", "Options"]
