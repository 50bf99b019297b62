"""walltime_summary.csv: one row per wall-time run."""

import csv
import io

from tracemill.model.escaping import for_csv
from tracemill.views.exports.target import ExportTarget

_SCOPES = {"evaluation": "eval", "generation": "gen"}


def write_summary(target: ExportTarget) -> None:
    from tracemill.views.walltime import run_times, sides_of

    def seconds(value: float | None) -> str:
        return "" if value is None else f"{value:.6f}"

    runs = run_times(target.shards.values())
    means = [(scope, side) for scope in _SCOPES for side in sides_of(runs)]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    mean_names = [f"mean_{_SCOPES[scope]}_wall_seconds_{side}" for scope, side in means]
    writer.writerow(
        ["seed", *mean_names, "total_run_wall_seconds", "parallel_workers_used", "n_eval_rows", "n_gen_rows", "run"]
    )
    for run in runs:
        times = [seconds(value) for value in (*map(run.means.get, means), run.total)]
        writer.writerow(
            [run.seed, *times, run.usual_workers or "N/A", run.evaluations, run.generations, for_csv(run.path)]
        )
    target.stream.write(text.getvalue().encode())
    target.rows = len(runs)
