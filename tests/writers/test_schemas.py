"""The generated reference matches the declarations. `make schemas` brings it up to date."""

from support import ROOT

from tracemill.options import EXPORTS, VIEWS
from tracemill.schema.generate import generated_files
from tracemill.schema.views import VIEW_ROWS
from tracemill.views.shard_views import MAKERS
from tracemill.writers.exports import WRITERS


def test_generated_files_have_not_drifted():
    paths = [*ROOT.glob("schemas/*/*.json"), ROOT / "docs/tables.md"]
    assert {str(path.relative_to(ROOT)): path.read_text() for path in paths} == generated_files()


def test_every_name_on_the_command_line_has_its_code():
    assert set(VIEWS) == set(VIEW_ROWS) == set(MAKERS)
    assert set(EXPORTS) == set(WRITERS)
