"""Fits rows to `--max-tokens` again, since a placeholder or a stand-in can be longer than what it replaces."""

from base64 import b64encode
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from tracemill.folder.media import Media
from tracemill.folder.schema.arrow import Nesting
from tracemill.folder.schema.columns import JSON_LIST
from tracemill.model.conversation import Conversation
from tracemill.options import Options
from tracemill.reading.tokenizer import load_tokenizer
from tracemill.release.rewrite.behind_attachments import ending_before
from tracemill.views.edits.grounding import Quotes
from tracemill.views.edits.overflow import Fitter
from tracemill.views.images import ImageRuler, Images
from tracemill.views.tokens.ruler import Ruler
from tracemill.views.trainer_json import message_json


def fitting_pieces(conversation: Conversation, options: Options) -> Iterator[Conversation]:
    """Yields what the build's `--overflow` makes of a conversation that is too long."""
    if options.overflow == "drop" or options.max_tokens is None:
        return
    fitter = Fitter(conversation, list(map(message_json, conversation.messages)), _ruler(options), options.max_tokens)
    # A user's toolset is not at hand, and without it a window could lose the line that an edit quotes.
    if options.overflow == "cut" or options.toolset not in (None, "basic"):
        yield conversation.start(fitter.room)
        return
    for places, replies in fitter.windows(Quotes(conversation, None)):
        yield replace(conversation.select(places), trained=frozenset(conversation.path[at] for at in replies))


def overlong_rows(
    built: pa.RecordBatch, redacted: pa.RecordBatch, options: Options
) -> dict[int, pa.RecordBatch | None]:
    """Returns what is left of each row of a text view that redaction made too long: its earlier replies, or None."""
    if options.max_tokens is None or not (changed := _changed_rows(built, redacted)):
        return {}
    # Rows hold their images themselves.
    images = Images(Media(), options.tokenizer)
    ruler, left = ImageRuler(_ruler(options).tokenizer, images), dict[int, pa.RecordBatch | None]()
    replies = "messages" if "messages" in redacted.schema.names else "completion"
    for at in changed:
        row: pa.RecordBatch | None = redacted.slice(at, 1)
        while row is not None and _length(row, ruler) + _picture_tokens(row, images) > options.max_tokens:
            can_cut = options.overflow != "drop" and replies in row.schema.names
            left[at] = row = ending_before(row, replies, len(row[replies][0]) - 1) if can_cut else None
    return left


def _ruler(options: Options) -> Ruler:
    return Ruler(load_tokenizer(options) if options.tokenizer else None)


def _changed_rows(built: pa.RecordBatch, redacted: pa.RecordBatch) -> list[int]:
    """Returns the rows in which redaction changed a message or a tool."""
    changed = np.zeros(len(built), np.bool_)
    for name in (field.name for field in built.schema if field.type == JSON_LIST):
        differs = pc.not_equal(built[name].flatten().storage, redacted[name].flatten().storage)
        changed[Nesting.of(built[name]).owner[differs.to_numpy(zero_copy_only=False)]] = True
    return list(np.flatnonzero(changed).tolist())


def _picture_tokens(row: pa.RecordBatch, images: Images) -> int:
    """Counts the tokens of the images that a row of `vision` holds beside its messages."""
    pictures = row["images"][0].as_py() if "images" in row.schema.names else ()
    return sum(images.tokens(f"data:;base64,{b64encode(picture['bytes']).decode()}") for picture in pictures)


def _length(row: pa.RecordBatch, ruler: Ruler) -> int:
    """Returns the length of a row. The two sides of a pair are separate sequences, so only the longer one counts."""
    texts = {field.name: row[field.name][0].as_py() or [] for field in row.schema if field.type == JSON_LIST}
    tools, prompt = texts.pop("tools", None), texts.pop("prompt", [])
    return max(ruler.length(prompt + side, tools) for side in texts.values() or [[]])
