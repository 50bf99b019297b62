"""A trace's signals in a few words."""

import polars as pl
from polars import col

from tracemill.options.building import FAULTS

SIGNALS = ("tool_calls", *(f"{kind}_calls" for kind in FAULTS), "interruptions", "finished", "truncated", "ok")


def signals_in_words() -> pl.Expr:
    """Only what is amiss. Empty if nothing is."""
    counts = [pl.when(col(f"{kind}_calls") > 0).then(pl.format(f"{{}} {kind}", f"{kind}_calls")) for kind in FAULTS]
    states = {
        "interrupted": col("interruptions") > 0,
        "unfinished": ~col("finished"),
        "truncated": col("truncated"),
        "error": ~col("ok"),
    }
    words = [pl.when(holds).then(pl.lit(word)) for word, holds in states.items()]
    return pl.concat_str(*counts, *words, separator=", ", ignore_nulls=True)
