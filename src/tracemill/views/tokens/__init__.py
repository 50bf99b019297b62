"""Turns conversations into tokens, and measures them in tokens.

Start at `sft_tokens.py`, the view. `dialects.py` fits a conversation to a template, `templates.py` renders one reply,
`sequences.py` joins the replies into texts, and `encoder.py` gives their ids and labels, through `fast_ids.py` where it
can. `ruler.py` measures a row with the same template or, without a tokenizer, with `estimate.py`.
"""
