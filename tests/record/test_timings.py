"""walltime.csv."""

import csv
import re
import time

import pytest
from support import build, manifest, table

from tracemill import Recorder, TracemillError, UsageError

HEADER = b"scope,side,generation,index,parallel_workers,wall_seconds,started_at\r\n"


def test_rows_have_the_usual_form_and_one_header(tmp_path):
    with Recorder(tmp_path) as run, run.timed("evaluation", side="prey", generation=0, index=3, parallel_workers=1):
        time.sleep(0.01)
    with Recorder(tmp_path) as run, pytest.raises(KeyError), run.timed("setup", side='a,"b"'):
        raise KeyError
    rows = rb'evaluation,prey,0,3,1,(\d+\.\d{6}),\d{10}\.\d{6}\r\nsetup,"a,""b""",,,,[\d.]+,[\d.]+\r\n'
    assert float(re.fullmatch(HEADER + rows, (tmp_path / "walltime.csv").read_bytes())[1]) >= 0.01


def test_a_batch_is_divided_over_its_members(tmp_path):
    with Recorder(tmp_path / "run") as run, run.timed_batch(4, side="prey", generation=2, parallel_workers=8):
        time.sleep(0.02)
    out = build(tmp_path / "run", tmp_path / "out")
    *members, whole = table(out, "timings")
    assert [(row["scope"], row["index"]) for row in members] == [("evaluation", at) for at in range(4)]
    assert [row["wall_seconds"] for row in members] == pytest.approx([whole["wall_seconds"] / 4] * 4, abs=1e-6)
    assert (whole["scope"], whole["index"], whole["generation"], whole["parallel_workers"]) == ("generation", 4, 2, 8)
    [summary] = csv.DictReader((out / "exports/walltime_summary.csv").read_text().splitlines())
    assert float(summary["total_run_wall_seconds"]) == whole["wall_seconds"] >= 0.02
    assert [row["format"] for row in table(out, "runs")] == ["walltime"]
    assert not manifest(out)["warnings"]


def test_a_file_with_no_column_for_starts_keeps_its_columns(tmp_path):
    content = HEADER.replace(b",started_at", b"") + b"setup,,,,,1.000000\r\n"
    (tmp_path / "walltime.csv").write_bytes(content)
    with Recorder(tmp_path).timed("update"):
        pass
    assert re.fullmatch(content + rb"update,,,,,\d\.\d{6}\r\n", (tmp_path / "walltime.csv").read_bytes())


def test_resuming_after_a_cut_at_any_byte(tmp_path):
    content = HEADER + b"evaluation,prey,0,0,1,12.345678,17.500000\r\n"
    for size in range(len(content) + 1):
        folder = tmp_path / "runs" / str(size)
        with Recorder(folder) as run, run.timed("generation"):
            (folder / "walltime.csv").write_bytes(content[:size])
        resumed = (folder / "walltime.csv").read_bytes()
        assert resumed.startswith(content[:size]) and resumed.count(HEADER) == 1
    timings = table(build(tmp_path / "runs", tmp_path / "out"), "timings")
    assert sum(row["scope"] == "generation" for row in timings) == len(content) + 1
    cut = {(row["wall_seconds"], row["started_at"]) for row in timings if row["scope"] != "generation"}
    assert cut == {(12.345678, None), (12.345678, 17.5)}


@pytest.mark.parametrize(
    "keywords", [{"side": "a\nb"}, {"side": "=1+1"}, {"generation": -1}, {"index": 1.5}, {"parallel_workers": 0}]
)
def test_a_wrong_keyword_is_refused_before_the_work(tmp_path, keywords):
    with pytest.raises(UsageError, match=next(iter(keywords))), Recorder(tmp_path).timed("evaluation", **keywords):
        pytest.fail("the block ran")


def test_a_file_with_other_columns_is_left_alone(tmp_path):
    (tmp_path / "walltime.csv").write_text("wall_seconds,scope\n")
    with pytest.raises(TracemillError, match="does not start with the header"), Recorder(tmp_path).timed("evaluation"):
        pass
    assert (tmp_path / "walltime.csv").read_text() == "wall_seconds,scope\n"
