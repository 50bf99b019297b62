"""A rebuild loses no rows of a deleted log, and built folders merge."""

import gzip
import json
import random
import shutil

import pytest
from builds import contents, episodes, rebuild, wait_until, write_log
from coding_logs import ClaudeLog, CodexLog
from support import FIXTURES, ROOT, SAMPLES, TABLES_ONLY, build, episode, manifest, run_here, table, view, write_jsonl

import tracemill
from tracemill import storage
from tracemill.errors import TracemillError
from tracemill.folder.schema.tables import TABLES

STORED = ROOT / "tests/stored/v1"
VIEWS = ["sft", "chat", "rl", "preference", "kto", "prompts", "ideation", "skills"]


def chat(question, answer="a"):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def questions(out):
    assert tracemill.open(out).verify() == []
    return sorted(row["content"] for row in table(out, "messages") if row["role"] == "user")


def all_rows(out):
    """Every table and view, in no particular order. NaN equals itself as text."""
    assert tracemill.open(out).verify() == []
    tables = {name: sorted(map(repr, table(out, name))) for name in TABLES}
    return tables | {name: sorted(map(repr, view(out, name))) for name in manifest(out)["views"]}


def differing(rows, others):
    return [name for name in rows | others if rows.get(name) != others.get(name)]


@pytest.fixture
def logs(tmp_path):
    for name in ("old", "new"):
        write_jsonl(tmp_path / f"logs/{name}.jsonl", [chat(name)])
    return tmp_path / "logs"


@pytest.fixture
def out(logs, tmp_path):
    return build(logs, tmp_path / "out")


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    """Logs of every format, and their build."""
    home = tmp_path_factory.mktemp("everything")
    for folder in (FIXTURES, SAMPLES, STORED / "recording"):
        shutil.copytree(folder, home / "logs" / folder.name)
    write_jsonl(home / "logs/damaged.jsonl", [chat("whole"), "no object"])
    return build(home / "logs", home / "out", views=VIEWS, workers=1, part_mb=0.5).parent


@pytest.fixture(scope="module")
def every_row(everything):
    return all_rows(everything / "out")


@pytest.mark.parametrize("options", [{}, {"fresh": True}])
@pytest.mark.parametrize("cache", ["kept", "deleted"])
def test_a_build_that_would_lose_a_log_is_refused(logs, out, options, cache):
    before = contents(out)
    (logs / "old.jsonl").unlink()
    if cache == "deleted":
        shutil.rmtree(out / ".tracemill")
    with pytest.raises(TracemillError, match=r"(?s)logs/old\.jsonl.*--missing keep.*--missing drop"):
        build(logs, out, **options)
    assert contents(out) == before


def test_each_build_must_ask_for_the_kept_rows(logs, out, tmp_path):
    (logs / "old.jsonl").unlink()
    wait_until(lambda: storage.stat(str(logs / "new.jsonl")).stamp)
    first = contents(build(logs, out, missing="keep"))
    assert questions(out) == ["new", "old"]
    assert [entry["path"] for entry in manifest(out)["inputs"] if entry.get("missing")] == ["logs/old.jsonl"]
    assert "the rows of 1 deleted file" in run_here("build-dataset", logs, "-o", out, "--missing", "keep").stderr
    with pytest.raises(TracemillError, match=r"old\.jsonl"):
        build(logs, out)
    assert contents(build(logs, out, missing="keep", fresh=True)) == first
    assert contents(build(logs, out, missing="drop")) == contents(build(logs, tmp_path / "fresh"))
    assert questions(build(logs, out)) == ["new"]


def test_a_log_that_comes_back_is_read_once(logs, out):
    text = (logs / "old.jsonl").read_text()
    (logs / "old.jsonl").unlink()
    build(logs, out, missing="keep")
    (logs / "old.jsonl").write_text(text + json.dumps(chat("later")) + "\n")
    assert questions(build(logs, out)) == ["later", "new", "old"]


def test_a_new_log_under_a_deleted_ones_name_replaces_nothing(logs, out):
    for name in ("second", "third"):
        (logs / "old.jsonl").unlink()
        build(logs, out, missing="keep")
        write_jsonl(logs / "old.jsonl", [chat(name)])
        with pytest.raises(TracemillError, match="--missing"):
            build(logs, out)
        build(logs, out, missing="keep")
    assert questions(out) == ["new", "old", "second", "third"]
    assert len({row["path"] for row in table(out, "traces")}) == len(manifest(out)["inputs"]) == 4


@pytest.mark.parametrize("count", [2, 200])
@pytest.mark.parametrize("change", ["renamed", "compressed", "moved and grown", "moved and cut otherwise"])
def test_a_log_whose_bytes_are_still_there_is_not_missing(tmp_path, change, count):
    log, options = write_log(tmp_path / "logs/a.jsonl", 0, count), {}
    rebuild(log.parent, tmp_path / "out", **TABLES_ONLY)
    data = log.read_bytes()
    log.unlink()
    if change == "renamed":
        log = log.with_name("b.jsonl")
    elif change == "compressed":
        log, data = log.with_name("a.jsonl.gz"), gzip.compress(data)
    else:
        log = log.parent.rename(tmp_path / "moved") / log.name
        data, options = (data + b"\n", {}) if change == "moved and grown" else (data, {"part_mb": 0.05})
    log.write_bytes(data)
    assert rebuild(log.parent, tmp_path / "out", **TABLES_ONLY, **options).manifest["tables"]["traces"] == count


def test_a_log_that_is_no_longer_asked_for_is_not_missing(logs, out, tmp_path):
    assert questions(build(logs, out, ignore=["old*"])) == ["new"]
    build(logs, out)
    assert questions(build(write_jsonl(tmp_path / "other/x.jsonl", [chat("x")]), out)) == ["x"]


def test_a_source_may_be_gone_altogether(logs, out, tmp_path):
    with pytest.raises(TracemillError, match="no such file"):
        build([logs, tmp_path / "typo"], out, missing="keep")
    shutil.rmtree(logs)
    with pytest.raises(TracemillError, match=r"(?s)no such file.*--missing keep"):
        build(logs, out)
    assert questions(build(logs, out, missing="keep")) == ["new", "old"]
    assert questions(build(logs, out, missing="keep", ignore=["old.jsonl"])) == ["new"]


@pytest.mark.parametrize("step", [1, 2])
def test_kept_rows_of_every_format_are_whole(everything, every_row, tmp_path, step):
    logs, out = (shutil.copytree(everything / name, tmp_path / name) for name in ("logs", "out"))
    shutil.rmtree(out / ".tracemill")
    for folder in [folder for part in sorted(logs.iterdir()) if part.is_dir() for folder in sorted(part.iterdir())][
        ::step
    ]:
        shutil.rmtree(folder) if folder.is_dir() else folder.unlink()
    (logs / "damaged.jsonl").unlink()
    build(logs, out, views=VIEWS, workers=1, part_mb=0.5, missing="keep")
    # A task's prompt comes from its first trace, and kept rows follow the others.
    assert differing(all_rows(out), every_row) in ([], ["prompts"])
    assert len(view(out, "prompts")) == len(every_row["prompts"])
    if step == 1:
        assert manifest(out)["counts"]["stored"] == manifest(everything / "out")["counts"]["stored"]


def test_a_build_merged_with_its_own_logs_or_its_copy_has_each_row_once(everything, every_row, tmp_path):
    copy = shutil.copytree(everything / "out", tmp_path / "copy")
    # Without digests, as before 0.3.0, only the rows can show that the logs are the same.
    older = manifest(copy) | {"version": "0.1.9"}
    for entry in older["inputs"]:
        del entry["digests"]
    (copy / "manifest.json").write_text(json.dumps(older))
    for number, other in enumerate([everything / "logs", everything / "out"]):
        merged = build([copy, other], tmp_path / f"merged{number}", views=VIEWS, workers=1)
        # Each rejected record is counted, and so listed, for both.
        assert differing(all_rows(merged), every_row) == ["rejects"]


def test_the_rows_of_a_stored_release_are_kept_and_merged(tmp_path):
    (tmp_path / "recording").mkdir()
    out = shutil.copytree(STORED / "built", tmp_path / "out")
    with pytest.raises(TracemillError, match=r"recording/events\.jsonl"):
        build(tmp_path / "recording", out)
    build(tmp_path / "recording", out, missing="keep", views=VIEWS)
    for folder in (out, build(STORED / "built", tmp_path / "merged", views=VIEWS)):
        assert tracemill.open(folder).verify() == []
        # Each format in the recording was a run. They become one, with the id of its episodes and Arbor's task.
        (run,), runs = table(folder, "runs"), {row["format"]: row for row in table(STORED / "built", "runs")}
        assert run["run_id"] == runs["verifiers"]["run_id"]
        assert all(run[name] == runs["arbor"][name] for name in ("name", "path", "task", "baseline_score"))
        for name in TABLES.keys() - {"runs"}:
            for new, old in zip(table(folder, name), table(STORED / "built", name), strict=True):
                expected = old | {"run_id": run["run_id"]} if "run_id" in old else old
                assert {column: new[column] for column in old} == expected
        assert all(row["content_id"] and row["format"] for row in table(folder, "traces"))
        for name in ("sft", "rl", "preference", "ideation"):
            assert len(view(folder, name)) == len(view(STORED / "built", name))


def test_an_older_build_of_moved_logs_is_rebuilt(tmp_path):
    out = shutil.copytree(STORED / "built", tmp_path / "out")
    assert len(table(build(shutil.copytree(STORED / "recording", tmp_path / "moved"), out), "traces")) == 3


@pytest.mark.parametrize("gone", ["tokens.jsonl", "events.jsonl", ".coordinator/idea_tree.json"])
def test_a_run_that_lost_one_file_stays_whole(tmp_path, gone):
    logs = shutil.copytree(STORED / "recording", tmp_path / "recording")
    before = all_rows(out := build(logs, tmp_path / "out", views=VIEWS))
    (logs / gone).unlink()
    assert differing(all_rows(build(logs, out, views=VIEWS, missing="keep")), before) == []


def session(name, *answers):
    """A Claude Code session. One with more answers under another name is its fork."""
    lines = []
    for turn, answer in enumerate(answers):
        reply = {"id": f"msg_{answer}", "model": "m", "content": [{"type": "text", "text": answer}]}
        reply |= {"stop_reason": "end_turn", "usage": {"input_tokens": 5, "output_tokens": 2}}
        for role, message in (("user", {"content": f"question {turn}"}), ("assistant", reply)):
            place = {"uuid": f"{role}-{answer}", "parentUuid": lines[-1]["uuid"] if lines else None}
            place |= {"sessionId": name, "timestamp": f"2026-01-01T00:00:{len(lines):02d}Z"}
            lines.append({"type": role, **place, "message": {"role": role, **message}})
    return lines


def test_a_fork_does_not_train_the_replies_of_its_kept_session_again(tmp_path):
    parent = write_jsonl(tmp_path / "logs/a.jsonl", session("a", "one"))
    write_jsonl(tmp_path / "logs/b.jsonl", session("b", "one", "two"))
    before = all_rows(out := build(tmp_path / "logs", tmp_path / "out"))
    parent.unlink()
    assert differing(all_rows(build(tmp_path / "logs", out, missing="keep")), before) == []
    write_jsonl(tmp_path / "logs/b.jsonl", session("b", "one", "two", "three"))
    build(tmp_path / "logs", out, missing="keep")
    assert sorted(row["content"] for row in table(out, "messages") if row["sampled"]) == ["one", "three", "two"]
    assert len(table(out, "calls")) == 3


@pytest.mark.parametrize("sources", ["may june", "june may", "may june-logs", "both june"])
def test_a_session_and_its_fork_that_were_built_apart_merge_as_if_built_together(tmp_path, sources):
    for name, lines in (("may", session("a", "one", "two")), ("june", session("b", "one", "two", "three"))):
        build(write_jsonl(tmp_path / f"{name}-logs/{name}.jsonl", lines).parent, tmp_path / name)
    both = build([tmp_path / "may-logs", tmp_path / "june-logs"], tmp_path / "both")
    assert sorted((row["trace_id"], row["source"]) for row in table(both, "traces")) == [
        ("a", "may-logs"),
        ("b", "june-logs"),
    ]
    merged = build([tmp_path / name for name in sources.split()], tmp_path / "merged")
    assert differing(all_rows(merged), all_rows(both)) == []
    assert sorted(row["content"] for row in table(merged, "messages") if row["sampled"]) == ["one", "three", "two"]


def trained_replies(out):
    assert tracemill.open(out).verify() == []
    rows = view(out, "chat")
    turns = (pair for row in rows for pair in zip(row["messages"], row["trained"], strict=True))
    return sorted(message["content"] for message, is_trained in turns if is_trained)


def build_sessions(out, *logs):
    for log in logs:
        log.save(out.with_suffix(".logs") / "logs")
    return build(out.with_suffix(".logs") / "logs", out, **TABLES_ONLY)


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_shared_replies_survive_a_merge_of_builds_that_gave_them_to_different_sessions(tmp_path, names):
    (parent := ClaudeLog("parent")).talk("q1", "r1", "q2", "r2")
    (fork := parent.fork("fork")).talk("q3", "r3")
    earlier = build_sessions(tmp_path / names[0], parent, fork)
    parent.start = 1000
    parent.talk("q4", "r4")
    merged = build([earlier, build_sessions(tmp_path / names[1], parent, fork)], tmp_path / "out", views=["chat"])
    assert trained_replies(merged) == ["r1", "r2", "r3", "r4"]
    assert sorted(trace["output_tokens"] for trace in table(merged, "traces")) == [5, 15]


@pytest.mark.parametrize("seed", range(4))
def test_any_builds_of_growing_sessions_and_forks_merge_with_each_reply_once(tmp_path, seed):
    rng, logs, builds, expected = random.Random(seed), [ClaudeLog("s")], [], set()
    for step in range(12):
        log = rng.choice(logs)
        if log.lines and rng.random() < 0.3:
            logs.append(log := log.fork(f"s{rng.random()}"))
        log.start = 1000 * step
        log.talk(f"q{step}", f"r{step}")
        if step % 3 == 2:
            some = rng.sample(logs, rng.randint(1, len(logs)))
            builds.append(build_sessions(tmp_path / f"{rng.randrange(10)}-{step}", *some))
            expected |= {row["content"] for row in table(builds[-1], "messages") if row["role"] == "assistant"}
    halves = [build(builds[at::2], tmp_path / f"half{at}", **TABLES_ONLY) for at in range(2)]
    for sources in (builds, halves):
        merged = build(sources, tmp_path / f"out{len(sources)}", views=["chat"])
        assert trained_replies(merged) == sorted(expected)
        assert len(table(merged, "calls")) == len(expected)
        assert sum(trace["replies"] for trace in table(merged, "traces")) == len(expected)


def test_a_fork_that_begins_at_a_compaction_joins_its_session_in_a_merge(tmp_path):
    (parent := ClaudeLog("parent")).talk("q1", "r1")
    since = len(parent.lines)
    parent.compact("summary")
    parent.talk("q2", "r2")
    (fork := parent.fork("fork", since)).talk("q3", "r3")
    sources = [build_sessions(tmp_path / "a", fork), build_sessions(tmp_path / "b", parent)]
    merged = build(sources, tmp_path / "out", views=["chat"])
    assert trained_replies(merged) == ["r1", "r2", "r3"]
    assert {trace["family"] for trace in table(merged, "traces")} == {table(sources[1], "traces")[0]["family"]}


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_a_fork_that_one_build_read_without_its_history_is_taken_from_the_other(tmp_path, names):
    (parent := CodexLog("parent")).turn("q1", "r1")
    base = {"thread_id": "parent", "end_ordinal_exclusive": parent.end}
    (fork := CodexLog("fork", parent.end, forked_from_id="parent", history_base=base)).turn("q2", "r2")
    sources = [build_sessions(tmp_path / names[0], fork), build_sessions(tmp_path / names[1], parent, fork)]
    assert trained_replies(build(sources, tmp_path / "out", views=["chat"])) == ["r1", "r2"]


def test_sessions_that_only_say_the_same_keep_their_replies_in_a_merge(tmp_path):
    for name, day in (("a", "01-01"), ("b", "01-02")):
        lines = json.loads(json.dumps(session(name, "one")).replace("01-01", day))
        build(write_jsonl(tmp_path / f"{name}.jsonl", lines), tmp_path / name)
    assert len(view(build([tmp_path / "a", tmp_path / "b"], tmp_path / "merged"), "sft")) == 2


def test_damage_to_the_last_copy_is_named_and_not_carried_on(logs, out):
    (logs / "old.jsonl").unlink()
    (victim := next(out.glob("tables/messages/*"))).write_bytes(victim.read_bytes()[::-1])
    with pytest.raises(TracemillError, match=r"tables/messages/.* is damaged"):
        build(logs, out, missing="keep")


def test_logs_with_one_path_in_two_builds_stay_apart(tmp_path):
    for month in ("may", "june"):
        records = [episode("1", month, "a", task="t"), episode("2", month, "b", task="t", reward=0)]
        write_jsonl(tmp_path / month / "logs/traces.jsonl", records[:1] if month == "may" else records[1:])
        write_jsonl(tmp_path / month / "logs/chat.jsonl", [chat(f"chat of {month}")])
        rows = [{"input": f"verl of {month}", "output": "a", "score": 1, "step": 1, "gts": "a"}]
        write_jsonl(tmp_path / month / "logs/rollouts/1.jsonl", rows)
        build(tmp_path / month / "logs", tmp_path / "builds" / month)
    both = build(tmp_path / "builds/*", tmp_path / "both")
    assert questions(both) == sorted(f"{kind}{m}" for kind in ("", "chat of ", "verl of ") for m in ("may", "june"))
    for column in ("path", "run_id", "group_id"):
        assert len({row[column] for row in table(both, "traces")}) == 6
    assert {row["path"] for row in table(both, "traces")} == {entry["path"] for entry in manifest(both)["inputs"]}

    shutil.rmtree(tmp_path / "builds/june")
    with pytest.raises(TracemillError, match="from the built folder"):
        build(tmp_path / "builds/*", both)
    assert len(questions(build(tmp_path / "builds/*", both, missing="keep"))) == 6


def test_two_states_of_one_log_merge_into_the_later(tmp_path):
    for name, count in (("b-early", 3), ("a-late", 5)):
        write_jsonl(tmp_path / "logs/traces.jsonl", episodes(0, count))
        write_jsonl(tmp_path / "logs/chat.jsonl", [chat(str(number)) for number in range(count)])
        build(tmp_path / "logs", tmp_path / name)
    both = build([tmp_path / "b-early", tmp_path / "a-late"], tmp_path / "both")
    assert differing(all_rows(both), all_rows(tmp_path / "a-late")) == []
    assert manifest(both)["counts"]["stored"] == 10


def test_a_merge_follows_its_sources_and_takes_new_options(logs, out, tmp_path):
    merged = build(out, tmp_path / "merged")
    write_jsonl(logs / "third.jsonl", [chat("third")])
    build(logs, out)
    assert len(view(build(out, merged, views=["chat"]), "chat")) == 3


def test_the_output_may_be_its_own_source(logs, out):
    assert len(view(build(out, out, views=["chat"]), "chat")) == 2
    write_jsonl(logs / "new.jsonl", [chat("edited")])
    (logs / "old.jsonl").unlink()
    assert questions(build([logs, out], out)) == ["edited", "old"]
    with pytest.raises(TracemillError, match=r"old\.jsonl"):
        build(logs, out)


def test_a_release_is_no_source(tmp_path):
    with pytest.raises(TracemillError, match="is a release"):
        build(STORED / "released", tmp_path / "out")


@pytest.mark.parametrize(
    ("closed", "mode", "expected"),
    [
        ("logs/old.jsonl", 0o600, 0o700),
        ("logs/old.jsonl", 0o640, 0o750),
        ("logs", 0o700, 0o700),
        ("logs/.env", 0o600, 0o755),
    ],
)
def test_a_build_is_as_private_as_its_logs(logs, out, tmp_path, closed, mode, expected):
    (logs / ".env").write_text("no log")
    for path in (logs, *logs.iterdir(), out):
        path.chmod(0o755)
    (tmp_path / closed).chmod(mode)
    work_modes = []
    rebuild(logs, out, lambda *_: work_modes.append((tmp_path / ".out.tracemill").stat().st_mode))
    assert out.stat().st_mode & 0o777 == expected
    assert work_modes and not any(found & 0o777 & ~expected for found in work_modes)
    assert not build(out, tmp_path / "merged").stat().st_mode & 0o777 & ~expected
