"""Gathers what the pages of one trace show, as turns, rows or tokens, and the page of a group's rollouts."""

import bisect
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from starlette.responses import Response

from tracemill.errors import TracemillError, unknown_name
from tracemill.explore.search import equal_to
from tracemill.explore.tokens import Stretch, Token, labelling_view, recorded_stretches, rendered_stretches
from tracemill.explore.trace_list import Query
from tracemill.explore.transcript import Transcript, Turn
from tracemill.explore.written_rows import written_rows
from tracemill.model.jsontext import loads
from tracemill.model.media import image_type
from tracemill.pipeline.select.verdicts import Target, Verdict
from tracemill.viewer.pages import Page, Position, Visit, page_start, url
from tracemill.viewer.review import subject

_TURNS, _TOKENS, _PASSAGES = 1200, 12_000, 1500
_ROLLOUTS, _TURNS_OF_ROLLOUT = 16, 60
# The folded characters that one page holds in all. A fold beyond its share is fetched when it is opened.
_FOLDED = 2_000_000
_SHADES = ("label", "logprob", "advantage")
# The logprobs between which a token takes the next shade: chances of about 0.9, 0.6, 0.3, 0.1 and 0.01.
_LOGPROB_STEPS = (0.1, 0.5, 1.2, 2.3, 4.6)


class Judged(NamedTuple):
    """A trace or reply that can be given a verdict, with the one that stands."""

    subject: Verdict
    standing: Verdict | None


class Shown(NamedTuple):
    """A turn as a page shows it."""

    turn: Turn
    # The tool whose result it is.
    tool: str | None
    judged: Judged | None
    # On the first turn of a branch: the branch's number, and the turn that it goes on from.
    opens: tuple[int, int | None] | None = None


def turns(visit: Visit) -> Page:
    position, transcript, values = _trace(visit)
    shown = _each_once(visit, transcript)
    start = position.start
    at = next((at for at, each in enumerate(shown) if each.turn.number == position.node), None)
    if "whole" in visit.given and at is not None:
        shown, start, values["most_folded"] = [shown[at]], 0, None
    else:
        start = start if at is None else at // _TURNS * _TURNS
        values["most_folded"] = _FOLDED // max(1, min(len(shown), _TURNS))
    values |= {"shown": shown[start : start + _TURNS], "start": start, "size": _TURNS, "total": len(shown)}
    replies = [each.turn for each in shown if each.turn.node.role == "assistant"]
    return Page("turns.html", values | {"replies": len(replies), "trained": sum(turn.trained for turn in replies)})


def rows(visit: Visit) -> Page:
    position, transcript, values = _trace(visit)
    dataset = visit.build.dataset
    if not (view := visit.given.get("rows") or next(iter(dataset.views), None)):
        raise TracemillError("This folder has no view, and so no rows.")
    found = written_rows(dataset, view, transcript.trace["trace_id"], visit.build.place_of(position.id)[0])
    # In some views each reply's row repeats the whole conversation.
    size = max(1, _PASSAGES // max((len(row.passages) for row in found if row.passages), default=1))
    shown = found[position.start : position.start + size]
    most_folded = None if "whole" in visit.given else _FOLDED // (1 + sum(len(row.passages) for row in shown))
    values |= {"view": view, "rows": shown, "start": position.start, "size": size, "total": len(found)}
    return Page("rows.html", values | {"most_folded": most_folded})


def tokens(visit: Visit) -> Page:
    position, transcript, values = _trace(visit)
    dataset, shade = visit.build.dataset, visit.given.get("shade", "label")
    if shade not in _SHADES:
        raise unknown_name("shade", shade, _SHADES)
    trace = dataset, visit.build.place_of(position.id), transcript.trace["trace_id"]
    recorded = recorded_stretches(*trace)
    rendered = rendered_stretches(*trace) if "sft-tokens" in dataset.views else []
    is_rendered = bool(rendered) and (not recorded or "rendered" in visit.given)
    stretches = rendered if is_rendered else recorded
    shown = list(_window(stretches, position.start))
    advantages = [abs(token.advantage or 0) for _, own in shown for token in own]
    largest = max(filter(math.isfinite, advantages), default=0)
    values |= {
        "stretches": [(stretch, [(token, _shade(token, shade, largest)) for token in own]) for stretch, own in shown],
        "shade": shade,
        "largest": largest,
        "is_rendered": is_rendered,
        "has_both": bool(recorded and rendered),
        "labelled_by": "sft-tokens" if is_rendered else labelling_view(dataset),
    }
    total = sum(stretch.size for stretch in stretches)
    return Page("tokens.html", values | {"start": position.start, "size": _TOKENS, "total": total})


def group(visit: Visit) -> Page:
    position, build = visit.parsed(Position), visit.build
    query = Query(where=equal_to(group_id=position.id), sort="-reward")
    places = build.listed(query, math.inf).places
    if (own := places.slice(position.start, _ROLLOUTS)).is_empty():
        raise TracemillError(f"No group has the id {position.id!r}.")
    all_rewards = build.traces_at(places, ["reward"])
    transcripts = [build.transcript(name) for name in all_rewards["trace_id"].slice(position.start, own.height)]
    columns = [_each_once(visit, transcript) for transcript in transcripts]
    shared = 0
    for alike in zip(*columns, strict=False):
        first = alike[0].turn
        if first.node.sampled or any(each.turn.pieces != first.pieces for each in alike[1:]):
            break
        shared += 1
    rollouts = [
        {
            "trace": transcript.trace,
            "signals": transcript.signals,
            "meaning": "in the loss" if transcript.view else "trainable",
            "parts": _reward_parts(transcript.trace),
            "judged": _judged(visit, transcript, visit.verdicts),
            "shown": [each._replace(judged=None) for each in shown[shared : shared + _TURNS_OF_ROLLOUT]],
            "more": len(shown[shared + _TURNS_OF_ROLLOUT :]),
        }
        for transcript, shown in zip(transcripts, columns, strict=True)
    ]
    values = {"id": position.id, "query": query, "shared": columns[0][:shared], "rollouts": rollouts}
    values |= {"rewards": all_rewards["reward"].drop_nulls().drop_nans(), "start": position.start}
    is_long = any(len(shown) - shared > 3 for shown in columns)
    return Page("group.html", values | {"is_long": is_long, "size": _ROLLOUTS, "total": places.height})


def image(visit: Visit) -> Response:
    """Serves an attachment, but only if its own bytes show that it is a picture made of pixels."""
    data = visit.build.attachment(visit.parsed(Position).id)
    if not data or not (media_type := image_type(data)):
        raise TracemillError("This folder has no such image.")
    return Response(data, media_type=media_type)


def _trace(visit: Visit) -> tuple[Position, Transcript, dict[str, Any]]:
    """Reads the trace that a page is about. Also returns what all of its pages show."""
    position, query = visit.parsed(Position), visit.parsed(Query)
    transcript = visit.build.transcript(position.id)
    trace = transcript.trace
    tools = loads(trace["tools"] or "[]")
    values = {
        "query": query,
        "here": lambda path, **more: url(path, query, id=trace["trace_id"], at=position.at, **more),
        "list_start": page_start(position.at),
        "position": position,
        "transcript": transcript,
        "trace": trace,
        "parts": _reward_parts(trace),
        "tools": len(tools) if isinstance(tools, list) else 0,
        "judged": _judged(visit, transcript, visit.verdicts),
    }
    return position, transcript, values


def _judged(
    visit: Visit, transcript: Transcript, verdicts: dict[Target, Verdict], node: int | None = None
) -> Judged | None:
    if visit.review is None or (node is not None and node not in transcript.anchors.replies):
        return None
    place = visit.build.place_of(transcript.trace["trace_id"])
    return Judged(subject(transcript, node), verdicts.get(Target(*place, node)))


def _each_once(visit: Visit, transcript: Transcript) -> list[Shown]:
    """Returns each turn of a trace once, branch after branch. A turn is marked if any branch trains it."""
    shown: dict[int, Shown] = {}
    tools: dict[str | None, str] = {}
    verdicts = visit.verdicts
    for branch, path in enumerate(transcript.branches):
        is_open = len(transcript.branches) == 1
        for at, turn in enumerate(path):
            if turn.number in shown:
                if turn.trained:
                    shown[turn.number] = shown[turn.number]._replace(turn=turn)
                continue
            node = turn.node
            tools |= {call.id: call.name for call in node.tool_calls or ()}
            tool = node.name or tools.get(node.tool_call_id) if node.role == "tool" else None
            opens = None if is_open else (branch, path[at - 1].number if at else None)
            shown[turn.number], is_open = (
                Shown(turn, tool, _judged(visit, transcript, verdicts, turn.number), opens),
                True,
            )
    return list(shown.values())


def _reward_parts(trace: dict[str, Any]) -> dict[str, tuple[float | None, float | None]]:
    """Returns the score and the weight of each part of a trace's reward, and then what each `--score` gave."""
    parts = {name: part or {} for name, part in loads(trace["rewards"] or "{}").items()}
    if list(parts) == ["reward"] and parts["reward"].get("score") == trace["reward"]:
        parts = {}
    parts |= {name: {"score": score} for name, score in loads(trace["scores"] or "{}").items()}

    def number(value: object) -> float | None:
        return float(value) if isinstance(value, int | float) else None

    return {name: (number(part.get("score")), number(part.get("weight"))) for name, part in parts.items()}


def _window(stretches: list[Stretch], start: int) -> Iterator[tuple[Stretch, list[Token]]]:
    """Yields the stretches that lie on the page that begins at this token, each with its tokens on that page."""
    for stretch in stretches:
        if -_TOKENS < start < stretch.size:
            yield stretch, stretch.tokens()[max(0, start) : start + _TOKENS]
        start -= stretch.size


def _shade(token: Token, shade: str, largest: float) -> str:
    """Returns the class that colours a token. `largest` is the largest advantage on the page, up or down."""
    if shade == "label":
        return "up-2" if token.trained else "off"
    value = token.logprob if shade == "logprob" else token.advantage
    if value is None or math.isnan(value):
        return "off"
    if shade == "logprob":
        return f"hot-{bisect.bisect(_LOGPROB_STEPS, -value)}"
    strength = math.ceil(3 * min(1, abs(value) / largest)) if largest else 0
    return f"{'up' if value > 0 else 'down'}-{strength}"
