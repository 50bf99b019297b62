"""Wall-time campaigns and their summary."""

import csv

import pytest
from support import SAMPLES, build, table

import tracemill

HEADER = "scope,side,generation,index,parallel_workers,wall_seconds"


def summary_of(tmp_path, text, encoding="utf-8", name="seed-7/run/walltime.csv"):
    (tmp_path / "logs" / name).parent.mkdir(parents=True)
    (tmp_path / "logs" / name).write_bytes(text.encode(encoding))
    out = build(tmp_path / "logs", tmp_path / "out")
    (row,) = csv.DictReader((out / "exports/walltime_summary.csv").open())
    return row


def test_the_published_check(tmp_path):
    rows = [HEADER]
    for side, seconds in (("prey", 5.75), ("predator", 11.49)):
        for generation in range(2):
            rows += [f"evaluation,{side},{generation},{child},1,{seconds}" for child in range(4)]
            rows.append(f"generation,{side},{generation},4,1,{4 * seconds + 0.005}")
    row = summary_of(tmp_path, "\r\n".join(rows))
    assert list(row.values()) == [
        *"7 5.750000 11.490000 23.005000 45.965000 137.940000 1 16 4".split(),
        "logs/seed-7/run",
    ]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Scope;Side;Generation;Index;Parallel Workers;Wall Seconds\ngeneration;é;0;4;2;1.234,5\n", "utf-8"),
        (HEADER.replace(",", "\t") + "\ngeneration\té\t0\t4\t2.0\t１２３４.5\n", "utf-16"),
        (f'Timings of May,,\n,,,\n{HEADER}\n"generation", "é",0,4,2,"1,234.5",\n{HEADER}\n', "utf-8-sig"),
        ("wall_seconds,parallel_workers,side,scope\r1.2345e3,2,é,Generation\r", "utf-8"),
        (f"{HEADER}\nｇｅｎｅｒａｔｉｏｎ,e\u0301,0,4,2,1234.5\n", "utf-8"),
    ],
    ids=["semicolons", "tabs", "title", "reordered", "other forms of letters"],
)
def test_spreadsheet_forms(text, encoding, tmp_path):
    row = summary_of(tmp_path, text, encoding, "times.txt")
    assert (row["seed"], row["mean_gen_wall_seconds_é"], row["parallel_workers_used"]) == ("-1", "1234.500000", "2")
    assert table(tmp_path / "out", "rejects") == []


@pytest.mark.parametrize("seconds", ["soon", "", "nan", "-1", "1,5", '"1,234"', "1_0", '"1'])
def test_an_unreadable_time_counts_nowhere(seconds, tmp_path):
    row = summary_of(tmp_path, f"{HEADER}\ngeneration,prey,0,1,8,{seconds}\ngeneration,prey,1,1,auto,2.0\n")
    assert (row["total_run_wall_seconds"], row["parallel_workers_used"], row["n_gen_rows"]) == ("2.000000", "N/A", "1")
    assert [reject["line"] for reject in table(tmp_path / "out", "rejects")] == [2]


def test_a_tie_of_worker_counts_goes_to_the_smallest_and_is_reported(tmp_path):
    row = summary_of(
        tmp_path, f"{HEADER}\ngeneration,prey,0,1,4,1\ngeneration,prey,0,1,1,1\n", name="=run/walltime.csv"
    )
    assert row["parallel_workers_used"] == "1"
    assert "worker count changed" in (tmp_path / "out/summary.md").read_text()


def test_a_run_without_timings_gets_an_empty_row(tmp_path):
    out = build(SAMPLES / "walltime/campaign/seed-49", tmp_path / "out")
    assert (out / "exports/walltime_summary.csv").read_text().splitlines()[1].startswith("49,,,,,,N/A,0,0,")


@pytest.mark.parametrize("row", ["Total,,,,,5", "total,,1,2,2,5.0", "Grand Total,,,,,5.000000", ",Sum:,,,,5"])
def test_a_spreadsheets_total_is_no_timing(row, tmp_path):
    summary_of(tmp_path, f"{HEADER}\ngeneration,total,0,1,1,2\ntotal,,,,,3.000000\n{row}\n")
    assert [timing["wall_seconds"] for timing in table(tmp_path / "out", "timings")] == [2, 3]
    assert table(tmp_path / "out", "rejects") == []


def test_a_row_in_a_legacy_encoding_is_rejected(tmp_path):
    summary_of(tmp_path, f"{HEADER}\ngeneration,жертва,0,1,1,2\ngeneration,prey,0,1,1,3\n", "cp1251")
    (reject,) = table(tmp_path / "out", "rejects")
    assert reject["line"] == 2 and "Save the file as UTF-8" in reject["reason"]


@pytest.mark.parametrize("text", ["", "\n", "not a log\n"])
@pytest.mark.parametrize("name", ["arbor", "walltime"])
def test_a_file_that_holds_nothing_of_its_format_makes_no_run(name, text, tmp_path):
    (tmp_path / "log").write_text(text)
    with pytest.raises(tracemill.TracemillError):
        build(tmp_path / "log", tmp_path / "out", format=name)
