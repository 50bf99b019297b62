"""What can be asked for: the options of a build and of a release, and the views and exports."""

from tracemill.options.building import Options
from tracemill.options.outputs import EXPORTS, TEXT_VIEWS, VIEWS

__all__ = ["EXPORTS", "TEXT_VIEWS", "VIEWS", "Options"]
