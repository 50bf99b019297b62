"""`--max-per-task`, `--token-budget` and `--mix`. They choose by a hash of the content, so moved logs choose alike."""

import math
from collections.abc import Collection, Mapping

import numpy as np
import polars as pl
from polars import col
from xxhash import xxh3_64_intdigest

from tracemill.errors import unknown_name
from tracemill.folder.frames import gather, shard_frame
from tracemill.folder.shards import Shard
from tracemill.options import Options
from tracemill.pipeline.select.filters import because

_LOTS = 2**32


def add_lots(traces: pl.DataFrame, all_shards: Mapping[int, Shard], seed: int) -> pl.DataFrame:
    """Adds `source`, and `lot`: the lower it is, the sooner a trace is picked."""
    parts = []
    for number, shard in {number: shard for number, shard in all_shards.items() if "traces" in shard}.items() or [
        (0, {})
    ]:
        frame = shard_frame(number, shard, "traces", ["content_id", "source"])
        lots = [xxh3_64_intdigest((content or "").encode(), seed) % _LOTS for content in frame["content_id"]]
        parts.append(frame.select(col("source").cast(pl.Categorical), lot=pl.Series(lots, dtype=pl.UInt64)))
    return traces.hstack(pl.concat(parts))


def cap_tasks(traces: pl.DataFrame, most: int) -> pl.DataFrame:
    """Among the traces that the other filters leave. Those that only some views take come last."""
    passes = pl.coalesce("unusable", "excluded", "reward_exclusion").is_null()
    flaws = col("rewritten"), col("duplicate").is_not_null(), ~col("preferred").fill_null(True)
    ranked = traces.with_row_index("at").filter(passes).sort(*flaws, -col("reward"), "lot", "at", nulls_last=True)
    beyond = ranked.filter(pl.int_range(pl.len()).over("task") >= most)["at"]
    capped = because(pl.row_index().is_in(beyond.implode()), "--max-per-task")
    return traces.with_columns(reward_exclusion=pl.coalesce("reward_exclusion", capped))


def check_sources(all_shards: Mapping[int, Shard], names: Collection[str]) -> None:
    known = gather(all_shards, "traces", ["source"])["source"].unique().sort().to_list()
    for name in (name for name in names if name not in known):
        raise unknown_name("--mix source", name, known)


def spend_budget(traces: pl.DataFrame, view: str, tokens: pl.Series, options: Options) -> tuple[pl.Expr, list[str]]:
    """The reason of each trace that the view does not pick, and warnings. `tokens` are those that each would train."""
    unit = col("group_id") if view == "rl" else col("at")
    wanting = traces.with_row_index("at").with_columns(tokens=tokens).filter(col("tokens") > 0)
    units = (
        wanting.group_by(unit.alias("unit"))
        .agg(col("source").first().cast(pl.String), col("tokens").sum(), col("lot").sum() % _LOTS, "at")
        .sort("lot", col("at").list.first())
    )
    budget, warnings = options.token_budget, []
    if options.mix is None or units.is_empty():
        picked = _picked(units, budget or 0)
    else:
        held = dict(units.group_by("source").agg(col("tokens").sum()).iter_rows())
        total = budget or min((held[name] / share for name, share in options.mix.items() if name in held), default=0)
        wanted = {name: math.floor(total * share + 1e-6) for name, share in options.mix.items()}
        parts = {name: _picked(units.filter(source=name), wanted[name]) for name in wanted}
        picked = pl.concat(parts.values())
        for name, part in parts.items():
            if (has := held.get(name, 0)) < wanted[name] or part["tokens"].sum() < 0.9 * wanted[name]:
                cause = "it has no more" if part["tokens"].sum() == has else "its other traces are too large to fit"
                given = f"{part['tokens'].sum():,} of the {wanted[name]:,} trained tokens of its share"
                warnings.append(f"--mix: in the view {view}, {name} gives only {given}: {cause}")
        if unnamed := sorted(held.keys() - wanted.keys()):
            warnings.append(f"--mix gives no share to {', '.join(unnamed[:5])}, so the view {view} leaves that out")
    if options.mix is None and 0 < (total := units["tokens"].sum()) < (budget or 0):
        warnings.append(f"the view {view} has only {total:,} of the {budget:,} trained tokens of --token-budget")
    left = units.join(picked, on="unit", how="anti")["at"].explode()
    is_left = pl.row_index().is_in(left.implode())
    unmixed = ~col("source").cast(pl.String).is_in(list(options.mix)) | (not budget) if options.mix else pl.lit(False)
    return pl.coalesce(because(is_left & unmixed, "--mix"), because(is_left, "--token-budget")), warnings


def _picked(units: pl.DataFrame, budget: int) -> pl.DataFrame:
    """In order, each that still fits."""
    tokens = units["tokens"].to_numpy()
    taken = np.cumsum(tokens) <= budget
    budget -= int(tokens[taken].sum())
    for at in np.flatnonzero(~taken & (tokens <= budget)).tolist():
        if tokens[at] <= budget:
            taken[at], budget = True, budget - int(tokens[at])
    return units.filter(taken)
