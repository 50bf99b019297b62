"""Arbor resumes by appending, so its first record after a kill can share a line with a torn one."""

import re
from functools import partial

from tracemill.reading.glued_lines import split_glued

unglued = partial(split_glued, opening=re.compile(rb'\{"ts": ?[\d.]+, ?"type":|\{"turn": ?\d+, ?"model":'))
