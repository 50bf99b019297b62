import os

# These tests start other people's agents, so only `make test-writers` collects them.
collect_ignore_glob = [] if "TRACEMILL_WRITERS" in os.environ else ["*.py"]
