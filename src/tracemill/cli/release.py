"""`tracemill release`."""

from typing import Annotated

from tracemill.cli import release_flags as flags
from tracemill.cli.flags import switch, value
from tracemill.cli.folder import Folder
from tracemill.release.options import make_release_options


# fmt: off
def release(
    out: Folder,
    public: Annotated[str | None, value("--out -o", "PUBLIC", "The folder to write.")] = None,
    license: flags.License = None,
    name: flags.Name = None,
    tables: flags.Tables = None,
    redact: flags.Redact = None,
    redact_file: flags.RedactFile = None,
    allow: flags.Allow = None,
    no_redact: flags.NoRedact = None,
    review: flags.Review = None,
    key_file: flags.KeyFile = None,
    dry_run: Annotated[bool | None, switch("--dry-run", "Write only the review file.")] = None,
    tokenizer: Annotated[str | None, value("--tokenizer", "NAME_OR_FOLDER", "The build's tokenizer, if it has moved.")] = None,
    chat_template: Annotated[str | None, value("--chat-template", "FILE", "The build's template, if it has moved.")] = None,
    workers: Annotated[int | None, value("--workers", "N", "Default: the usable cores.")] = None,
    ray: Annotated[str | None, value("--ray", "ADDRESS", "Run the tasks on this existing Ray cluster.")] = None,
) -> None:
    # fmt: on
    """Write a redacted copy of a built folder, ready to publish."""
    given = {key: flag for key, flag in locals().items() if key not in ("out", "public")}
    flags.release_and_report(out, public, make_release_options(given))
