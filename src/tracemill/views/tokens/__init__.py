"""Turns conversations into tokens, and measures them in tokens.

Start at `sft_tokens.py`, the view, which renders text with `templates.py`. `ruler.py` measures a row with the same
template or, without a tokenizer, with `estimate.py`.
"""
