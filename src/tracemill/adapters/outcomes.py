"""TRANSITION"""

from tracemill.adapters.episodes import is_interruption, submits  # noqa: F401
from tracemill.model.outcome import outcome_of  # noqa: F401
