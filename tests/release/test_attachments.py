"""Attachments are searched if they are text, and else left out with the replies behind them."""

import base64
import io
import json
import random
import re

import pyarrow.parquet as pq
import pytest
from conversations import built, chat, say
from PIL import Image, PngImagePlugin
from support import build, episode, jsonl, manifest, node, table, view, write_jsonl

import tracemill
from tracemill.folder.schema.arrow import to_table
from tracemill.folder.schema.views import Sft
from tracemill.options.release import PUBLISHABLE_TABLES
from tracemill.release.redaction.attachments import REMOVED, FullRedactor, is_bare_image, pixels_only
from tracemill.release.redaction.policy import Policy
from tracemill.release.rewrite.behind_attachments import rows_before_attachments

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PASSWORD = "q7Lm2Vx9Tb4Kc8Zr"
OWNER = "Camera Owner"


def b64(data):
    return base64.b64encode(data).decode()


def picture(form, orientation=1, **settings):
    """Noise, with its owner in each place that the format has for one."""
    image = Image.frombytes("RGB", (24, 16), random.Random(0).randbytes(24 * 16 * 3))
    exif, notes = Image.Exif(), PngImagePlugin.PngInfo()
    exif.update({315: OWNER, 274: orientation})
    notes.add_text("Author", OWNER)
    image.save(file := io.BytesIO(), form, exif=exif, pnginfo=notes, comment=OWNER, xmp=OWNER.encode(), **settings)
    return file.getvalue() + OWNER.encode()


def image_part(data, kind="png"):
    return {"type": "image_url", "image_url": {"url": f"data:image/{kind};base64,{b64(data)}"}}


def asking(*parts):
    return say("user", [{"type": "text", "text": "Look."}, *parts])


def released(out, **options):
    public = out.with_name("public")
    outcome = tracemill.release.release(out, public, license="mit", tables=PUBLISHABLE_TABLES, workers=1, **options)
    assert tracemill.open(public).verify() == []
    files = [path for path in public.rglob("*") if path.is_file()]
    texts = [repr(pq.read_table(p).to_pylist()) if p.suffix == ".parquet" else p.read_text() for p in files]
    return public, "\n".join(texts), " ".join(outcome.warnings)


def shapes(data, media_type):
    """The ways in which providers and logs attach a file."""
    url = f"data:{media_type};base64,{b64(data)}"
    return [
        {"type": "document", "source": {"type": "base64", "media_type": media_type, "data": b64(data)}},
        {"type": "file", "file": {"filename": "a", "file_data": url}},
        {"type": "input_file", "file_data": b64(data)},
        {"type": "input_audio", "input_audio": {"data": b64(data), "format": "wav"}},
        {"inlineData": {"mimeType": media_type, "data": base64.urlsafe_b64encode(data).decode()}},
        {"document": {"format": "txt", "source": {"bytes": b64(data)}}},
        {"type": "resource", "resource": {"mimeType": media_type, "blob": b64(data)}},
        {"name": "a", "encoding": "base64", "content": base64.encodebytes(data).decode()},
        {"type": "text", "text": f"see ![it]({url}) here"},
        {"result": json.dumps({"file": {"base64": b64(data)}})},
    ]


@pytest.fixture(scope="module")
def redactor():
    return FullRedactor(Policy(b"k" * 16, frozenset(["secret"])))


def test_binary_data_goes_in_every_shape_and_the_rest_keeps_its_bytes(redactor):
    data = b"\x00" + random.Random(1).randbytes(90)
    for shape in shapes(data, "application/octet-stream"):
        text = json.dumps({"before": 0.70, "part": shape, "after": "é"}, indent=1)
        start, end = (new := redactor.redact_one(text)).split(REMOVED)
        assert text.startswith(start) and text.endswith(end) and b64(data)[4:12] not in new


def test_text_is_searched_in_every_shape(redactor):
    for shape in shapes(f"MODE=fast\nDB_PASSWORD={PASSWORD}\n".encode(), "text/plain"):
        new = redactor.redact_one(json.dumps(shape))
        payload = re.search(r"TU9ERT1[\w+/]*=*", new)[0]
        assert re.fullmatch(r"MODE=fast\nDB_PASSWORD=\[SECRET_\w+\]\n", base64.b64decode(payload).decode())
        assert redactor.redact([new]) == {}
    assert redactor.redact(map(json.dumps, shapes(b"Nothing to hide in here.", "text/plain"))) == {}


def test_an_image_that_a_tool_printed_goes_with_all_its_lines(redactor):
    printed = base64.encodebytes(picture("PNG")).decode()
    assert redactor.redact_one(f"$ base64 a.png\n{printed}Done with it") == f"$ base64 a.png\n{REMOVED}\nDone with it"


@pytest.mark.parametrize("form", ["PNG", "JPEG", "BMP", "TIFF", "AVIF"])
def test_an_image_that_nothing_announces_goes_in_every_spelling(redactor, form):
    data = picture(form)
    lines = base64.encodebytes(data).decode().strip()
    for spelled in (
        b64(data),
        base64.urlsafe_b64encode(data).decode(),
        b64(data).replace("/", r"\/"),
        repr(lines)[1:-1],
    ):
        text = f"Result: {{'shot': '{spelled}'}} Done"
        for wrap in (str, lambda text: json.dumps({"extra": text})):
            assert redactor.redact_one(wrap(text)) == wrap(text.replace(spelled, REMOVED))


@pytest.mark.parametrize(
    "text",
    [
        "img.src = `data:image/png;base64,${bytes}`",
        '{"type": "file", "data": "hello"}',
        '{"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}',
        '{"mimeType": "text/plain", "content": "Hello"}',
        '{"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Supercalifragilistic"}}',
        '{"data": "3f786850e387550fdab836ed7e6dc881de23001b", "bytes": "1024"}',
    ],
)
def test_text_that_only_looks_like_an_attachment_stays(redactor, text):
    assert redactor.redact_one(text) == text


@pytest.mark.parametrize(
    ("form", "settings"), [("JPEG", {}), ("JPEG", {"progressive": True}), ("PNG", {}), ("WEBP", {}), ("GIF", {})]
)
def test_an_image_keeps_its_pixels_and_nothing_else(form, settings):
    media_type, bare = pixels_only(logged := picture(form, **settings))
    before, after = (Image.open(io.BytesIO(data)) for data in (logged, bare))
    assert (
        after.convert("RGB").tobytes() == before.convert("RGB").tobytes() and after.get_format_mimetype() == media_type
    )
    assert OWNER.encode() not in bare and is_bare_image(bare) and not is_bare_image(logged)
    assert pixels_only(bare) == (media_type, bare) and pixels_only(logged[:60]) is None


def test_a_turned_photo_stays_upright():
    assert Image.open(io.BytesIO(pixels_only(picture("JPEG", orientation=6))[1])).size == (16, 24)


@pytest.fixture
def with_photo(tmp_path):
    photo = image_part(picture("JPEG"), "jpeg")
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": b64(b"%PDF-1.4")}}
    shown = node("user", "Look.", 1, message={"content": asking(photo)["content"]})
    logs = [
        episode("a", nodes=[node("user", "q"), node("assistant", "Before.", 0), shown, node("assistant", "SEEN", 2)]),
        episode("b", nodes=[shown | {"parent": None}, node("assistant", "SEEN", 0)]),
    ]
    write_jsonl(tmp_path / "logs/traces.jsonl", logs)
    write_jsonl(tmp_path / "logs/chat.jsonl", [chat(asking(pdf), "SKIMMED")])
    views = ["sft", "chat", "rl", "kto", "prompts"]
    return build(
        tmp_path / "logs", tmp_path / "out", workers=1, views=views, exports=["openai", "traces", "tokens", "chat"]
    )


def test_no_image_is_published_nor_a_reply_behind_one(with_photo):
    public, text, said = released(with_photo, no_redact="tokens")
    assert [piece for piece in ("/9j/", "JVBER", "SEEN", "SKIMMED") if piece in text] == [] and view(public, "rl") == []
    (row,) = view(public, "chat")
    assert ([m["content"] for m in row["messages"]], row["trained"]) == (["q", "Before."], [False, True])
    assert [m["content"] for m in table(public, "messages") if m["trace_id"] == "trace-a"] == ["q", "Before.", "Look."]
    assert "2 traces of chat, 1 row of chat" in said and "--keep-images publishes" in said
    assert manifest(public)["counts"]["traces_shortened"] == 3


@pytest.mark.parametrize("place", ["question", "text part", "tool result", "tool call", "reasoning"])
def test_replies_behind_an_image_that_a_text_spells_out_are_left_out(tmp_path, place):
    text = f"![it](data:image/png;base64,{b64(picture('PNG'))})"

    def calling(arguments):
        function = {"name": "run", "arguments": json.dumps({"text": arguments})}
        return {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": "c", "type": "function", "function": function}],
        }

    def result(content):
        return {"role": "tool", "tool_call_id": "c", "content": content}

    middle = {
        "question": [say("user", text)],
        "text part": [asking({"type": "text", "text": text})],
        "tool result": [say("user", "more"), calling("cat"), result(text)],
        "tool call": [say("user", "more"), calling(text), result("ok")],
        "reasoning": [say("user", "more"), calling("cat") | {"reasoning_content": text}, result("ok")],
    }[place]
    log = {"messages": [say("user", "q"), say("assistant", "Before."), *middle, say("assistant", "SEEN")]}
    out = built(tmp_path, [log], views=["sft", "chat"], exports=["openai", "traces"])
    assert "SEEN" in repr(view(out, "chat"))
    public, published, _ = released(out)
    assert "SEEN" not in published and "iVBOR" not in published and "Before." in repr(view(public, "chat"))


def test_an_image_with_something_after_its_end_is_not_bare():
    for form in ("PNG", "JPEG"):
        assert not is_bare_image(pixels_only(picture(form))[1] + PASSWORD.encode())


def test_a_row_of_an_older_sft_view_ends_before_its_image(redactor):
    def row(prompt, completion):
        texts = ([json.dumps(message) for message in messages] for messages in (prompt, completion))
        return "t", "r", None, 0, [1, 3], 9, *texts, None, False

    plain, shown, reply = (
        say("user", "q"),
        asking({"type": "image", "image": b64(picture("PNG"))}),
        say("assistant", "a"),
    )
    rows = [
        row([plain], [reply, plain, reply]),
        row([plain], [reply, shown, reply]),
        row([shown], [reply, plain, reply]),
    ]
    left = rows_before_attachments(to_table(Sft, rows).to_batches()[0], redactor)
    assert list(left) == [2, 1] and left[2] is None
    (early,) = left[1].to_pylist()
    assert (early["completion"], early["nodes"], early["num_tokens"]) == ([json.dumps(reply)], [1], None)


def test_pixels_are_published_on_request_and_the_card_says_so(with_photo):
    public, text, said = released(with_photo, keep_images=True, no_redact="tokens")
    assert {base64.b64decode(found) for found in re.findall(r"base64,([\w+/=]+)", text)} == {
        pixels_only(picture("JPEG"))[1]
    }
    assert len(view(public, "chat")) == len(view(public, "rl")) == len(jsonl(public / "exports/openai.jsonl")) == 2
    assert "SEEN" in text and "SKIMMED" not in text and "JVBER" not in text and "only images" in said
    assert "Nobody searched their pixels" in (public / "README.md").read_text()


def test_a_secret_in_an_attachment_also_goes_where_it_stands_bare(tmp_path):
    attached = shapes(f"DB_PASSWORD={PASSWORD}".encode(), "text/plain")[0]
    public, text, _ = released(built(tmp_path, [chat(asking(attached), f"It is {PASSWORD}.")], views="chat"))
    question, reply = view(public, "chat")[0]["messages"]
    placeholder = base64.b64decode(question["content"][1]["source"]["data"]).decode().removeprefix("DB_PASSWORD=")
    assert (
        reply["content"] == f"It is {placeholder}." and PASSWORD not in text and attached["source"]["data"] not in text
    )


def test_an_image_left_in_the_public_folder_must_be_bare(tmp_path):
    out = built(tmp_path, [chat("q", "a")])
    (logo := released(out)[0] / "logo.png").write_bytes(picture("PNG"))
    with pytest.raises(tracemill.TracemillError, match=r"cannot be searched: logo\.png"):
        tracemill.release.release(out, logo.parent, license="mit", keep_images=True, workers=1)
    logo.write_bytes(pixels_only(picture("PNG"))[1])
    tracemill.release.release(out, logo.parent, license="mit", keep_images=True, workers=1)
    assert logo.exists()


def test_images_count_when_redaction_lengthens_a_row(tmp_path):
    Image.new("RGB", (560, 560)).save(file := io.BytesIO(), "PNG")

    def asked(text):
        return {
            "messages": [asking(image_part(file.getvalue()), {"type": "text", "text": text}), say("assistant", "A")]
        }

    # The image takes 402 tokens, and each placeholder is several times as long as its address.
    logs = [asked(" ".join(f"{letter}@qz.de" for letter in "abcdefghijklmnopqrst")), asked("Short")]
    out = build(write_jsonl(tmp_path / "a.jsonl", logs), tmp_path / "out", views=["chat", "vision"], workers=1)
    limit = 402 + manifest(out)["views"]["chat"]["estimated_tokens"]["max"] + 10
    build(tmp_path / "a.jsonl", out, views=["chat", "vision"], max_tokens=limit, workers=1)
    public, _, _ = released(out, keep_images=True)
    for name in ("chat", "vision"):
        assert (len(view(out, name)), len(view(public, name))) == (2, 1)
