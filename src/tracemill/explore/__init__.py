"""Reads a built folder to answer questions about it. Start with dataset.py, which `tracemill.open` returns.

Queries give plain data: search.py finds traces, statistics.py and runs.py sum them up, and comparison.py compares two
builds. transcript.py and written_rows.py read one trace, and readable.py turns its messages into text.

Outputs lay that data out: notebook.py for a notebook, and report.py, with plots/ and templates/, for an HTML page. The
terminal's layout is in `cli`.
"""
