"""Makes the views of ideas: ideation, skills and pairs of siblings. None of them needs recorded tokens."""

from collections.abc import Iterator

from tracemill.folder.schema.views import Ideation, Preference, Skills
from tracemill.model.ideas.history import IDEAS_SHOWN, Outcome
from tracemill.model.jsontext import loads
from tracemill.options.building import ROUNDING
from tracemill.views.reasons import LeftOut, Reason
from tracemill.views.run_ideas import IdeaRow, RunIdeas, helped
from tracemill.views.trainer_json import text_message
from tracemill.views.view_input import ViewInput


def ideation(trace: ViewInput) -> Iterator[Ideation | LeftOut]:
    """Yields a row for each idea of the trace's run, with what was known before it as the prompt."""
    if (run := trace.ideas) is None:
        yield LeftOut(Reason.NO_IDEAS)
        return
    for node_id, idea in run.ideas.items():
        if node_id in run.filtered or not run.wording(node_id):
            yield LeftOut(run.filtered.get(node_id, Reason.NO_HYPOTHESIS))
            continue
        yield Ideation(
            *trace.ids,
            reward=idea["reward"],
            node_id=node_id,
            gain=idea["gain"],
            improvement=idea["improvement"],
            prompt=_prompt(run, idea),
            completion=[text_message("assistant", run.wording(node_id))],
        )


def sibling_pairs(trace: ViewInput, run: RunIdeas) -> Iterator[Preference | LeftOut]:
    """Yields a pair of the best and the worst idea among the children of each parent."""
    families = [family for family in run.scored_siblings() if len(family) > 1]
    if not families:
        yield LeftOut(Reason.NO_SIBLINGS)
    for best, *_, worst in families:
        margin = best["reward"] - worst["reward"]
        rounding = ROUNDING * max(abs(best["reward"]), abs(worst["reward"]))
        chosen, rejected = run.wording(best["node_id"]), run.wording(worst["node_id"])
        if best["node_id"] in run.filtered:
            yield LeftOut(run.filtered[best["node_id"]])
        elif margin <= rounding or chosen == rejected:
            yield LeftOut(Reason.SIBLINGS_TIE)
        elif margin + rounding < trace.options.min_margin:
            yield LeftOut(Reason.MIN_MARGIN)
        else:
            yield Preference(
                *trace.ids,
                reward=best["reward"],
                rejected_trace_id=trace.columns["trace_id"],
                margin=margin,
                num_tokens=None,
                prompt=_prompt(run, min(best, worst, key=lambda idea: idea["step"])),
                chosen=[text_message("assistant", chosen)],
                rejected=[text_message("assistant", rejected)],
                tools=None,
            )


def skills(trace: ViewInput) -> Iterator[Skills | LeftOut]:
    """Yields a lesson for each idea that has an outcome, and for each finding that the run recorded."""
    if (run := trace.ideas) is None:
        yield LeftOut(Reason.NO_IDEAS)
        return
    task = run.run["task"]
    for node_id, idea in run.ideas.items():
        is_win = helped(idea)
        if is_win is None or node_id in run.filtered:
            yield LeftOut(run.filtered.get(node_id, Reason.NO_OUTCOME))
            continue
        yield Skills(
            *trace.ids,
            reward=idea["reward"],
            node_id=node_id,
            kind="win" if is_win else "dead_end",
            hypothesis=idea["hypothesis"],
            insight=idea["insight"],
            gain=idea["gain"],
            task=task,
            improvement=idea["improvement"],
        )
    for finding in loads(run.run["findings"] or "[]"):
        about, note = (None if finding.get(key) is None else str(finding[key]) for key in ("about", "note"))
        yield Skills(
            *trace.ids, reward=None, node_id=None, kind="finding", hypothesis=about, insight=note, gain=None, task=task
        )


def _prompt(run: RunIdeas, idea: IdeaRow) -> list[str]:
    """Returns the prompt for an idea, from what was known before it was proposed.

    Insights are never shown: the tree keeps only their last wording, and a parent's sums up its children.
    """
    sections = [f"Task: {run.run['task']}"] if run.run["task"] else []
    if direction := run.run["metric_direction"]:
        sections.append(f"A {'lower' if direction == 'minimize' else 'higher'} score is better.")
    if (to_beat := _score_to_beat(run, idea["node_id"])) is not None:
        sections.append(f"Score to beat: {to_beat:.10g}")
    if earlier := [each for each in run.history.earlier.get(idea["node_id"], ()) if each.node_id in run.ideas]:
        sections.append("\n".join(["Results so far:", *(_result_line(run, each) for each in earlier)]))
    if ancestors := _ancestors(run, idea):
        sections.append("\n".join(["Direction to build on:", *(f"- {run.wording(node)}" for node in ancestors)]))
    return [text_message("user", "\n\n".join([*sections, "Propose the next idea to try."]))]


def _ancestors(run: RunIdeas, idea: IdeaRow) -> list[str]:
    """Returns an idea's nearest ancestors, the eldest first. A cycle in the log ends the list."""
    ancestors: list[str] = []
    parent = idea["parent_id"]
    while parent in run.ideas and parent not in (*ancestors, idea["node_id"]) and len(ancestors) < IDEAS_SHOWN:
        ancestors.insert(0, parent)
        parent = run.ideas[parent]["parent_id"]
    return ancestors


def _score_to_beat(run: RunIdeas, node_id: str) -> float | None:
    """Returns the trunk's score at the time when an idea was proposed, if that is known."""
    trunk = run.history.trunk
    if (met := trunk.at(trunk.proposals.get(node_id), node_id)) is None:
        return None
    return run.run["baseline_score"] if met.tip is None else run.history.trunk_scores[node_id]


def _result_line(run: RunIdeas, outcome: Outcome) -> str:
    score = "no score" if outcome.score is None else f"score {outcome.score:.10g}"
    return f"- {run.wording(outcome.node_id)} ({', '.join(filter(None, (score, outcome.fate)))})"
