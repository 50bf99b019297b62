"""Logs of single model calls, from which conversations must be put together again.

call_log.py, batch.py and openhands.py read records that are one call each. otel.py and langfuse.py read the spans of
tracing tools from the records that span_files.py gives them, and spans.py finds the calls among those. Every call then
goes through exchange.py, which turns it into rows, and linking.py, which adds it to the conversation that it continues.
Start at call_log.py.
"""
