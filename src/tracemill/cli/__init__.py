"""The commands. Only this package prints or exits, and it imports the heavy modules only when it needs them."""

import typer

from tracemill.cli import build, diff, find, folder, release, show
from tracemill.cli import folder as report
from tracemill.cli.console import run_app
from tracemill.cli.flags import GroupedHelp


def _app() -> typer.Typer:
    return typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )


build_app = _app()
build_app.command(cls=GroupedHelp)(build.build)

app = _app()
_READING = show.show, find.list_traces, find.grep, diff.diff, folder.export, folder.verify, report.report
for command in (build.build, *_READING, release.release):
    app.command("list" if command is find.list_traces else None, cls=GroupedHelp)(command)


@app.callback(no_args_is_help=True)
def _main(version: build.VersionFlag = False) -> None:
    """Turn agent and RL logs into Parquet tables and training sets."""


def build_dataset() -> None:
    run_app(build_app)


def tracemill() -> None:
    run_app(app)
