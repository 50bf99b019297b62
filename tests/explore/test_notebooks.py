import json

import pytest
from support import ROOT, build, episode, needs_module, write_jsonl

NOTEBOOKS = ROOT / "notebooks"


@pytest.fixture(scope="module")
def kernel():
    """One kernel for all notebooks, since starting it and its imports take longer than most of them."""
    manager = needs_module("jupyter_client").AsyncKernelManager()
    run_sync = needs_module("jupyter_core.utils").run_sync
    run_sync(manager.start_kernel)(cwd=NOTEBOOKS, extra_arguments=["--HistoryManager.enabled=False"])
    yield manager
    run_sync(manager.shutdown_kernel)(now=True)


def execute(kernel, name, check, folder=None):
    """Run a notebook with no names left from the last one, then `check`. Gives the number of plots."""
    nbformat, nbclient = needs_module("nbformat"), needs_module("nbclient")
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    if folder:
        notebook.cells[1].source = notebook.cells[1].source.replace("FOLDER = None", f"FOLDER = {str(folder)!r}")
    notebook.cells = [nbformat.v4.new_code_cell("%reset -f"), *notebook.cells, nbformat.v4.new_code_cell(check)]
    client = nbclient.NotebookClient(notebook, kernel, timeout=300)
    client.execute()
    client.kc.stop_channels()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert not [output.text for output in outputs if output.get("name") == "stderr"]
    return sum("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.parametrize(
    ("name", "plots", "check"),
    [
        ("curation", 0, "assert 'masked: ' in data.conversation(worst, -1)._repr_html_()"),
        ("ideas", 3, "assert progress['best'].to_list() == [71, 71, 74.5, 74.5, 75, 75.75, 75.75, 75.75, 75.75]"),
        ("rollouts", 6, "assert len(curves) == 9 and len(load) == 4 and np.allclose(load.sum(axis=1), 1)"),
        ("walltime", 3, "assert round(by_run.filter(name='20260507_011500_c2d532fa')['seconds'].item(), 2) == 136.21"),
    ],
)
def test_a_notebook_runs_on_the_samples(kernel, name, plots, check):
    assert execute(kernel, name, check) == plots


def test_a_notebook_runs_on_a_built_folder_without_rewards_or_routing(kernel, tmp_path):
    out = build(write_jsonl(tmp_path / "traces.jsonl", [episode("a", reward=None)]), tmp_path / "out")
    assert execute(kernel, "rollouts", "assert best == 'trace-a'", out) == 3


def test_notebooks_hold_no_outputs():
    cells = [cell for path in NOTEBOOKS.glob("*.ipynb") for cell in json.loads(path.read_text())["cells"]]
    assert cells and not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)
