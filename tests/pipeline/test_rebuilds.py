"""What a second build reuses, and that it always gives the bytes of a fresh one."""

import json
import os
import random
import shutil
import subprocess
import sys

import pytest
from builds import PART_MB, contents, episodes, interrupt, midway, names, rebuild, wait_until, write_log
from support import table, write_jsonl

from tracemill import storage
from tracemill.errors import TracemillError


def write_logs(folder):
    write_log(folder / "a.jsonl", 0, 90)
    write_log(folder / "b.jsonl", 1000, 15)
    wait_until(lambda: storage.stat(str(folder / "b.jsonl")).stamp)
    return folder


def first_build(source):
    out = source.with_name("out")
    assert rebuild(source, out).work["read"]["ran"] >= 6
    return out


@pytest.fixture
def source(tmp_path):
    return write_logs(tmp_path / "logs")


@pytest.fixture
def out(source):
    return first_build(source)


@pytest.fixture(scope="module")
def shared_source(tmp_path_factory):
    """For the tests that leave the logs alone. A copy of them would count as touched."""
    return write_logs(tmp_path_factory.mktemp("shared") / "logs")


@pytest.fixture(scope="module")
def shared_out(shared_source):
    return first_build(shared_source)


@pytest.fixture
def copy(shared_source, shared_out, tmp_path):
    """A build of the shared logs, which is up to date and may be changed."""
    out = shutil.copytree(shared_out, tmp_path / "out")
    assert not rebuild(shared_source, out).work
    return out


def assert_same(out, fresh):
    assert contents(out) == contents(fresh)
    assert (out / "manifest.json").read_bytes() == (fresh / "manifest.json").read_bytes()
    assert names(out) == names(fresh)
    assert {*out.parent.iterdir()} <= {out.with_name("logs"), out, fresh}


def rebuild_and_compare(source, out, **options):
    work = rebuild(source, out, **options).work
    rebuild(source, fresh := out.with_name("fresh"), **options)
    assert_same(out, fresh)
    shutil.rmtree(fresh)
    return work


def append(path, records):
    with path.open("a") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)


def test_an_unchanged_rebuild_does_nothing_and_imports_nothing_heavy(shared_source, copy):
    script = (
        "import atexit, sys; from tracemill.cli import build_dataset;"
        "atexit.register(lambda: print({'pyarrow', 'polars', 'numpy'} & set(sys.modules))); build_dataset()"
    )
    before = copy.stat().st_ino
    command = [sys.executable, "-c", script, shared_source, "-o", copy, "--part-mb", str(PART_MB)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "is up to date" in done.stderr
    assert done.stdout == "set()\n"
    assert copy.stat().st_ino == before


def test_of_an_appended_file_only_the_tail_is_parsed(source, out):
    append(source / "a.jsonl", episodes(500, 4))
    work = rebuild_and_compare(source, out)
    assert work["read"]["ran"] in (1, 2)
    assert work["views"]["ran"] <= 2
    assert len(table(out, "traces")) == 109


def test_only_a_new_file_is_parsed(source, out):
    write_log(source / "c.jsonl", 2000, 4)
    assert rebuild_and_compare(source, out)["read"]["ran"] == 1


@pytest.mark.parametrize("options", [{"views": ["chat"]}, {"min_reward": 1}, {"split": "train=0.5,test=0.5"}])
def test_view_options_parse_nothing(shared_source, copy, options):
    work = rebuild_and_compare(shared_source, copy, **options)
    assert work["read"]["ran"] == 0
    assert work["views"]["ran"] > 0


def test_a_removed_input_leaves_the_dataset_on_request(source, out):
    (source / "a.jsonl").unlink()
    assert rebuild_and_compare(source, out, missing="drop")["read"]["ran"] == 0
    assert len(table(out, "traces")) == 15


def test_other_content_with_the_same_size_and_time_is_noticed(source, out):
    before = (log := source / "a.jsonl").stat()
    log.write_bytes(log.read_bytes().replace(b"question 70", b"QUESTION 70"))
    os.utime(log, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert rebuild_and_compare(source, out)["read"]["ran"] == 1
    assert "QUESTION 70" in {message["content"] for message in table(out, "messages")}


def test_touched_and_moved_sources_are_not_parsed_again(shared_source, copy, tmp_path):
    before = contents(copy)
    moved = shutil.copytree(shared_source, tmp_path / "elsewhere/logs", copy_function=shutil.copyfile)
    assert rebuild(moved, copy).work["read"]["ran"] == 0
    assert contents(copy) == before


def test_fresh_reuses_nothing(shared_source, copy):
    work = rebuild_and_compare(shared_source, copy, fresh=True)
    assert work["read"]["ran"] >= 6
    assert not any(stage["reused"] for stage in work.values())


def test_the_work_of_other_code_is_not_reused(shared_source, shared_out, copy):
    state = copy / ".tracemill/state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"code": "an earlier version"}))
    assert rebuild(shared_source, copy).work["read"]["reused"] == 0
    assert_same(copy, shared_out)


def test_an_interrupted_build_keeps_its_finished_work(shared_source, shared_out, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        rebuild(shared_source, tmp_path / "out", midway("views", interrupt))
    assert not (tmp_path / "out").exists()
    work = rebuild(shared_source, tmp_path / "out").work
    assert_same(tmp_path / "out", shared_out)
    assert (work["read"]["ran"], work["views"]["reused"]) == (0, 1)


def test_kept_work_that_is_damaged_is_done_again(shared_source, shared_out, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        rebuild(shared_source, tmp_path / "out", midway("views", interrupt))
    work = tmp_path / ".out.tracemill"
    for blob in sorted((work / "blobs").iterdir())[::5]:
        blob.write_bytes(blob.read_bytes()[:-1])
    (work / "journal").write_bytes((work / "journal").read_bytes()[:-20])
    assert rebuild(shared_source, tmp_path / "out").work["read"]["ran"] > 0
    assert_same(tmp_path / "out", shared_out)


DAMAGE = {
    "removed": lambda path: path.unlink(),
    "cut off": lambda path: path.write_bytes(path.read_bytes()[:40]),
    "overwritten": lambda path: path.write_bytes(path.read_bytes()[::-1]),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("victim", ["tables/messages/*", "data/sft/*", ".tracemill/[0-9a-f]*", ".tracemill/state.json"])
def test_damage_to_the_old_folder_is_mended(shared_source, shared_out, copy, victim, damage):
    DAMAGE[damage](sorted(copy.glob(victim))[0])
    assert rebuild(shared_source, copy).work
    assert_same(copy, shared_out)


def test_any_series_of_changes_gives_the_bytes_of_a_fresh_build(source, out):
    chance = random.Random(8)

    def edit(log):
        lines = log.read_bytes().splitlines(keepends=True)
        lines[chance.randrange(len(lines))] = chance.choice([b"", b"{broken\n", lines[0]])
        log.write_bytes(b"".join(lines))

    changes = [
        lambda log: append(log, episodes(chance.randrange(3000), 10)),
        lambda log: shutil.copyfile(log, source / f"copy{chance.random()}.jsonl"),
        lambda log: log.rename(source / f"{chance.random()}.jsonl"),
        lambda log: os.truncate(log, log.stat().st_size * 2 // 3),
        edit,
    ]
    for change in chance.sample(changes * 2, 10):
        change(chance.choice(sorted(source.iterdir())))
        rebuild_and_compare(source, out, best_of_group=chance.choice([None, 1]))


def test_user_files_are_carried_over(source, out):
    (out / "notes/empty").mkdir(parents=True)
    (out / "notes/plan.txt").write_text("plan")
    (out / "notes").chmod(0o555)
    (out / "tables/traces/about.txt").write_text("about")
    (out / "latest").symlink_to("notes/plan.txt")
    (out / "README.md").write_text("my card")
    (out / "exports").mkdir(exist_ok=True)
    (out / "exports/sft.jsonl").write_text("mine")
    warnings = rebuild(source, out, exports=["sft"]).warnings
    kept = ["latest", "tables/traces/about.txt", "README.md.kept", "exports/sft.jsonl.kept"]
    assert [(out / path).read_text() for path in kept] == ["plan", "about", "my card", "mine"]
    assert (out / "latest").is_symlink() and (out / "notes/empty").is_dir()
    assert len([warning for warning in warnings if ".kept" in warning]) == 2
    assert "exports/sft.jsonl" in contents(out)
    assert sorted(os.listdir(out.parent)) == ["logs", "out"]


def test_a_folder_that_is_not_ours_is_refused(source, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/manifest.json").write_text("{}")
    with pytest.raises(TracemillError, match="was not built by tracemill"):
        rebuild(source, tmp_path / "mine")
    assert names(tmp_path) == ["logs", "logs/a.jsonl", "logs/b.jsonl", "mine", "mine/manifest.json"]


def test_each_option_and_each_edit_of_a_named_file_gives_the_bytes_of_a_fresh_build(tmp_path):
    records = episodes(0, 24)
    for n, record in enumerate(records):
        record["traces"][0]["rewards"]["other"] = {"score": n % 5, "weight": 0.5}
        record["traces"][0]["nodes"][0]["message"]["content"] = f"what is the sum of {n // 4} and all those before it"
        record["traces"][0]["nodes"][1]["message"] |= {"content": f"it is {n % 2}", "reasoning_content": f"hm {n}"}
    source = write_jsonl(tmp_path / "work/logs/a.jsonl", records).parent
    scores, benchmark = tmp_path / "scores.csv", tmp_path / "benchmark.txt"
    options = {"views": ["sft", "rl", "preference", "kto", "prompts"], "exports": ["openai"], "part_mb": 0.018}
    steps = [
        {},
        {"reward": "other"},
        {"reward": "r"},
        {"split": "train=0.5,test=0.5"},
        {"split": "test=0.5,train=0.5"},
        {"advantage": "zscore"},
        {"drop_zero_advantage": True},
        {"kto_threshold": 2},
        {"min_margin": 2},
        {"preference_scope": "continuation"},
        {"dedup": "exact"},
        {"no_reasoning": True},
        {"dedup": "near"},
        {"dedup_threshold": 0.5},
        {"dedup": None, "dedup_threshold": None, "format": "verifiers"},
        {"rewards": scores},
        (scores, "id,reward\ntrace-2,9\n"),
        {"decontaminate": [benchmark]},
        (benchmark, "so what is the sum of 2 and all those before it\n"),
        {"ngram": 8},
        {"decontaminate": None, "ngram": None, "where": "reward > 0"},
        {"best_of_group": 1},
        {"max_tokens": 5},
    ]
    scores.write_text("id,reward\ntrace-1,9\n")
    benchmark.write_text("what is the sum of 1 and all those before it\n")
    for step in steps:
        if isinstance(step, dict):
            options |= step
        else:
            step[0].write_text(step[1])
        rebuild_and_compare(source, source.with_name("out"), **options)
