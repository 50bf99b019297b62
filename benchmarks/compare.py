"""Run build-dataset and its peers in turn on seeded logs, check that each output is complete, and print the figures."""

import argparse
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet as pq
import workloads
from measure import SCRIPTS, Measure, measure
from peers import TOKENIZER

HERE = Path(__file__).resolve().parent
CONVERTERS = ("polars", "pyarrow", "duckdb")
TABLES, DEFAULT = "tracemill, tables", "tracemill, views"


class Workload(NamedTuple):
    generate: Callable[[Path, float, int], workloads.Counts]
    # For each peer, the table that has as many rows as its output should.
    peers: dict[str, str]
    # The views that get a row for each episode, and the flags of the build that makes views.
    views: tuple[str, ...] = ("sft", "rl")
    flags: tuple[str, ...] = ()


WORKLOADS = {
    "tokens": Workload(workloads.token_heavy, dict.fromkeys((*CONVERTERS, "datasets", "verifiers"), "episodes")),
    "routed": Workload(workloads.routed, {"verifiers": "episodes"}),
    "sessions": Workload(workloads.sessions, dict.fromkeys(CONVERTERS, "events") | {"arbor": "ideas"}),
    "long": Workload(workloads.long_session, dict.fromkeys(CONVERTERS, "calls")),
    "tiny": Workload(workloads.tiny, dict.fromkeys(CONVERTERS, "episodes")),
    "chat": Workload(workloads.chat, dict.fromkeys((*CONVERTERS, "datasets"), "episodes"), ("sft",)),
    "claude-code": Workload(
        workloads.claude_code, {"polars": "lines", "duckdb": "lines", "teich": "episodes"}, ("sft",)
    ),
    "codex": Workload(workloads.codex, {"duckdb": "lines"}, ("sft",)),
    "tool-chat": Workload(workloads.tool_chat, dict.fromkeys(CONVERTERS, "lines"), ("sft",)),
    "call-log": Workload(workloads.call_log, dict.fromkeys(CONVERTERS, "lines"), ("sft",)),
    "spans": Workload(workloads.spans, dict.fromkeys(CONVERTERS, "lines"), ("sft",)),
    "sft-tokens": Workload(
        workloads.long_chat,
        {"transformers": "episodes"},
        ("sft-tokens",),
        ("--view", "sft-tokens", "--tokenizer", TOKENIZER),
    ),
}


def rows_in(folder: Path) -> int:
    return sum(pq.read_metadata(path).num_rows for path in folder.glob("*.parquet"))


def megabytes(folder: Path, pattern: str = "*") -> float:
    return sum(path.stat().st_size for path in folder.rglob(pattern) if path.is_file()) / 1e6


def check(what: str, found: int, wanted: int) -> None:
    if found != wanted:
        raise SystemExit(f"{what} has {found} rows, not {wanted}")


def ours(
    logs: Path, out: Path, counts: workloads.Counts, views: tuple[str, ...] = ("sft", "rl"), *flags: str
) -> Measure:
    taken = measure(SCRIPTS / "build-dataset", logs, "-o", out, "--strict", *flags)
    for table in counts.keys() - {"lines"}:
        check(f"our table {table}", rows_in(out / "tables" / table), counts[table])
    for view in views if "episodes" in counts else ():
        check(f"our view {view}", rows_in(out / "data" / view), counts["episodes"])
    return taken


def peer(name: str, logs: Path, out: Path, rows: int) -> Measure:
    out.mkdir()
    taken = measure(sys.executable, HERE / "peers.py", name, logs, out / "out.parquet")
    check(f"the output of {name}", rows_in(out), rows)
    return taken


def typical(runs: list[Measure]) -> Measure:
    seconds, cpu_seconds, peaks = zip(*runs, strict=True)
    return Measure(statistics.median(seconds), statistics.median(cpu_seconds), max(peaks))


def compare(name: str, scratch: Path, arguments: argparse.Namespace) -> None:
    workload, logs, out = WORKLOADS[name], scratch / "logs", scratch / "out"
    counts = workload.generate(logs, arguments.scale, arguments.seed)
    ways = {
        TABLES: partial(ours, logs, out, counts, (), "--view", "none"),
        DEFAULT: partial(ours, logs, out, counts, workload.views, *workload.flags),
    }
    ways |= {each: partial(peer, each, logs, out, counts[table]) for each, table in workload.peers.items()}
    runs: dict[str, list[Measure]] = {way: [] for way in ways}
    sizes, failures = {}, {}
    for _ in range(arguments.runs):
        for way in [way for way in ways if way not in failures]:
            shutil.rmtree(out, ignore_errors=True)
            try:
                runs[way].append(ways[way]())
            except RuntimeError as error:
                if way in (TABLES, DEFAULT):
                    raise
                failures[way] = str(error)[:80]
            sizes[way] = megabytes(out, "*.parquet")
    found = {way: typical(taken) for way, taken in runs.items() if way not in failures}
    print(f"\n{name}: {megabytes(logs):.0f} MB, {counts}\n")
    print("| Way | Wall (s) | Over our tables | Over our views | Peak (MB) | Output (MB) |\n" + "|---" * 6 + "|")
    for way, (seconds, _, peak) in found.items():
        ratios = " | ".join(f"{seconds / found[base].seconds:.2f}x" for base in (TABLES, DEFAULT))
        print(f"| {way} | {seconds:.2f} | {ratios} | {peak:.0f} | {sizes[way]:.1f} |")
    for way, cause in failures.items():
        print(f"| {way} | fails: {cause} | | | | |")


def rebuild(scratch: Path, arguments: argparse.Namespace) -> None:
    logs, out = scratch / "logs", scratch / "out"
    counts = workloads.token_heavy(logs, arguments.scale, arguments.seed)
    runs: dict[str, list[Measure]] = {"fresh": [], "unchanged": [], "1% appended": []}
    for number in range(1, arguments.runs + 1):
        shutil.rmtree(out, ignore_errors=True)
        runs["fresh"].append(ours(logs, out, counts))
        runs["unchanged"].append(ours(logs, out, counts))
        more = workloads.token_heavy(logs, arguments.scale / 100, arguments.seed + number)
        counts = {table: rows + more[table] for table, rows in counts.items()}
        runs["1% appended"].append(ours(logs, out, counts))
    print("\nrebuild\n")
    for way, taken in runs.items():
        seconds = typical(taken).seconds
        print(f"{way}: {seconds:.2f} s, {typical(runs['fresh']).seconds / seconds:.1f}x as fast as a fresh build")


def growth(scratch: Path, arguments: argparse.Namespace) -> None:
    logs, out = scratch / "logs", scratch / "out"
    counts = workloads.token_heavy(logs, arguments.scale, arguments.seed)
    small = ours(logs, out, counts)
    shutil.rmtree(out)
    more = workloads.token_heavy(logs, 9 * arguments.scale, arguments.seed + 1)
    large = ours(logs, out, {table: rows + more[table] for table, rows in counts.items()})
    print("\ngrowth\n")
    for label, taken in (("1x", small), ("10x", large)):
        print(f"{label}: {taken.seconds:.1f} s, {taken.peak_mb:.0f} MB")
    print(f"time {large.seconds / small.seconds:.1f}x, memory {large.peak_mb / small.peak_mb:.2f}x")


def session(scratch: Path, arguments: argparse.Namespace) -> None:
    """What one process holds beyond its start-up, for one long Claude Code session."""
    found = []
    for calls in (10, round(30_000 * arguments.scale)):
        (logs := scratch / f"logs-{calls}").mkdir()
        counts = workloads.claude_code(logs, 1e-9, arguments.seed, (calls, calls))
        found.append(
            (megabytes(logs), ours(logs, scratch / f"out-{calls}", counts, ("sft",), "--workers", "1").peak_mb)
        )
    (_, idle), (size, peak) = found
    print(f"\nsession\n\n{size:.0f} MB: {peak:.0f} MB at peak, {(peak - idle) / size:.1f}x beyond start-up")


def startup(scratch: Path, arguments: argparse.Namespace) -> None:
    print("\nstartup\n")
    samples = [HERE.parent / "data-samples", "-o", scratch / "out", "--fresh"]
    for label, words in {"--help": ["--help"], "data-samples": samples}.items():
        print(f"{label}: {typical([measure(SCRIPTS / 'build-dataset', *words) for _ in range(9)]).seconds:.2f} s")


def main() -> None:
    suites = {name: partial(compare, name) for name in WORKLOADS} | {
        f.__name__: f for f in (rebuild, growth, session, startup)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(suites)}; default: all")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the size of every input")
    parser.add_argument("--runs", type=int, default=3, help="the median time and the highest memory are reported")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(suites):
        parser.error(f"unknown suite: {', '.join(unknown)}")
    for name in arguments.suites or suites:
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "logs").mkdir()
            suites[name](Path(scratch), arguments)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
