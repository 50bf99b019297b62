"""What the driver holds for each trace, source file and shard: python benchmarks/driver_memory.py [--scale X]

Each case is built at two sizes with the work in worker processes, and the difference is divided by the units added.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

DRIVER = """
import atexit, resource
from tracemill.cli import build_dataset

atexit.register(lambda: print((own := resource.getrusage(resource.RUSAGE_SELF)).ru_maxrss, own.ru_utime + own.ru_stime))
build_dataset()
"""
RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Case(NamedTuple):
    unit: str
    # Traces in the large build. The small one has a fifth of them.
    traces: int
    file_per_trace: bool
    part_mb: float


CASES = [Case("trace", 200_000, False, 4), Case("file", 15_000, True, 16), Case("shard", 4_000, False, 0.001)]


class Cost(NamedTuple):
    units: int
    peak_bytes: int
    cpu_seconds: float
    # Of the manifest and the state for the next build, which the driver writes and reads whole.
    index_bytes: int


def episode_line(number: int) -> str:
    """As small as can be, since the driver never holds the text."""
    nodes = [
        {"message": {"role": "user", "content": "q"}},
        {"parent": 0, "message": {"role": "assistant", "content": "a"}, "sampled": True},
    ]
    task = {"key": f"{number // 8:032x}"}
    rewards = {"r": {"score": number % 3, "weight": 1}}
    trace = {"id": f"{number:032x}", "agent": {"trainable": True}, "nodes": nodes, "rewards": rewards, "ok": True}
    return json.dumps({"id": f"{number:032x}", "task": task, "ok": True, "traces": [trace]}) + "\n"


def cost_of(case: Case, traces: int) -> Cost:
    with tempfile.TemporaryDirectory() as scratch:
        logs, out = Path(scratch, "logs"), Path(scratch, "out")
        logs.mkdir()
        per_file = 1 if case.file_per_trace else 100 if case.unit == "shard" else traces
        for first in range(0, traces, per_file):
            with open(logs / f"rollouts-{first:08}.jsonl", "w") as file:
                file.writelines(map(episode_line, range(first, min(traces, first + per_file))))
        command = [sys.executable, "-c", DRIVER, logs, "-o", out, "--workers", "2", "--part-mb", str(case.part_mb)]
        peak, seconds = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
        if json.loads((out / "manifest.json").read_bytes())["views"]["sft"]["rows"] != {"train": traces}:
            raise RuntimeError("the build is incomplete")
        units = len(list(out.glob("tables/traces/*"))) if case.unit == "shard" else traces
        index = sum((out / name).stat().st_size for name in ("manifest.json", ".tracemill/state.json"))
        return Cost(units, int(peak) * RSS_UNIT, float(seconds), index)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the size of every build")
    scale = parser.parse_args().scale
    print("| Per | Builds | Peak memory | Memory each | Driver CPU each | Manifest and state each |")
    print("|---|---|---|---|---|---|")
    for case in CASES:
        small, large = (cost_of(case, round(case.traces * scale * share)) for share in (0.2, 1))
        units, memory, seconds, index = (after - before for before, after in zip(small, large, strict=True))
        print(
            f"| {case.unit} | {small.units:,} and {large.units:,} "
            f"| {small.peak_bytes / 1e6:.0f} and {large.peak_bytes / 1e6:.0f} MB "
            f"| {memory / units:,.0f} B | {seconds / units * 1e6:,.0f} µs | {index / units:,.0f} B |",
            flush=True,
        )


if __name__ == "__main__":
    main()
