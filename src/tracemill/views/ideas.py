"""The views made of ideas: ideation, skills and pairs of siblings. None of them needs a token trace."""

from collections.abc import Iterator

from tracemill.folder.schema.views import Ideation, Preference, Skills
from tracemill.model.ideas.history import IDEAS_SHOWN, Outcome
from tracemill.model.jsontext import loads
from tracemill.options.building import ROUNDING
from tracemill.views.run_ideas import IdeaRow, RunIdeas, helped
from tracemill.views.trainer_json import text_message
from tracemill.views.view_input import LeftOut, ViewInput

_NO_IDEAS = LeftOut("its run has no ideas")


def ideation(item: ViewInput) -> Iterator[Ideation | LeftOut]:
    if (run := item.ideas) is None:
        yield _NO_IDEAS
        return
    for node_id, idea in run.ideas.items():
        if node_id in run.filtered or not run.wording(node_id):
            yield LeftOut(run.filtered.get(node_id, "an idea has no hypothesis"))
            continue
        yield Ideation(
            *item.ids,
            reward=idea["reward"],
            node_id=node_id,
            gain=idea["gain"],
            improvement=idea["improvement"],
            prompt=_prompt(run, idea),
            completion=[text_message("assistant", run.wording(node_id))],
        )


def sibling_pairs(item: ViewInput, run: RunIdeas) -> Iterator[Preference | LeftOut]:
    families = [family for family in run.scored_siblings() if len(family) > 1]
    if not families:
        yield LeftOut("no two sibling ideas were scored")
    for best, *_, worst in families:
        margin = best["reward"] - worst["reward"]
        rounding = ROUNDING * max(abs(best["reward"]), abs(worst["reward"]))
        sides = [run.wording(idea["node_id"]) for idea in (best, worst)]
        if best["node_id"] in run.filtered:
            yield LeftOut(run.filtered[best["node_id"]])
        elif margin <= rounding or sides[0] == sides[1]:
            yield LeftOut("sibling ideas tie")
        elif margin + rounding < item.options.min_margin:
            yield LeftOut("--min-margin")
        else:
            yield Preference(
                *item.ids,
                reward=best["reward"],
                rejected_trace_id=item.trace["trace_id"],
                margin=margin,
                num_tokens=None,
                prompt=_prompt(run, min(best, worst, key=lambda idea: idea["step"])),
                chosen=[text_message("assistant", sides[0])],
                rejected=[text_message("assistant", sides[1])],
                tools=None,
            )


def skills(item: ViewInput) -> Iterator[Skills | LeftOut]:
    if (run := item.ideas) is None:
        yield _NO_IDEAS
        return
    task = run.run["task"]
    for node_id, idea in run.ideas.items():
        is_win = helped(idea)
        if is_win is None or node_id in run.filtered:
            yield LeftOut(run.filtered.get(node_id, "an idea has no outcome to trust"))
        else:
            lesson = "win" if is_win else "dead_end", idea["hypothesis"], idea["insight"]
            yield Skills(*item.ids, idea["reward"], node_id, *lesson, idea["gain"], task, idea["improvement"])
    for finding in loads(run.run["findings"] or "[]"):
        about, note = (None if finding.get(key) is None else str(finding[key]) for key in ("about", "note"))
        yield Skills(*item.ids, None, None, "finding", about, note, None, task)


def _prompt(run: RunIdeas, idea: IdeaRow) -> list[str]:
    """Insights are never shown. The tree keeps only their last wording, and a parent's sums up its children."""
    sections = [f"Task: {run.run['task']}"] if run.run["task"] else []
    if direction := run.run["metric_direction"]:
        sections.append(f"A {'lower' if direction == 'minimize' else 'higher'} score is better.")
    if (to_beat := _score_to_beat(run, idea["node_id"])) is not None:
        sections.append(f"Score to beat: {to_beat:.10g}")
    if earlier := [each for each in run.history.earlier.get(idea["node_id"], ()) if each.node_id in run.ideas]:
        sections.append("\n".join(["Results so far:", *(_result_line(run, each) for each in earlier)]))
    ancestors: list[str] = []
    parent = idea["parent_id"]
    while parent in run.ideas and parent not in (*ancestors, idea["node_id"]) and len(ancestors) < IDEAS_SHOWN:
        ancestors.insert(0, parent)
        parent = run.ideas[parent]["parent_id"]
    if ancestors:
        sections.append("\n".join(["Direction to build on:", *(f"- {run.wording(node)}" for node in ancestors)]))
    return [text_message("user", "\n\n".join([*sections, "Propose the next idea to try."]))]


def _score_to_beat(run: RunIdeas, node_id: str) -> float | None:
    trunk = run.history.trunk
    if (met := trunk.at(trunk.proposals.get(node_id), node_id)) is None:
        return None
    return run.run["baseline_score"] if met.tip is None else run.history.trunk_scores[node_id]


def _result_line(run: RunIdeas, outcome: Outcome) -> str:
    score = "no score" if outcome.score is None else f"score {outcome.score:.10g}"
    return f"- {run.wording(outcome.node_id)} ({', '.join(filter(None, (score, outcome.fate)))})"
