"""Finds secrets and personal data in text, and replaces them. It knows nothing of shards or files.

Start at `redactor.py`, which takes JSON apart, asks `detector.py` what each plain text holds, and puts in placeholders
and `stand_ins.py`. `attachments.py` extends it to the files within a text. The detector runs these rules:

- `patterns.py`, checked by `validators.py`: assignments, vendors' keys, e-mail addresses and user names
- `nearby.py`, `passwords.py`, `positions.py` and `secret_columns.py`: secrets that are known by their place
- `numbers.py`: phone numbers, IP addresses, and card and bank numbers
- `known_values.py`: what the user listed, and what a rule found elsewhere in the build
"""
