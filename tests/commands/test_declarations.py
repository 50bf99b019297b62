"""What must follow from the declarations of views, exports, options and filters."""

import shlex
import subprocess
import sys
from typing import Annotated, get_args, get_type_hints

import pyarrow as pa
import pytest
from asking import ask
from support import ROOT, SAMPLES, build, episode, manifest, needs_module, run_here, view, write_jsonl
from typer.main import get_command

import tracemill
from tracemill.api import BUILD_OPTIONS, read_recipe
from tracemill.cli import app
from tracemill.engine.state import options_key
from tracemill.folder.schema.columns import JSON_LIST, schema_of
from tracemill.folder.schema.tables import TABLES
from tracemill.folder.schema.views import VIEW_ROWS
from tracemill.options import EXPORTS, TEXT_VIEWS, VIEWS, Options
from tracemill.options.parsing import Flag, declared
from tracemill.options.release import ReleaseOptions
from tracemill.pipeline.select.filters import FILTERS
from tracemill.pipeline.select.view_rules import RULES
from tracemill.views.exports.registry import EXPORTERS, VIEW_SIDE_FILES
from tracemill.views.reasons import BY_OPTION, Reason
from tracemill.views.registry import BRANCH_MAKERS, CHAIN_MAKERS, TRACE_MAKERS


def test_generated_files_are_current(tmp_path):
    """`make schemas` brings them up to date."""
    subprocess.run([sys.executable, ROOT / "scripts/generate.py"], cwd=tmp_path, check=True)
    made = {path.relative_to(tmp_path): path.read_text() for path in tmp_path.rglob("*") if path.is_file()}
    kept = {*made, *(path.relative_to(ROOT) for path in ROOT.glob("schemas/*/*.json"))}
    assert {path: (ROOT / path).read_text() for path in kept} == made


def test_every_view_and_export_has_its_code():
    assert list(VIEW_ROWS) == list(RULES) == list(VIEWS)
    assert list(EXPORTERS) == list(EXPORTS)
    assert sorted([*BRANCH_MAKERS, *TRACE_MAKERS]) == sorted(VIEWS)
    assert {*CHAIN_MAKERS, *VIEW_SIDE_FILES} <= set(VIEWS)


def test_a_worker_finds_the_code_of_views_and_exports_without_polars():
    code = "import sys, tracemill.views.registry, tracemill.views.exports.registry; print('polars' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)
def test_an_export_names_its_input(export):
    assert export.view in VIEWS if export.view else export.tables and set(export.tables) <= set(TABLES)
    assert export.media_view is None or VIEWS[export.media_view].keeps_media
    assert export.on_release == "write again" or not (export.view or "messages" in export.tables)


@pytest.mark.parametrize("declaration", [*VIEWS.values(), *EXPORTS.values()], ids=lambda each: each.name)
def test_a_declaration_says_what_a_release_does(declaration):
    assert declaration.on_release in get_args(get_type_hints(type(declaration))["on_release"])


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_is_released_as_text_only_if_no_column_can_hold_tokens(name):
    """Redacting text would leave token ids as they are."""
    plain_lists = (JSON_LIST, pa.list_(pa.bool_()), pa.list_(pa.string()))
    may_hold_tokens = any(
        (pa.types.is_nested(field.type) or pa.types.is_binary(field.type)) and field.type not in plain_lists
        for field in schema_of(VIEW_ROWS[name])
        if field.name != "nodes"
    )
    assert may_hold_tokens == (name not in TEXT_VIEWS)


@pytest.mark.parametrize("stage", ["read", "views"])
def test_an_unmarked_option_is_in_every_key_with_the_file_that_it_names(stage, tmp_path):
    class More(Options, frozen=True):
        new: Annotated[str | None, Flag("Making rows", "FILE", "A new option.", path=True)] = None

    (file := tmp_path / "file").write_text("a")
    keys = [options_key(More(), stage), options_key(More(new=str(file)), stage)]
    file.write_text("b")
    assert keys[0] != keys[1] != options_key(More(new=str(file)), stage)
    assert options_key(More(workers=3), stage) == keys[0]


def test_help_shows_each_option_under_its_heading():
    for command, options in ((["build-dataset"], BUILD_OPTIONS), (["tracemill", "release"], declared(ReleaseOptions))):
        sections = {part.partition(":\n")[0]: part for part in run_here(*command, "--help").stdout.split("\n\n")}
        for option in options.values():
            assert f"  {option.spelling} " in sections[option.heading]
        assert list(sections)[-1] == "Advanced"


@pytest.mark.parametrize("name", get_command(app).commands)
def test_help_opens_with_three_examples_that_parse_and_has_whole_sentences(name):
    command = get_command(app).commands[name]
    heading, *examples = ask(name, "--help").stdout.split("\n\n")[2].splitlines()
    assert (heading.strip(), len(examples)) == ("Examples:", 3)
    for words in map(shlex.split, examples):
        assert words[:2] == ["tracemill", name]
        command.make_context(name, words[2:])
    assert all(each.help[0].isupper() and each.help.endswith(".") for each in command.params)


@pytest.mark.parametrize(("key", "meant"), [("source", "sources"), ("output", "out")])
def test_a_misnamed_recipe_key_is_refused_with_the_right_one(key, meant, tmp_path):
    (tmp_path / "recipe.toml").write_text(f'{key} = "folder"')
    with pytest.raises(tracemill.UsageError, match=f"unknown option '{key}'. Did you mean '{meant}'"):
        tracemill.build(config=tmp_path / "recipe.toml")


def test_the_commands_start_without_the_heavy_packages():
    code = "import sys, tracemill.cli; print([name for name in ('numpy', 'polars', 'pyarrow') if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize("name", [name for name, option in BUILD_OPTIONS.items() if option.flag.path])
def test_a_path_is_relative_to_its_recipe(name, tmp_path):
    (tmp_path / "recipe.toml").write_text(f'{name} = "file"')
    assert read_recipe(tmp_path / "recipe.toml")[name] in (str(tmp_path / "file"), [str(tmp_path / "file")])


@pytest.mark.parametrize("reason", FILTERS)
def test_a_filter_is_named_by_its_flag_and_is_off_by_default(reason, tmp_path):
    assert reason in {option.spelling for option in BUILD_OPTIONS.values()}
    out = build(write_jsonl(tmp_path / "log.jsonl", [episode("a")]), tmp_path / "out")
    assert manifest(out)["views"]["sft"]["traces_left_out"] == {}


def test_a_release_respects_every_reason_that_names_an_option():
    flags = {option.spelling for option in BUILD_OPTIONS.values()}
    assert {reason for reason in Reason if reason.value in flags} - {Reason.MASK} == BY_OPTION


def test_a_type_checker_finds_misspelt_names(tmp_path):
    needs_module("mypy")
    lines = [
        "import pathlib, tracemill",
        "tracemill.build('a', 'b', views=['sft'], min_reward=1, split='a=1', rewards=pathlib.Path()).manifest['views']",
        "tracemill.release.release('a', 'b', license='mit', redact='Acme')",
        "tracemill.build('a', 'b', min_rewrad=1)",
        "tracemill.biuld",
        "tracemill.release.release('a', 'b', licence='mit')",
        "tracemill.open('a').manifest['veiws']",
    ]
    (tmp_path / "use.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "use.py"]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert [int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line] == [4, 5, 6, 7], report


def test_traces_and_ideas_meet_one_reward_threshold(tmp_path):
    def kept(least):
        out = build(SAMPLES / "arbor", tmp_path / "ideas", views="ideation", min_reward=least)
        return [row["reward"] for row in view(out, "ideation") if row["reward"] is not None]

    best = max(kept(-1e9))
    assert set(kept(best + abs(best) * 1e-15)) == {best}
    log = write_jsonl(tmp_path / "log.jsonl", [episode("a", reward=0.1 + 0.7)])
    assert len(view(build(log, tmp_path / "traces", min_reward=0.8), "sft")) == 1
