"""The commands `build-dataset` and `tracemill`. Only this package prints or exits.

This file lists the commands, with the opening of each one's `--help`. flags.py makes flags from the declared options,
and console.py prints messages and tables. Commands import Arrow and Polars only when they run, to keep `--help` quick.
"""

from collections.abc import Callable

import typer

from tracemill.cli import build, diff, find, folder, release, show
from tracemill.cli.console import run_app
from tracemill.cli.flags import GroupedHelp, help_text


def _new_app() -> typer.Typer:
    return typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )


build_app, app = _new_app(), _new_app()


def _add_command(name: str, function: Callable[..., None], summary: str, *examples: str) -> None:
    """Adds a command to `tracemill`. Each example is what follows the command's name."""
    text = help_text(summary, *(f"tracemill {name} {example}" for example in examples))
    app.command(name, cls=GroupedHelp, help=text, short_help=summary)(function)


_BUILD_SUMMARY = "Build Parquet tables, training views and exports from agent and RL logs."
_BUILD_EXAMPLES = (
    "~/.claude/projects -o out",
    "logs -o out --min-reward 1 --max-tokens 16k --split train=0.9,test=0.1",
    "logs -o out --release public --license mit",
)
_BUILD_HELP = help_text(_BUILD_SUMMARY, *(f"build-dataset {example}" for example in _BUILD_EXAMPLES))
build_app.command(cls=GroupedHelp, help=_BUILD_HELP)(build.build)

_add_command("build", build.build, _BUILD_SUMMARY, *_BUILD_EXAMPLES)
_add_command(
    "view",
    folder.view,
    "Read, search and judge a dataset's conversations in a browser.",
    "out",
    "out --port 8000 --no-browser",
    "out --verdicts reviews/june.jsonl",
)
_add_command(
    "show",
    show.show,
    "Show a dataset's summary, or one conversation and what is trained in it.",
    "out",
    "out TRACE_ID --turns 4:10",
    "out TRACE_ID --view sft",
)
_add_command(
    "list",
    find.list_traces,
    "List traces, with their reward, length, signals and opening words.",
    "out",
    'out --where "failed_calls > 0"',
    "out --view sft --left-out",
)
_add_command(
    "grep",
    find.grep,
    "Search messages, and compare the rewards of the traces that match with the rest.",
    'out "skip(ped)? the test"',
    "out -i sorry --role assistant",
    'out -F "exit(0)" --where "reward > 0.5"',
)
_add_command(
    "diff",
    diff.diff,
    "Compare two builds, and count the traces that each view gained, lost or changed.",
    "old new",
    "old new --json",
    "s3://bucket/old new",
)
_add_command(
    "export",
    folder.export,
    "Write one export from a built folder.",
    "out openai -o train.jsonl",
    "out openai --split test -o test.jsonl",
    "out sft -o -",
)
_add_command(
    "verify",
    folder.verify,
    "Check a folder's checksums, schemas, row counts and keys.",
    "out",
    "public",
    "s3://bucket/out",
)
_add_command(
    "report",
    folder.report,
    "Write one HTML page of counts, plots and conversations, which works offline.",
    "out -o report.html",
    "public -o report.html",
    "s3://bucket/out -o -",
)
_add_command(
    "release",
    release.release,
    "Write a redacted copy of a built folder, ready to publish.",
    "out --dry-run",
    "out -o public --license mit",
    "out -o public --license mit --redact Acme --secrets-from .env",
)

_HELP = help_text(
    "Turn agent and RL logs into Parquet tables and training sets.",
    "tracemill build logs -o out",
    "tracemill list out",
    "tracemill release out -o public --license mit",
)


@app.callback(no_args_is_help=True, help=_HELP)
def _main(version: build.VersionFlag = False) -> None:
    """Gives `tracemill` its `--version` flag."""


def build_dataset() -> None:
    """Runs the command `build-dataset`."""
    run_app(build_app)


def tracemill() -> None:
    """Runs the command `tracemill`."""
    run_app(app)
