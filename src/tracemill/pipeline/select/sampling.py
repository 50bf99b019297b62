"""Applies `--max-per-task`, `--token-budget` and `--mix`. They go by a hash of the content, not by the path."""

import math
from collections.abc import Collection, Mapping

import numpy as np
import polars as pl
from polars import col
from xxhash import xxh3_64_intdigest

from tracemill.errors import unknown_name
from tracemill.folder.frames import gather, shard_frame
from tracemill.folder.shards import Shard
from tracemill.options import VIEWS, Options
from tracemill.pipeline.select.filters import because, with_traces
from tracemill.views.reasons import Reason

_LOTS = 2**32


def add_lots(traces: pl.DataFrame, all_shards: Mapping[int, Shard], seed: int) -> pl.DataFrame:
    """Adds `source`, and `lot`: the lower it is, the sooner a trace is picked."""
    parts = []
    for number, shard in with_traces(all_shards).items():
        frame = shard_frame(number, shard, "traces", ["content_id", "source"])
        lots = [xxh3_64_intdigest((content or "").encode(), seed) % _LOTS for content in frame["content_id"]]
        parts.append(frame.select(col("source").cast(pl.Categorical), lot=pl.Series(lots, dtype=pl.UInt64)))
    return traces.hstack(pl.concat(parts))


def cap_tasks(traces: pl.DataFrame, most: int) -> pl.DataFrame:
    """Leaves out all but the best traces of each task, among those that the other filters leave."""
    passes = pl.coalesce("unusable", "excluded", "reward_exclusion").is_null()
    # A trace that only some views take comes last.
    flaws = col("rewritten"), col("duplicate").is_not_null(), ~col("preferred").fill_null(True)
    ranked = traces.with_row_index("at").filter(passes).sort(*flaws, -col("reward"), "lot", "at", nulls_last=True)
    beyond = ranked.filter(pl.int_range(pl.len()).over("task") >= most)["at"]
    capped = because(pl.row_index().is_in(beyond.implode()), Reason.MAX_PER_TASK)
    return traces.with_columns(reward_exclusion=pl.coalesce("reward_exclusion", capped))


def check_sources(all_shards: Mapping[int, Shard], names: Collection[str]) -> None:
    """Checks that each name in `--mix` is the source of some trace."""
    known = gather(all_shards, "traces", ["source"])["source"].unique().sort().to_list()
    for name in names:
        if name not in known:
            raise unknown_name("--mix source", name, known)


def spend_budget(traces: pl.DataFrame, view: str, tokens: pl.Series, options: Options) -> tuple[pl.Expr, list[str]]:
    """Picks the traces of one view, given the tokens that each would train. Returns the others' reason and warnings."""
    # A unit is taken whole or not at all.
    unit = col("group_id") if VIEWS[view].has_recorded_tokens else col("at")
    candidates = traces.with_row_index("at").with_columns(tokens=tokens).filter(col("tokens") > 0)
    units = (
        candidates.group_by(unit.alias("unit"))
        .agg(col("source").first().cast(pl.String), col("tokens").sum(), col("lot").sum() % _LOTS, "at")
        .sort("lot", col("at").list.first())
    )
    budget, warnings = options.token_budget or 0, list[str]()
    if options.mix is not None and units.height:
        picked, warnings = _pick_shares(units, options.mix, budget, view)
    else:
        picked = _pick(units, budget)
        if 0 < (total := units["tokens"].sum()) < budget:
            warnings.append(f"the view {view} has only {total:,} of the {budget:,} trained tokens of --token-budget")

    unpicked = units.join(picked, on="unit", how="anti")["at"].explode()
    is_unpicked = pl.row_index().is_in(unpicked.implode())
    if options.mix and budget:
        lost_to_mix = ~col("source").cast(pl.String).is_in(list(options.mix))
    else:
        lost_to_mix = pl.lit(bool(options.mix))
    by_mix = because(is_unpicked & lost_to_mix, Reason.MIX)
    return pl.coalesce(by_mix, because(is_unpicked, Reason.TOKEN_BUDGET)), warnings


def _pick_shares(
    units: pl.DataFrame, shares: Mapping[str, float], budget: int, view: str
) -> tuple[pl.DataFrame, list[str]]:
    """Returns the units that fill each source's share, and warnings. With no budget, the scarcest source sets it."""
    available = dict(units.group_by("source").agg(col("tokens").sum()).iter_rows())
    total = budget or min((available[name] / share for name, share in shares.items() if name in available), default=0)
    parts, warnings = [], []
    for name, share in shares.items():
        wanted = math.floor(total * share + 1e-6)
        parts.append(_pick(units.filter(source=name), wanted))
        given, has = parts[-1]["tokens"].sum(), available.get(name, 0)
        if has < wanted or given < 0.9 * wanted:
            cause = "it has no more" if given == has else "its other traces are too large to fit"
            amount = f"{given:,} of the {wanted:,} trained tokens of its share"
            warnings.append(f"--mix: in the view {view}, {name} gives only {amount}: {cause}")
    if unnamed := sorted(available.keys() - shares.keys()):
        warnings.append(f"--mix gives no share to {', '.join(unnamed[:5])}, so the view {view} leaves that out")
    return pl.concat(parts), warnings


def _pick(units: pl.DataFrame, budget: int) -> pl.DataFrame:
    """Goes through the units in order, and returns each one that still fits into the budget."""
    tokens = units["tokens"].to_numpy()
    taken = np.cumsum(tokens) <= budget
    budget -= int(tokens[taken].sum())
    for at in np.flatnonzero(~taken & (tokens <= budget)).tolist():
        if tokens[at] <= budget:
            taken[at] = True
            budget -= int(tokens[at])
    return units.filter(taken)
