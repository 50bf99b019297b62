"""The share of replies that sft-tokens keeps from some logs, for each model's template in TRL that shows tool calls.

    python benchmarks/templates.py LOGS...

Prints a Markdown table, in which templates with the same result share a line.
"""

import copy
import json
import sys
import tempfile
from collections import Counter, defaultdict
from importlib.util import find_spec
from pathlib import Path

import pyarrow.parquet as pq

import tracemill
from tracemill.options import Options
from tracemill.reading.tokenizer import load_tokenizer
from tracemill.views.tokens.dialects import fitted
from tracemill.views.tokens.sequences import Sequences
from tracemill.views.tokens.templates import Fault
from tracemill.views.trainer_json import references_as_text

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def branches(logs, no_reasoning):
    with tempfile.TemporaryDirectory() as scratch:
        # The templates are given every reply as it was logged, so that all losses are theirs.
        as_logged = {"mask": "none", "tools": "none", "train_summaries": True, "no_reasoning": no_reasoning}
        tracemill.build(logs, out := Path(scratch, "out"), views="chat", workers=1, **as_logged)
        return pq.read_table(out / "data/chat").to_pylist()


def losses(tokenizer, rows):
    """Replies left out, by reason. This is the view's own rendering, without the tokenizing that follows it."""
    lost = Counter()
    for row in rows:
        logged, tools = ([json.loads(text) for text in row[name] or ()] for name in ("messages", "tools"))
        logged = list(map(references_as_text, logged))
        end = next((at for at, message in enumerate(logged) if type(message["content"]) is not str), len(logged))
        lost.update(["images"] * sum(row["trained"][end:]))
        template, messages = fitted(tokenizer, logged[:end], tools)
        trained = (flag for flag, m in zip(row["trained"], logged, strict=True) if m["role"] == "assistant")
        replies = [at for at, message in enumerate(messages) if message["role"] == "assistant" and next(trained)]
        lost.update(each.reason for each in Sequences(template, messages, replies) if isinstance(each, Fault))
    return lost


def shows_calls(tokenizer):
    function = {"name": "needle", "arguments": {"x": 1}}
    call = {"role": "assistant", "content": "", "tool_calls": [{"id": "call00001", "function": function}]}
    call["tool_calls"][0]["type"] = "function"
    template, messages = fitted(tokenizer, [{"role": "user", "content": "Hi"}, call], [])
    try:
        return "needle" in template.render(messages)
    except Exception:
        return False


def main(logs):
    loaded = load_tokenizer(Options(tokenizer=TOKENIZER))
    modes = [branches(logs, no_reasoning) for no_reasoning in (False, True)]
    total, lines = sum(sum(row["trained"]) for row in modes[0]), defaultdict(list)
    for file in sorted(Path(find_spec("trl").origin).with_name("chat_templates").glob("*.jinja")):
        (tokenizer := copy.copy(loaded)).chat_template = file.read_text()
        if not file.stem.endswith("_training") and shows_calls(tokenizer):
            lost = [losses(tokenizer, rows) for rows in modes]
            causes = "; ".join(f"{reason} ({count})" for reason, count in lost[1].most_common())
            lines[*(total - each.total() for each in reversed(lost)), causes].append(file.stem)
    print(f"| Templates | Kept of {total} | With `--no-reasoning` | What is still lost |\n|---|---|---|---|")
    for (without, kept, causes), names in sorted(lines.items(), reverse=True):
        print(f"| {', '.join(names)} | {kept / total:.0%} | {without / total:.0%} | {causes} |")


if __name__ == "__main__":
    main(sys.argv[1:])
