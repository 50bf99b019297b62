"""Images go from logs into `tables/media`, and from there into the view `vision`, exports and releases."""

import base64
import hashlib
import io
import json
import os
import shutil
import struct
import subprocess
import sys
import zlib

import pyarrow.parquet as pq
import pytest
from PIL import Image
from support import ROOT, build, digest, jsonl, manifest, needs_module, run_here, table, view, write_jsonl

import tracemill
from tracemill.errors import TracemillError


def picture(shade, size=(28, 28), form="PNG", **settings):
    Image.new("L", size, shade).save(file := io.BytesIO(), form, **settings)
    return file.getvalue()


def image(source):
    url = source if isinstance(source, str) else f"data:image/png;base64,{base64.b64encode(source).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def asking(source, reply="Grey.", **fields):
    question = {"role": "user", "content": [{"type": "text", "text": "Colour?"}, image(source)]}
    return {"messages": [question, {"role": "assistant", "content": reply}], **fields}


def browsing(screenshots, task="Go."):
    turns = [{"role": "user", "content": task}]
    for n, data in enumerate(screenshots):
        call = {"id": f"c{n}", "type": "function", "function": {"name": "click", "arguments": json.dumps({"x": n})}}
        turns.append({"role": "assistant", "content": f"step {n}", "tool_calls": [call]})
        turns.append({"role": "tool", "tool_call_id": f"c{n}", "content": [image(data)]})
    return {"messages": [*turns, {"role": "assistant", "content": "done"}]}


def built(tmp_path, records, files=(), **options):
    write_jsonl(tmp_path / "logs/chats.jsonl", records)
    for name, data in dict(files).items():
        (tmp_path / "logs" / name).write_bytes(data)
    return build(tmp_path / "logs", tmp_path / "out", **{"workers": 1, "views": "vision"} | options)


def pictures(out):
    return [[each["bytes"] for each in row["images"]] for row in view(out, "vision")]


def warned(out):
    return "\n".join(manifest(out)["warnings"])


def every_byte(folder):
    """Returns all that a folder holds, with its Parquet files unpacked."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    return b"".join(
        repr(pq.read_table(f).to_pylist()).encode() if f.suffix == ".parquet" else f.read_bytes() for f in files
    )


A, B, C = map(picture, (10, 20, 30))


def test_an_attachment_is_stored_once_and_comes_back_as_logged(tmp_path):
    sound = {
        "type": "input_audio",
        "input_audio": {"data": base64.b64encode(bytes(range(99))).decode(), "format": "wav"},
    }
    records = [asking(A, "x" * 2000 + str(n)) for n in range(4)]
    records[-1]["messages"][0]["content"].append(sound)
    out = built(tmp_path, records, views="chat", exports=["openai", "traces"], part_mb=0.002)
    assert len(list((out / "tables/messages").iterdir())) > 1
    stored = [(row["media_type"], row["data"]) for row in table(out, "media")]
    assert stored == [("image/png", A), ("application/octet-stream", bytes(range(99)))]

    logged, dataset = [record["messages"] for record in records], tracemill.open(out)
    assert [list(dataset.conversation(row["trace_id"])) for row in table(out, "traces")] == logged
    assert [row["messages"] for row in view(out, "chat")] == logged
    assert [row["messages"][0] for row in jsonl(out / "exports/openai.jsonl")] == [turns[0] for turns in logged]
    assert (out / "exports/traces.jsonl").read_text().count(image(A)["image_url"]["url"]) == 4
    assert dataset.verify() == []

    # A shard takes along an image that lay in another.
    merged = build(out, tmp_path / "merged", views="chat", workers=1)
    assert table(merged, "media") == table(out, "media") and view(merged, "chat") == view(out, "chat")


def test_ids_go_by_the_bytes_and_are_those_of_version_1(tmp_path):
    out = built(tmp_path, [asking(A), asking("a.png"), asking("b.png")], {"a.png": A, "b.png": B})
    inline, same, other = [(row["content_id"], row["question_id"]) for row in table(out, "traces")]
    assert inline == same and set(same).isdisjoint(other)
    assert manifest(out)["image_files"] == {
        f"logs/{n}.png": hashlib.sha256(d).hexdigest() for n, d in zip("ab", (A, B), strict=True)
    }
    assert manifest(out)["unrecognised"] == []

    older = ROOT / "tests/stored/images-v1"
    again = build(older / "chats.jsonl", tmp_path / "again", workers=1)
    ids = [[row["content_id"] for row in table(folder, "traces")] for folder in (again, older / "built")]
    assert ids[0] == ids[1]


def test_hooks_get_the_image_itself(tmp_path):
    seen = []

    def look(conversation):
        seen.append(conversation["messages"][0]["content"][1])
        return 1.0

    def reword(conversation):
        look(conversation)
        conversation["messages"][0]["content"][0]["text"] = "Shade?"
        return conversation

    out = built(tmp_path, [asking("a.png")], {"a.png": A}, transform=reword, score={"looked": look})
    assert seen == [image(A)] * 2 and pictures(out) == [[A]]


def test_no_file_outside_the_sources_is_read_and_no_reply_behind_a_lost_image_trained(tmp_path):
    (outside := tmp_path / "outside.png").write_bytes(C)
    (tmp_path / "logs").mkdir()
    (tmp_path / "logs/link.png").symlink_to(outside)
    (tmp_path / "logs/up").symlink_to(tmp_path / "elsewhere", target_is_directory=True)
    (tmp_path / "elsewhere").mkdir()
    shutil.copy(outside, tmp_path / "elsewhere")
    os.mkfifo(tmp_path / "logs/pipe.png")
    names = ["../outside.png", str(outside), outside.as_uri(), "link.png", "up/outside.png", "pipe.png", "gone.png"]
    names += ["notes.png", "private.png", "data:image/png;base64,!!", f"media:image/png;sha256,{'0' * 64}"]
    records = [*map(asking, names), asking("https://example.com/a.png", "Linked.")]
    files = {"notes.png": b"a password", "private.png": B}
    out = built(tmp_path, records, files, views=["vision", "chat"], ignore="private.png")
    assert table(out, "media") == [] and view(out, "vision") == []
    assert all(row["incomplete"] for row in table(out, "messages") if row["sampled"])
    assert "../outside.png in logs/chats.jsonl: it lies outside the sources" in warned(out)
    # A trainer can follow a link itself.
    assert [row["messages"] for row in view(out, "chat")] == [records[-1]["messages"]]
    assert len(view(built(tmp_path, records, views="sft", strip="attachments"), "sft")) == len(records)


@pytest.mark.parametrize("source", ["logs", "logs/chats.jsonl"])
def test_a_rebuild_notices_an_image_that_changed_or_went(tmp_path, source):
    def rebuilt(**options):
        # A file that was just written is read again in any case.
        for path in (tmp_path / "logs").iterdir():
            os.utime(path, (1e9, 1e9))
        return pictures(build(tmp_path / source, tmp_path / "out", views="vision", workers=1, **options))

    write_jsonl(tmp_path / "logs/chats.jsonl", [asking("a.png")])
    assert rebuilt() == []
    for data in (A, B):
        (tmp_path / "logs/a.png").write_bytes(data)
        assert rebuilt() == [[data]]
    before = digest(tmp_path / "out")
    (tmp_path / "logs/a.png").unlink()
    with pytest.raises(TracemillError, match=r"(?s)a\.png.*--missing keep"):
        rebuilt()
    assert rebuilt(missing="keep") == rebuilt(missing="keep", fresh=True) == [[B]]
    assert digest(tmp_path / "out") == before
    assert rebuilt(missing="drop") == [] and table(tmp_path / "out", "media") == []


def test_the_images_of_a_deleted_log_are_kept_and_those_of_a_dropped_one_go(tmp_path):
    write_jsonl(tmp_path / "logs/old.jsonl", [asking(A)])
    out = built(tmp_path, [asking(B)])
    (tmp_path / "logs/old.jsonl").unlink()
    assert sorted(pictures(built(tmp_path, [asking(B)], missing="keep"))) == sorted([[A], [B]])
    assert [row["data"] for row in table(built(tmp_path, [asking(B)], missing="drop"), "media")] == [B]
    assert tracemill.open(out).verify() == []


def test_images_in_results_reach_trl_and_older_ones_leave_a_mark(tmp_path):
    datasets, utils = needs_module("datasets"), needs_module("trl.data_utils")
    out = built(tmp_path, [browsing([A, B, C])], max_images=2)
    assert pictures(out) == [[], [A], [A, B], [B, C]]
    rows = view(out, "vision")
    assert [row["edited"] for row in rows] == [False, False, False, True]
    assert [(m["role"], m["content"]) for m in rows[-1]["prompt"][2:6]] == [
        ("tool", "[image removed]"),
        ("assistant", "step 1"),
        ("tool", "[see the image below]"),
        ("user", [{"type": "image"}]),
    ]
    tracemill.save_view(tracemill.open(out).view("vision"), tmp_path / "saved.parquet")
    for place in ({"path": str(out)}, {"path": "parquet", "data_files": str(tmp_path / "saved.parquet")}):
        row = datasets.load_dataset(**place, split="train", cache_dir=str(tmp_path / "cache"))[-1]
        filled = utils.prepare_multimodal_messages(row["prompt"], row["images"])
        assert [p["image"].getpixel((0, 0)) for m in filled for p in m["content"] if "image" in p] == [20, 30]


def test_an_image_counts_toward_max_tokens(tmp_path):
    # By the estimate, each of these takes 10 x 10 + 2 tokens.
    shots = [picture(shade, (280, 280)) for shade in range(8)]
    dropped = pictures(built(tmp_path, [browsing(shots)], max_tokens=700, tools="none"))
    assert dropped == [shots[:n] for n in range(len(dropped))] and 2 < len(dropped) < 6
    windows = pictures(built(tmp_path, [browsing(shots)], max_tokens=700, tools="none", overflow="window"))
    assert [row[-1] for row in windows[1:]] == shots and max(map(len, windows)) < 6


def test_masks_apply_and_a_build_without_the_view_names_it(tmp_path):
    record = browsing([A, B])
    record["messages"][3]["tool_calls"][0]["function"]["arguments"] = "{broken"
    out = built(tmp_path, [record])
    assert [row["completion"][0]["content"] for row in view(out, "vision")] == ["step 0", "done"]
    assert "--view vision" not in (out / "summary.md").read_text()
    said = run_here("build-dataset", write_jsonl(tmp_path / "one.jsonl", [record]), "-o", tmp_path / "plain").stderr
    assert "--view vision" in said and "warning" not in said


def test_a_corrupt_or_oversized_image_is_refused_by_name(tmp_path):
    header = b"IHDR" + struct.pack(">II", 9000, 9000) + A[24:29]
    huge = A[:12] + header + struct.pack(">I", zlib.crc32(header)) + A[33:]
    files = {"cut.png": A[:-30], "huge.png": huge, "good.png": A, "heavy.png": A}
    built(tmp_path, list(map(asking, files)), files)
    os.truncate(tmp_path / "logs/heavy.png", 1 << 32)
    out = built(tmp_path, list(map(asking, files)))
    assert pictures(out) == [[A]]
    assert "cut.png in logs/chats.jsonl, line 1: it is corrupt" in warned(out)
    assert "huge.png in logs/chats.jsonl, line 2: it has more than 64,000,000 pixels" in warned(out)
    assert "heavy.png in logs/chats.jsonl: it is larger than 64 MiB" in warned(out)


def test_a_plain_build_needs_no_pillow(tmp_path):
    built(tmp_path, [asking("a.png"), browsing([B])], {"a.png": A})
    code = "import sys, tracemill; sys.modules['PIL'] = None; tracemill.build('logs', 'plain', workers=1)"
    subprocess.run([sys.executable, "-W", "ignore", "-c", code], cwd=tmp_path, check=True)
    assert len(table(tmp_path / "plain", "media")) == 2


@pytest.mark.parametrize("name", ["swift", "sharegpt"])
def test_an_export_has_its_images_beside_it_and_is_read_back(tmp_path, name):
    plain = {"messages": [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]}
    out = built(tmp_path, [plain, browsing([A, B]), asking(C), asking(A[:-30])], exports=name)
    assert "is refused, as it is corrupt" in warned(out)
    tracemill.open(out).export(name, tmp_path / "later/rows.jsonl")
    assert jsonl(tmp_path / "later/rows.jsonl") == jsonl(out / f"exports/{name}.jsonl")
    again = build(tmp_path / "later", tmp_path / "again", views="vision", workers=1)
    assert sorted(pictures(again)) == sorted([[], [], [A], [A, B], [C]])


def test_a_release_holds_only_the_bare_pixels_of_kept_traces_and_only_on_request(tmp_path):
    needs_module("kingfisher_sdk")
    (exif := Image.Exif())[315] = "Camera Owner"
    photo = picture(40, form="JPEG", exif=exif)
    records = [asking("a.jpg", reward=1), asking(C, reward=0), browsing([A, B] * 3) | {"reward": 1}]
    out = built(tmp_path, records, {"a.jpg": photo}, exports="swift", min_reward=1)

    def released(name, **options):
        settings = {"license": "mit", "key_file": tmp_path / "key", "tables": ["traces", "messages"], "workers": 1}
        tracemill.release.release(out, tmp_path / name, **settings, **options)
        assert tracemill.open(tmp_path / name).verify() == []
        return tmp_path / name

    closed, public = released("closed"), released("public", keep_images=True)
    assert pictures(closed) == [[]] and not (closed / "exports/images").exists()
    assert not any(sign in every_byte(closed) for sign in (b"iVBOR", b"/9j/", b"sha256,", b"step 1"))

    bare = {data for row in pictures(public) for data in row}
    assert {Image.open(io.BytesIO(data)).getpixel((0, 0)) for data in bare} == {10, 20, 40}
    assert {path.read_bytes() for path in (public / "exports/images").iterdir()} == bare
    assert all(
        (public / "exports" / path).exists() for row in jsonl(public / "exports/swift.jsonl") for path in row["images"]
    )
    assert not any(
        sign in every_byte(public) for sign in (b"Camera Owner", base64.b64encode(C), base64.b64encode(photo))
    )
    assert "Nobody searched their pixels" in (public / "README.md").read_text()


def test_a_folder_of_version_1_gives_its_images_on_every_route(tmp_path):
    needs_module("kingfisher_sdk")
    older = ROOT / "tests/stored/images-v1"
    logged = jsonl(older / "chats.jsonl")[0]["messages"]
    data = base64.b64decode(logged[0]["content"][1]["image_url"]["url"].partition(",")[2])
    dataset = tracemill.open(older / "built")
    assert dataset.manifest["format_version"] == 1 and dataset.media.collect().is_empty()
    assert list(dataset.conversation(table(older / "built", "traces")[0]["trace_id"])) == logged

    assert dataset.export("swift", tmp_path / "swift.jsonl") == 1
    assert [path.read_bytes() for path in (tmp_path / "images").iterdir()] == [data]
    upgraded = build(older / "built", tmp_path / "out", views="vision", workers=1)
    assert pictures(upgraded) == [[data]] == [[row["data"] for row in table(upgraded, "media")]]
    settings = {"license": "mit", "key_file": tmp_path / "key", "keep_images": True, "workers": 1}
    tracemill.release.release(older / "built", tmp_path / "public", **settings)
    assert view(tmp_path / "public", "chat")[0]["messages"] == logged


def test_with_a_processor_max_tokens_bounds_what_the_model_is_given(tmp_path):
    name, utils = "HuggingFaceTB/SmolVLM-256M-Instruct", needs_module("trl.data_utils")
    (row,) = view(built(tmp_path, [asking(A)]), "vision")
    processor, images = needs_module("transformers").AutoProcessor.from_pretrained(name), [Image.open(io.BytesIO(A))]
    text = processor.apply_chat_template(utils.prepare_multimodal_messages(row["prompt"] + row["completion"], images))
    length = len(processor(text=[text], images=[images])["input_ids"][0])
    assert length > 1000
    for limit, rows in ((length - 1, 0), (length + 8, 1)):
        assert len(view(built(tmp_path, [asking(A)], tokenizer=name, max_tokens=limit), "vision")) == rows
