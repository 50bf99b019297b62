"""Reads a built folder to answer questions about it. Start with dataset.py, which `tracemill.open` returns.

Queries give plain data: search.py finds traces and trace_list.py orders them, statistics.py and runs.py sum them up,
and comparison.py compares two builds. transcript.py, written_rows.py and tokens.py read one trace, and readable.py
turns its messages into text.

Outputs lay that data out: turn_html.py renders a message, notebook.py displays a conversation, and report.py, with
plots/ and templates/, makes an HTML page. The terminal's layout is in `cli`, and the viewer's in `viewer`.
"""
