import gzip
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import SAMPLES, build, episode, jsonl, manifest, node, run_here, table, view, write_jsonl

from tracemill.errors import TracemillError
from tracemill.pipeline.select.overlap import Index, read_benchmarks
from tracemill.reading.side_files import read_items

LONG = "A farmer sells nine of her sixteen eggs each day at the market for two dollars, and bakes with the rest"
SHORT = "What is the capital of France?"


def matching(tmp_path, rows, *texts, ngram=13):
    benchmarks = read_benchmarks([str(write_jsonl(tmp_path / "benchmark.jsonl", rows))], ngram)
    return [texts[at] for at in sorted(set(Index(benchmarks.ngrams).matches(texts)[0]))]


def test_thirteen_words_match_and_twelve_do_not(tmp_path):
    thirteen, twelve = (" ".join(LONG.split()[2 : 2 + count]) for count in (13, 12))
    respelled = "Solve:" + thirteen.upper().replace(" ", " \n\xa0") + "?"
    assert matching(tmp_path, [LONG], twelve, thirteen, respelled) == [thirteen, respelled]
    assert matching(tmp_path, [LONG], twelve, ngram=12) == [twelve]


def test_a_short_question_matches_whole_and_on_word_boundaries(tmp_path):
    texts = (
        "So, what is the capital of france",
        "Somewhat is the capital of France",
        "What is the capital",
        "of France?",
    )
    assert matching(tmp_path, [{"question": SHORT, "solution": LONG}], *texts) == [texts[0]]


def test_answers_ids_and_labels_match_nothing(tmp_path):
    rows = [
        {
            "id": "one two three four five six seven",
            "q": "Name a prime",
            "answer": "42",
            "subject": "high school maths",
        },
        {"question": "Who wrote it?", "choices": ["none of the above", "all of these people"]},
        {
            "messages": [
                {"role": "system", "content": "You are a helpful assistant"},
                {"role": "user", "content": SHORT},
            ]
        },
        {"question": "42"},
    ]
    harmless = "42", "high school maths", "none of the above", "You are a helpful assistant", rows[0]["id"]
    assert matching(tmp_path, rows, *harmless, "name a prime", SHORT) == ["name a prime", SHORT]


def test_an_instruction_that_most_items_share_is_no_overlap(tmp_path):
    rows = [{"prompt": f"{LONG}. Now add {n} and {n * n}."} for n in range(12)]
    assert matching(tmp_path, rows, f"{LONG}. Now divide.", rows[3]["prompt"]) == [rows[3]["prompt"]]
    assert matching(tmp_path, [LONG] * 12, LONG) == [LONG]


def test_text_without_spaces_matches_by_character(tmp_path):
    question = "小明有十六个鸡蛋每天卖出九个还剩多少个"
    assert matching(tmp_path, [question], f"请回答{question[:14]}呢", question[:12]) == [f"请回答{question[:14]}呢"]


def test_matches_agree_with_a_plain_search(tmp_path):
    chance = random.Random(0)
    for _ in range(20):
        items = [" ".join(chance.choices("abcd", k=chance.randrange(3, 9))) for _ in range(5)]
        texts = [" ".join(chance.choices("abcd", k=chance.randrange(20))) for _ in range(50)]
        runs = [" ".join(i.split()[at : at + 5]) for i in items for at in range(max(1, len(i.split()) - 4))]
        assert matching(tmp_path, items, *texts, ngram=5) == [t for t in texts if any(r in t for r in runs)]


def test_every_place_is_searched_and_reported(tmp_path):
    def replying(name, content="a", **message):
        return episode(name, nodes=[node("user", "q"), node("assistant", content, 0, message=message)], task="t")

    escaped = json.dumps({"text": SHORT.replace(" ", "\n")})
    logs = [
        episode("content", LONG, "a", task="t"),
        replying("reasoning", reasoning_content=LONG),
        replying("arguments", tool_calls=[{"id": "c", "name": "f", "arguments": escaped}]),
        replying("json", escaped),
        episode("task", task="t"),
        episode("clean", task="t", reward=7.0),
    ]
    logs[4]["task"]["data"] = {"hidden": {"problem": SHORT}}
    benchmark = write_jsonl(tmp_path / "private/bench.jsonl", [{"id": "eggs", "question": LONG}, {"question": SHORT}])
    source = write_jsonl(tmp_path / "logs/traces.jsonl", logs)
    views = ["sft", "rl", "kto", "prompts"]
    out = build(source, tmp_path / "out", decontaminate=benchmark, views=views, part_mb=0.001, workers=1)
    for name, entry in manifest(out)["views"].items():
        assert [row["trace_id"] for row in view(out, name)] == ["trace-clean"]
        assert entry["traces_left_out"] == {"--decontaminate": 5}
    assert view(out, "rl")[0]["advantage"] == 5
    listed = jsonl(out / "screening/contaminated.jsonl")
    assert [(m["place"], m["line"]) for m in listed] == [
        ("message 0", 1),
        ("message 1", 1),
        *[("message 1", 2)] * 2,
        ("task", 2),
    ]
    first = {
        "trace_id": "trace-content",
        "place": "message 0",
        "benchmark": "bench.jsonl",
        "line": 1,
        "item_id": "eggs",
    }
    assert manifest(out)["counts"]["contamination"]["first"][0] == first and listed[0] == first | {"text": LONG}
    assert "| trace-content | message 0 | bench.jsonl | 1 | eggs |" in (out / "summary.md").read_text()
    assert "matched 5 of 6 traces" in manifest(out)["warnings"][0]


def test_an_idea_takes_its_run_out(tmp_path):
    session = SAMPLES / "arbor/h_defaults_no_trace"
    idea = table(build(session, tmp_path / "plain"), "ideas")[0]
    benchmark = write_jsonl(tmp_path / "benchmark.jsonl", [idea["hypothesis"]])
    out = build(session, tmp_path / "out", decontaminate=benchmark, views=["ideation", "skills", "preference"])
    assert [entry["traces_left_out"] for entry in manifest(out)["views"].values()] == [{"--decontaminate": 1}] * 3


def test_a_changed_benchmark_is_seen_and_a_later_export_needs_none(tmp_path):
    source = write_jsonl(tmp_path / "logs/traces.jsonl", [episode("long", LONG, "a"), episode("short", SHORT, "a")])
    for item, kept in ((LONG, "trace-short"), (SHORT, "trace-long")):
        benchmark = write_jsonl(tmp_path / "benchmark.jsonl", [item])
        out = build(source, tmp_path / "out", decontaminate=benchmark)
        assert [row["trace_id"] for row in view(out, "sft")] == [kept]
    benchmark.unlink()
    assert json.loads(run_here("tracemill", "export", out, "chat", "-o", "-").stdout)["trace_id"] == "trace-long"


ROWS = [{"id": 1, "question": LONG}, {"id": 2, "question": SHORT}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("b.jsonl", "\n" + LINES, [2, 3]),
        ("b.jsonl.gz", gzip.compress(LINES.encode()), [1, 2]),
        ("lines.json", LINES, [1, 2]),
        ("unnamed", LINES, [1, 2]),
        ("list.json", json.dumps(ROWS, indent=1), [1, 2]),
        ("wrapped.json", json.dumps({"version": "1", "data": ROWS}), [1, 2]),
        ("keyed.json", json.dumps({"a": ROWS[0], "b": ROWS[1]}), [1, 2]),
        ("b.csv", f'\ufeffID,Question,Note\r\n1,"{LONG}","two\r\nlines"\r\n2,{SHORT},\r\n', [2, 4]),
        ("semicolons.csv", f"id;question\n1;{LONG}\n2;{SHORT}\n".encode("utf-16"), [2, 3]),
        ("headless.csv", f'"{LONG}",A\n{SHORT},B\n', [1, 2]),
        ("one_column.csv", f"question\n{LONG}\n{SHORT}\n", [2, 3]),
        ("b.tsv", f'note\tquestion\n"Hi" she said\t{LONG}\n\t{SHORT}\n', [2, 3]),
        ("b.txt", f"{LONG}\r\n\r\n{SHORT}", [1, 3]),
        ("b.parquet", pa.Table.from_pylist(ROWS), [1, 2]),
    ],
    ids=lambda value: value if type(value) is str and len(value) < 20 else "",
)
def test_benchmark_formats(tmp_path, name, content, lines):
    if isinstance(content, pa.Table):
        pq.write_table(content, tmp_path / name)
    else:
        (tmp_path / name).write_bytes(content.encode() if type(content) is str else content)
    assert [(item.line, item.question) for item in read_items(str(tmp_path / name))] == list(
        zip(lines, [LONG, SHORT], strict=False)
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("missing.txt", None, "missing.txt: no such file"),
        ("b.jsonl", LINES + '{"question": ', "b.jsonl, line 3: not valid JSON"),
        ("b.json", "[\n1,\nx]", "b.json: not valid JSON: .* line 3"),
        ("b.csv", 'id,question\n1,"never closed\n', "b.csv, line 2: a cell is wrongly quoted"),
        ("b.parquet", "text", "b.parquet: not a readable Parquet file"),
        ("b.xlsx", "PK\x03\x04\0", "b.xlsx, line 1: this is not text"),
        ("b.txt", "\n", "b.txt: it holds no items"),
        ("b.txt", "42\nyes\n", "b.txt: no item has 3 words"),
    ],
)
def test_a_bad_benchmark_fails_before_the_logs_are_read(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_text(content)
    (unreadable := tmp_path / "logs.bin").write_text("no log")
    with pytest.raises(TracemillError, match=message):
        build(unreadable, tmp_path / "out", decontaminate=tmp_path / name)
    assert not (tmp_path / "out").exists()
