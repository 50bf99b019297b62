"""`--rewards FILE` and `--reward NAME`."""

import gzip
import json

import polars as pl
import pytest
from support import FIXTURES, TABLES_ONLY, build, episode, manifest, run_here, table, view, write_jsonl

from tracemill.errors import TracemillError
from tracemill.reading.side_files import read_score_file


def chat(name, reply="a", **fields):
    return {
        "id": name,
        "messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": reply}],
    } | fields


def rewards(out):
    return [trace["reward"] for trace in table(out, "traces")]


def scores_in(tmp_path, content):
    (path := tmp_path / "scores").write_bytes(content.encode() if isinstance(content, str) else content)
    return {key: reward for (key, _), reward in read_score_file(str(path)).items()}


def test_scores_join_by_trace_or_episode_and_reach_the_views(tmp_path):
    log = write_jsonl(tmp_path / "logs/traces.jsonl", [episode(n, "q", n, reward=5.0, task="t") for n in "abc"])
    (scores := tmp_path / "scores.csv").write_text("id,reward\nepisode-a,9\ntrace-a,1\nepisode-b,0\nnobody,1\n")
    done = run_here("build-dataset", log, "-o", out := tmp_path / "out", "--rewards", scores)
    assert rewards(out) == [1, 0, None]
    assert [row["advantage"] for row in view(out, "rl")] == [0.5, -0.5]
    assert json.loads(table(out, "traces")[0]["rewards"]) == {
        "r": {"score": 5, "weight": 0},
        "outside": {"score": 1, "weight": 1},
    }
    assert manifest(out)["counts"]["rewards"] == {"matched": 3, "unmatched": 1, "unmatched_ids": ["nobody"]}
    assert "nobody" in done.stderr


def test_scores_join_by_a_records_own_id_across_shards_and_follow_the_file(tmp_path):
    log = write_jsonl(tmp_path / "logs/chat.jsonl", [chat(n, f"a{n}") for n in range(30)])
    for sign in (1, -1):
        scores = write_jsonl(tmp_path / "scores.jsonl", [{"id": n, "score": sign * n} for n in range(30)])
        out = build(log, tmp_path / "out", rewards=scores, part_mb=0.001, workers=1, views=["preference"])
        assert rewards(out) == [sign * n for n in range(30)]
    assert len(list((out / "tables/traces").iterdir())) > 1
    (pair,) = view(out, "preference")
    assert (pair["chosen"][0]["content"], pair["rejected"][0]["content"]) == ("a0", "a29")


def test_an_id_that_two_files_share_needs_its_path(tmp_path):
    for name in ("train", "pretrain"):
        write_jsonl(tmp_path / f"logs/{name}.jsonl", [chat("0", name)])
    (scores := tmp_path / "scores.csv").write_text("id,reward\n0,1\n")
    with pytest.raises(TracemillError, match=r"'0' is logged in both logs/pretrain.jsonl and logs/train.jsonl.*`path`"):
        build(tmp_path / "logs", tmp_path / "out", rewards=scores, **TABLES_ONLY)
    scores.write_text("id,path,reward\n0,train.jsonl,1\n0,logs/pretrain.jsonl,2\n0,test.jsonl,3\n")
    out = build(tmp_path / "logs", tmp_path / "out", rewards=scores, **TABLES_ONLY)
    assert rewards(out) == [2, 1]
    assert manifest(out)["counts"]["rewards"]["unmatched"] == 1


@pytest.mark.parametrize("content", ["id,reward\n", "id,reward\n0,\n", '{"id": "a", "reward": null}'])
def test_a_file_with_no_scores_is_refused(tmp_path, content):
    with pytest.raises(TracemillError, match="scores: it holds no score"):
        scores_in(tmp_path, content)


@pytest.mark.parametrize(
    "content",
    ["id,reward,score\na,,0\nb,1,7\n", '{"id": "a", "reward": null, "score": 0}\n{"id": "b", "reward": 1, "score": 7}'],
)
def test_a_blank_reward_does_not_hide_a_score(tmp_path, content):
    assert scores_in(tmp_path, content) == {"a": 0, "b": 1}


@pytest.mark.parametrize(
    "content",
    [
        "trace_id,reward\na,0.5\nb,1\n",
        "\ufeffScores of May\r\n\r\nEpisode ID ; Score\r\na;0,5\r\n;\r\nb;TRUE\r\nc;n/a\r\n",
        "id\treward\na\t.5\nb\t1\nb\t1.0\nc\n".encode("utf-16"),
        'why,id,reward\n"Right,\n\nbut ""slow"".",a,0.5\n5" too long,b,1\n',
        gzip.compress(b'{"id": "a", "reward": "0.5"}\n\n{"trace_id": "b", "score": true}\n{"id": "c", "score": NaN}\n'),
    ],
    ids=["plain", "spreadsheet", "utf-16", "quoted lines", "jsonl"],
)
def test_ordinary_files_are_read(tmp_path, content):
    assert scores_in(tmp_path, content) == {"a": 0.5, "b": 1}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,reward\na,1\nb,good\n", "line 3: the reward 'good' is not a finite number"),
        ("id,reward\na,inf\n", "line 2: the reward 'inf'"),
        ('id,reward\na,"1,234"\n', "line 2: the reward '1,234'"),
        ("id,reward\na,0,5\n", "line 2: the row has 3 cells"),
        ("id,reward\na,1\na,2\n", "line 3: 'a' already has another reward"),
        ("id,reward\n,1\n", "line 2: a row needs"),
        ('id,reward,why\na,1,"open\nb,2,x\n', "line 2: a cell is wrongly quoted"),
        ("name,grade\na,1\n", "line 1: it is neither JSONL nor CSV with a header"),
        ("", "line 1: it is neither"),
        ('{"id": "a", "reward": 1}\n{"id": "b"', "line 2: not valid JSON"),
        ('{"id": "a"}\n', "line 1: a row needs"),
        ('{"id": 1.5, "reward": 1}\n', "line 1: `id` must be text or a whole number"),
        ('{"id": "a", "reward": [1]}\n', r"line 1: the reward \[1\]"),
    ],
)
def test_a_bad_row_is_named(tmp_path, content, message):
    with pytest.raises(TracemillError, match=f"scores, {message}"):
        scores_in(tmp_path, content)


def test_a_missing_file_fails_before_anything_is_written(tmp_path):
    log = write_jsonl(tmp_path / "logs/chat.jsonl", [chat("0")])
    with pytest.raises(TracemillError, match=r"absent\.csv: no such file"):
        build(log, tmp_path / "out", rewards=tmp_path / "absent.csv")
    assert not (tmp_path / "out").exists()


def test_reward_picks_a_score_in_the_runs_that_have_it(tmp_path):
    logs, out = tmp_path / "logs", tmp_path / "out"
    write_jsonl(logs / "a.jsonl", [chat("x", scores={"style": 1, "truth": 2}), chat("y", scores={"style": 3})])
    write_jsonl(logs / "b.jsonl", [chat("z", reward=4)])
    assert rewards(build(logs, out, **TABLES_ONLY)) == [None, None, 4]
    assert rewards(build(logs, out, reward="truth", **TABLES_ONLY)) == [2, None, 4]
    assert json.loads(table(out, "traces")[0]["rewards"]) == {
        "style": {"score": 1, "weight": 0},
        "truth": {"score": 2, "weight": 1},
    }
    scores = write_jsonl(tmp_path / "scores.jsonl", [{"id": "x", "reward": 7}])
    assert rewards(build(logs, out, reward="truth", rewards=scores, **TABLES_ONLY)) == [7, None, 4]
    with pytest.raises(TracemillError, match=r"--reward truht: no trace has that score.*reward, style, truth"):
        build(logs, out, reward="truht", **TABLES_ONLY)


def test_reward_takes_arithmetic(tmp_path):
    logs, out = tmp_path / "logs", tmp_path / "out"
    scores = [{"a": 1, "b": 4, "a/b": 7}, {"a": 3, "b": 0, "a/b": 8}, {"a": 5}]
    write_jsonl(logs / "a.jsonl", [chat(str(n), scores=each) for n, each in enumerate(scores)])
    write_jsonl(logs / "b.jsonl", [chat("z", reward=4)])
    for formula, expected in {
        "a + 1/2 * b": [3, 3, None, 4],
        "a + coalesce(b, 0)": [5, 3, 5, 4],
        "a/b": [7, 8, None, 4],
        '"a/b" - a': [6, 5, None, 4],
        "a / b": [0.25, None, None, 4],
    }.items():
        assert rewards(build(logs, out, reward=formula, **TABLES_ONLY)) == expected, formula
    assert any("no number for 2 traces" in warning for warning in manifest(out)["warnings"])
    # The parts stay, so the built folder can be scored anew.
    assert rewards(build(out, tmp_path / "again", reward="a * b", **TABLES_ONLY)) == [4, 0, None, 4]
    for formula, message in {
        "a + c": "no trace has the score c. They have: a, a/b, b, reward",
        "a + 0.1 b": "The scores are: a, a/b",
        "a - avg(a)": "scores of one trace",
        "1 + 1": "scores of one trace",
    }.items():
        with pytest.raises(TracemillError, match=message):
            build(logs, out, reward=formula, **TABLES_ONLY)


def test_arithmetic_passes_over_a_missing_score_as_trl_does(tmp_path):
    rows = {"step": [1] * 3, "prompt": ["q"] * 3, "completion": list("abc"), "advantage": [0.0] * 3}
    (folder := tmp_path / "run/completions").mkdir(parents=True)
    scores = {"math": [1.0, None, None], "code": [0.5, 1.0, float("nan")]}
    pl.DataFrame(rows | scores).write_parquet(folder / "completions_00001.parquet")
    assert rewards(build(folder, tmp_path / "out", reward="math + 2 * code", **TABLES_ONLY)) == [2, 2, None]


def test_where_sees_logged_scores(tmp_path):
    scores = [{"right": 1, "my judge": 0.2, "step": 9}, {"right": 0, "my judge": 0.9}, {"my judge": 1}]
    logs = write_jsonl(tmp_path / "a.jsonl", [chat(str(n), scores=each) for n, each in enumerate(scores)])
    out = tmp_path / "out"
    for where, kept in {'"my judge" > "right"': 1, '"right" IS NULL OR "right" = 1': 2, "step = 9": 0}.items():
        assert len(view(build(logs, out, where=where, views="sft"), "sft")) == kept, where
    # These are keys within each entry.
    for name in ("score", "weight"):
        with pytest.raises(TracemillError, match=f"{name} is no column or score.*scores are: my judge, right, step"):
            build(logs, out, where=f"{name} > 0")


@pytest.mark.parametrize("name", ["claude-code", "codex", "inspect"])
def test_an_episodes_score_counts_once_however_many_helpers_it_had(tmp_path, name):
    traces = table(build(FIXTURES / name, out := tmp_path / "out", **TABLES_ONLY), "traces")
    leaders = {trace["episode_id"]: trace["trace_id"] for trace in reversed(traces)}
    assert len(leaders) < len(traces)
    scores = write_jsonl(tmp_path / "scores.jsonl", [{"episode_id": key, "reward": 7} for key in leaders])
    scored = table(build(FIXTURES / name, out, rewards=scores, **TABLES_ONLY), "traces")
    assert {trace["trace_id"] for trace in scored if trace["reward"] == 7} == set(leaders.values())


def test_an_episodes_score_reaches_every_agent_that_the_log_scores(tmp_path):
    log = episode("a")
    (trace,) = log["traces"]
    log["traces"] = [trace | {"id": name, "agent": trace["agent"] | {"name": name}} for name in ("white", "black")]
    scores = write_jsonl(tmp_path / "scores.jsonl", [{"id": "episode-a", "reward": 7}])
    out = build(write_jsonl(tmp_path / "logs/traces.jsonl", [log]), tmp_path / "out", rewards=scores, **TABLES_ONLY)
    assert [(trace["agent"], trace["reward"]) for trace in table(out, "traces")] == [("white", 7), ("black", 7)]
