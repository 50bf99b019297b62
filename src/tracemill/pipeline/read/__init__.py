"""Turns the inputs into shards of the tables. Start with `stage.py`.

`parse.py` has the adapters read the logs. `stored.py` takes over rows from built folders, both for merging builds and
for `--missing keep`: `stored_rows.py` decides which rows, `carry.py` copies them, and `kept_forks.py` and
`merged_forks.py` see that a reply which several sessions hold is trained once, with the tasks of `shared_replies.py`.
"""
