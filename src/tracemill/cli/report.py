"""`tracemill report`."""

from typing import Annotated

from tracemill.cli import console
from tracemill.cli.flags import value
from tracemill.cli.folder import Folder, output_file
from tracemill.engine.executors.worker import keep_pandas_out
from tracemill.errors import require_extra
from tracemill.folder.rebuilt import one_build


def report(
    out: Folder, file: Annotated[str, value("--out -o", "FILE", "Where to write the page; - for standard output.")]
) -> None:
    """Write one HTML page of counts, plots and sample conversations, which works offline."""
    for module in ("matplotlib", "jinja2"):
        require_extra(module, "notebooks", "tracemill report")
    keep_pandas_out()
    from tracemill.explore.dataset import Dataset
    from tracemill.explore.report.page import report_html

    dataset = Dataset(out)
    with one_build(dataset.folder, dataset.manifest):
        page = report_html(dataset)
    with output_file(file) as stream:
        stream.write(page.encode())
    if file != "-":
        console.say(f"Wrote {file}")
