"""Write tests/fixtures/FORMAT.expected.txt: what a build makes of each format's example, as text to read in a diff.

python scripts/expected.py [FORMAT...]

It uses only `tracemill.build` and the stored tables, so it says what a user gets, however the code is arranged.
"""

import json
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import pyarrow.parquet as pq

import tracemill

ROOT = Path(__file__).resolve().parent.parent
FIXTURES = ROOT / "tests/fixtures"
# Each format's example is its folder in tests/fixtures, or else one of the samples.
EXAMPLES = {folder.name: folder for folder in sorted(FIXTURES.iterdir()) if folder.is_dir()} | {
    "arbor": ROOT / "data-samples/arbor/b_minimize_anthropic",
    "verifiers": ROOT / "data-samples/verifiers/train",
    "walltime": ROOT / "data-samples/walltime/campaign/seed-42",
}
VIEWS = ["sft", "rl"]
LONGEST_TEXT = 300
LONGEST_LIST = 16

# The columns to show, a line for each group.
RUN = ["format name path model task metric_direction baseline_score seed"]
TRACE = [
    "path line agent model logged_id",
    "group_id task_key family",
    "reward rewards advantage preferred step phase held_out",
    "ok trainable finished submitted truncated rewritten dropped stop_condition temperature",
]
MESSAGE = "name tool_call_id outcome interruption summarised withdrawn incomplete faults"
CALL = "model finish_reason input_tokens cached_tokens output_tokens wall_seconds"
IDEA = ["parent_id status eval_status score reward merged", "hypothesis"]


def expected_file(name):
    return FIXTURES / f"{name}.expected.txt"


def read(folder):
    return [row for shard in sorted(folder.glob("*.parquet")) for row in pq.read_table(shard).to_pylist()]


def grouped(rows, column):
    groups = defaultdict(list)
    for row in rows:
        groups[row[column]].append(row)
    return groups


def shortened(text):
    """Keeps both ends of a long text, and says how much lies between them."""
    if len(text) <= LONGEST_TEXT:
        return text
    half = LONGEST_TEXT // 2
    return f"{text[:half]} [{len(text) - 2 * half} more characters] {text[-half:]}"


def quoted(text):
    return shortened(json.dumps(text, ensure_ascii=False))


def shown(value):
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, list):
        rest = f", {len(value) - LONGEST_LIST} more" if len(value) > LONGEST_LIST else ""
        return f"[{', '.join(map(shown, value[:LONGEST_LIST]))}{rest}]"
    if isinstance(value, str) and any(character.isspace() for character in value):
        return quoted(value)
    return shortened(str(value))


def fields(row, columns):
    """Returns `column=value` for each of these columns that is filled."""
    return " ".join(f"{column}={shown(row[column])}" for column in columns.split() if row[column] not in (None, []))


def indented(lines):
    return [f"  {line}".rstrip() for line in lines if line]


def training(message, trained_nodes):
    """Says whether `sft` trains a reply. The fields beside it, or the trace's `sft` line, say why not."""
    if message["node"] in trained_nodes:
        return "TRAINED"
    if message["sampled"]:
        return "NOT TRAINED"
    return "NOT SAMPLED" if message["role"] == "assistant" else ""


def message_lines(message, calls, trained_nodes):
    node, parent = message["node"], message["parent"]
    if parent is None:
        place = "(root)"
    elif parent != node - 1:
        place = f"(after {parent})"
    else:
        place = ""
    flags = {column: value or None for column, value in message.items()}
    heading = [f"{node} {message['role']}", place, training(message, trained_nodes), fields(flags, MESSAGE)]

    body = []
    if message["reasoning"]:
        body.append(f"reasoning: {quoted(message['reasoning'])}")
    if message["content"]:
        body.append(quoted(message["content"]))
    if message["parts"]:
        body.append(f"parts: {shortened(message['parts'])}")
    for call in message["tool_calls"] or ():
        arguments = shortened(call["arguments"] or "").replace("\n", "\\n")
        body.append(f"calls {call['name']}({arguments}) {fields(call, 'id')}")
    if message["token_ids"]:
        body.append(f"tokens: {len(message['token_ids'])}, of which {sum(message['mask'] or ())} sampled")
    body += [f"model call {fields(call, CALL)}" for call in calls]
    return [" ".join(filter(None, heading)), *indented(body)]


def decision_line(decision):
    if decision["reason"]:
        return f"{decision['view']}: left out: {decision['reason']}"
    losses = {loss["reason"] for loss in decision["tokens_lost"] or ()} | set(decision["rows_left_out"] or ())
    reasons = "".join(f"; not trained: {reason}" for reason in sorted(losses))
    return f"{decision['view']}: split={decision['split']} rows={decision['rows']}{reasons}"


def sft_lines(row, tools_shown):
    """Describes a row of `sft`, and spells out those of its tools that no earlier row has."""
    prompt, completion = (
        " ".join(json.loads(message)["role"] for message in row[part]) for part in ("prompt", "completion")
    )
    details = [f"prompt: {prompt}", f"completion: {completion}"]
    tools = row["tools"] or []
    if tools:
        details.append("tools: " + " ".join(json.loads(tool)["function"]["name"] for tool in tools))
    details += indented(shortened(tool) for tool in tools if tool not in tools_shown)
    tools_shown.update(tools)
    return [f"sft row: {fields(row, 'branch nodes edited')}", *indented(details)]


def rl_lines(row):
    trained = [at for at, in_loss in enumerate(row["loss_mask"]) if in_loss]
    details = [
        f"input_ids: {shown(row['input_ids'])}",
        f"trained ids: {shown([row['input_ids'][at] for at in trained])}",
    ]
    if row["logprobs"]:
        details.append(f"their logprobs: {shown([row['logprobs'][at] for at in trained])}")
    return [f"rl row: {fields(row, 'branch reward advantage')}", *indented(details)]


def trace_sections(out):
    """Yields the lines of each trace: its columns, its tree of messages, and what each view made of it."""
    messages, calls, decisions, sft, rl = (
        grouped(read(out / folder), "trace_id")
        for folder in ("tables/messages", "tables/calls", "decisions", "data/sft", "data/rl")
    )
    tools_shown = set()
    for trace in read(out / "tables/traces"):
        trace_id = trace["trace_id"]
        trained_nodes = {node for row in sft[trace_id] for node in row["nodes"]}
        calls_by_node = grouped(calls[trace_id], "node")

        lines = [fields(trace, columns) for columns in TRACE]
        for message in messages[trace_id]:
            lines += message_lines(message, calls_by_node[message["node"]], trained_nodes)
        lines += [f"model call without a reply {fields(call, CALL)}" for call in calls_by_node[None]]
        lines += sorted(map(decision_line, decisions[trace_id]), reverse=True)
        for row in sft[trace_id]:
            lines += sft_lines(row, tools_shown)
        for row in rl[trace_id]:
            lines += rl_lines(row)
        yield [f"trace {trace_id}", *indented(lines)]


def sections(out):
    """Yields the lines of each paragraph of the text."""
    manifest = json.loads((out / "manifest.json").read_text(encoding="utf-8"))
    for file in manifest["inputs"]:
        skipped = [f"skipped {count}: {reason}" for reason, count in sorted(file["skipped"].items())]
        yield [f"file {file['path']} {fields(file, 'records stored')}", *indented(skipped)]
    yield [f"unrecognised {path}" for path in manifest["unrecognised"]]
    yield [f"reject {fields(reject, 'path line reason')}" for reject in read(out / "tables/rejects")]
    yield ["rows: " + " ".join(f"{table}={rows}" for table, rows in sorted(manifest["tables"].items()) if rows)]
    for run in read(out / "tables/runs"):
        yield [f"run {run['run_id']}", *indented(fields(run, columns) for columns in RUN)]
    for idea in read(out / "tables/ideas"):
        yield [f"idea {idea['node_id']}", *indented(fields(idea, columns) for columns in IDEA)]
    yield [
        f"timings of {scope}: {len(spans)}, {shown(sum(span['wall_seconds'] or 0.0 for span in spans))} s in all"
        for scope, spans in grouped(read(out / "tables/timings"), "scope").items()
    ]
    yield from trace_sections(out)


def describe(name):
    """Builds a format's example and returns the text of its expected file."""
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore", category=UserWarning):
        out = Path(scratch) / "out"
        tracemill.build(EXAMPLES[name], out, views=VIEWS, workers=1)
        paragraphs = ["\n".join(lines) for lines in sections(out) if lines]
    heading = f"What a build makes of {EXAMPLES[name].relative_to(ROOT).as_posix()}. Written by `make expected`."
    return "\n\n".join([heading, *paragraphs]) + "\n"


def main():
    names = sys.argv[1:] or list(EXAMPLES)
    if unknown := [name for name in names if name not in EXAMPLES]:
        sys.exit(f"No example for {', '.join(unknown)}. Put one in tests/fixtures/{unknown[0]}/.")
    for name in names:
        expected_file(name).write_bytes(describe(name).encode())


if __name__ == "__main__":
    main()
