"""What a worker process has to import."""

import subprocess
import sys

TASK_MODULES = "plan.scanning read.parse read.carry reconcile.amend select.duplicates select.overlap views".split()


def test_the_tasks_of_a_shard_need_no_polars():
    imports = "; ".join(f"import tracemill.pipeline.{name}" for name in TASK_MODULES)
    code = f"import sys; {imports}; print('polars' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
