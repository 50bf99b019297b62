"""The `reward` and `rewards` columns."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from tracemill.adapters.records import expect
from tracemill.errors import BadRecord
from tracemill.model.jsontext import dumps_or_none, finite


def weighted_rewards(logged: Any) -> tuple[float | None, str | None]:
    """From `{name: {score, weight} | number | null}`: the weighted sum, and the entries in their stored shape.

    A score that is NaN or infinite leaves the sum unknown.
    """
    reward, entries = weighted_entries(logged)
    return reward, dumps_or_none(entries)


def weighted_entries(logged: Any) -> tuple[float | None, dict[str, Any]]:
    entries, terms = {}, []
    for name, entry in expect(logged, dict, "`rewards`").items():
        if entry is not None and type(entry) is not dict:
            entry = {"score": entry, "weight": 1.0}
        entries[name] = entry
        if entry is not None and entry.get("score") is not None:
            weight = entry.get("weight")
            terms.append(_number(entry["score"], name) * (1.0 if weight is None else _number(weight, name)))
    return finite(sum(terms)) if terms else None, entries


def main_name(names: Collection[str]) -> str | None:
    """Returns which of some scores without weights is the reward: the one named `reward`, or the only one.

    Of several others none is, since for some scores, such as toxicity, high is bad.
    """
    if "reward" in names:
        return "reward"
    return next(iter(names)) if len(names) == 1 else None


def main_reward(scores: Mapping[str, float | None], main: str | None = None) -> tuple[float | None, str | None]:
    """Returns `reward` and `rewards` for scores without weights. The main one gets weight 1 and the others 0.

    `main` is given where the format says which that is. Otherwise `main_name` decides.
    """
    main = main or main_name(scores)
    entries = {
        name: None if score is None else {"score": score, "weight": float(name == main)}
        for name, score in scores.items()
    }
    return None if main is None else finite(scores[main]), dumps_or_none(entries)


def _number(value: Any, name: str) -> float:
    if isinstance(value, (float, int)):
        return float(value)
    if value in ("NaN", "Infinity", "-Infinity"):
        return math.nan
    raise BadRecord(f"reward {name!r:.60} holds {value!r:.40}, which is not a number")
