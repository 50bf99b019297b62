"""Read one session: a run, its ideas, and one episode that holds the coordinator's trace."""

from tracemill.adapters.arbor.conversation import from_saved_history, from_token_trace
from tracemill.adapters.arbor.events import EventLog, text
from tracemill.adapters.arbor.tree import Tree, all_ideas, read_tree
from tracemill.adapters.base import Unit
from tracemill.adapters.sink import Sink
from tracemill.folder.schema.tables import Episode, Run, Trace
from tracemill.model.ideas.changes import empty_tree
from tracemill.model.ids import stable_id
from tracemill.model.jsontext import dumps, dumps_or_none

# What Arbor's MCP tools call the root when no task was given. It says nothing about which task this is.
_MCP_ROOT_TITLE = "Research session"


def read(unit: Unit, sink: Sink) -> None:
    files = dict(zip(unit.context["kinds"], unit.files, strict=True))
    path = unit.context["path"]
    run_id = stable_id("arbor", path)
    tree, log, findings = Tree(), EventLog(run_id, empty_tree()), []
    for record in sink.document(files["tree"]) if "tree" in files else ():
        with record as logged:
            tree, log.tree = read_tree(logged, run_id), logged
    if "events" in files:
        log.read(files["events"], sink)
    if log.tree_was_behind:
        tree = read_tree(log.tree, run_id)
    for record in sink.records(files["findings"]) if "findings" in files else ():
        with record as logged:
            # Stored as an entry of a list, and so one level deeper.
            dumps([logged])
            findings.append(logged)
    if "tokens" in files and (files["tokens"].kind == "tokens" or "messages" not in files):
        source = files["tokens"]
        conversation = from_token_trace(source, log.calls, sink)
    else:
        for record in sink.records(files["tokens"]) if "tokens" in files else ():
            record.reject("not a model call: it needs `turn`, `messages` and `output`")
        source = files.get("messages", unit.file)
        conversation = from_saved_history(files.get("messages"), log.calls, sink)

    task = text(log.start.get("task")) or tree.task
    model = text(log.start.get("model")) or next((call.model for call in conversation.calls if call.model), None)
    sink.run(
        Run(
            run_id=run_id,
            format="arbor",
            name=path.rpartition("/")[2],
            path=path,
            model=model,
            task=task,
            metric_direction=tree.direction,
            baseline_score=tree.baseline,
            findings=dumps_or_none(findings),
            extra=tree.extra,
        )
    )
    sink.ideas(all_ideas(tree, log), log.attempts)
    trace = Trace(
        trace_id=stable_id(run_id, "coordinator"),
        agent="coordinator",
        model=model,
        tools=conversation.tools,
        messages=conversation.messages,
        calls=conversation.calls,
        timings=log.timings,
    )
    sink.episode(
        Episode(
            run_id=run_id,
            episode_id=run_id,
            task_key=stable_id(task) if task and task != _MCP_ROOT_TITLE else None,
            task=dumps({"type": "Task", "data": {"prompt": task}}) if task else None,
            path=source.path,
            line=1,
            traces=[trace],
        )
    )
