"""Times that a log writes in ISO 8601, or as numbers."""

from tracemill.model.times import epoch_seconds as epoch_seconds
from tracemill.model.times import seconds_between as seconds_between

seconds_of = epoch_seconds
