"""A released folder: what it holds, what it leaves out, and who can read it."""

import json
import random
import shutil
import string
import warnings

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import (
    SAMPLES,
    TEXT_EXPORTS,
    build,
    digest,
    episode,
    jsonl,
    manifest,
    needs_module,
    node,
    run_here,
    table,
    view,
    write_jsonl,
)

import tracemill
from tracemill.folder.verification import verify
from tracemill.options import TEXT_VIEWS
from tracemill.options.release import PUBLISHABLE_TABLES
from tracemill.release.rewrite import exports, packing

TOKEN = "ghp_" + "".join(random.Random(1).choices(string.ascii_letters + string.digits, k=36))
PASSWORD = "".join(random.Random(2).choices(string.ascii_letters + string.digits, k=14))
# Some samples have an image, and their tokenizer is not at hand.
AS_BUILT = {"keep_images": True, "no_redact": "tokens"}


def release(out, public, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        return tracemill.release.release(out, public, **{"license": "mit", **options})


def built(folder, *episodes, **options):
    return build(write_jsonl(folder / "logs/traces.jsonl", episodes), folder / "out", **options)


def everything_in(folder):
    """File names and all text, with token ids read as the bytes that they stand for."""
    found = []
    for path in (path for path in folder.rglob("*") if path.is_file()):
        rows = pq.read_table(path).to_pylist() if path.suffix == ".parquet" else [path.read_text(errors="replace")]
        if path.name in ("tokens.jsonl", "traces.jsonl"):
            rows += [
                each for line in jsonl(path) for t in line.get("traces", [{"nodes": [line]}]) for each in t["nodes"]
            ]
        ids = (row.get("input_ids") or row.get("token_ids") or [] for row in rows if isinstance(row, dict))
        found += [path.name, *map(str, rows), *("".join(map(chr, each)) for each in ids)]
    return "\n".join(found)


def test_no_field_of_any_view_table_or_export_keeps_a_secret(tmp_path):
    call = {"id": "c", "name": "login", "arguments": json.dumps({"password": PASSWORD, "rate": 0.7})}
    reply = node("assistant", f"Using {TOKEN}", 0, message={"reasoning_content": TOKEN, "tool_calls": [call]})
    leaky = episode(
        "leaky",
        nodes=[node("user", "Go"), reply],
        tools=[{"name": "login", "description": TOKEN, "parameters": {}}],
        info={TOKEN: "ann@corp.de", "work_dir": "/srv/private/run", "prompt_ids": list(TOKEN.encode()[:6])},
        task="t",
    )
    leaky["traces"][0]["task"]["data"] = {"answer": TOKEN}
    bare = episode("bare", "Go", f"It was {PASSWORD}.", reward=0, task="t")
    views = ["sft", "chat", "rl", "preference", "kto", "prompts"]
    out = built(tmp_path, leaky, bare, episode("clean"), views=views, exports=TEXT_EXPORTS)
    outcome = release(out, public := tmp_path / "public", tables=PUBLISHABLE_TABLES, no_redact="tokens")
    private = [TOKEN, PASSWORD, "ann@corp.de", "/srv/private", "logs/traces.jsonl"]
    assert [text for text in private if text in everything_in(out)] == private
    assert [text for text in [*private, str(tmp_path)] if text in everything_in(public)] == []
    assert verify(str(public)) == []
    assert all(
        entry["rows"] == manifest(out)["exports"][path]["rows"] for path, entry in manifest(public)["exports"].items()
    )
    assert all("[SECRET_" in str(pq.read_table(public / f"exports/{name}.parquet")) for name in ("verl", "verl-sft"))
    files = [pq.read_metadata(path) for path in public.rglob("*.parquet")]
    columns = [file.row_group(0).column(n) for file in files if file.num_rows for n in range(file.num_columns)]
    assert {name for column in columns for name in column.encodings} == {"PLAIN", "RLE", "RLE_DICTIONARY"}
    assert "0.700000" in everything_in(public / "data/sft")
    assert {row["trace_id"] for row in table(public, "messages") if row["token_ids"]} == {"trace-clean"}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["logs", "out", "public", "public.review.jsonl"]
    assert manifest(public)["counts"]["redactions"]["secret"]["values"] == 2
    review = tmp_path / "public.review.jsonl"
    assert len(jsonl(review)) == outcome.findings and review.stat().st_mode & 0o077 == 0
    assert TOKEN not in review.read_text() and PASSWORD not in review.read_text()
    assert {"kind": "secret", "column": "tools", "trace_id": "trace-leaky"} in [
        {key: finding.get(key) for key in ("kind", "column", "trace_id")} for finding in jsonl(review)
    ]


def test_rl_loses_exactly_the_branches_whose_text_changed(tmp_path):
    thought = node("assistant", "a", 0, message={"reasoning_content": TOKEN})
    forked = episode("forked", nodes=[node("user", "q"), thought, node("assistant", "b", 0)])
    tools = episode("tools", tools=[{"name": "t", "description": "ann@corp.de", "parameters": {}}])
    out = built(tmp_path, forked, tools, episode("clean"), no_reasoning=True)
    outcome = release(out, public := tmp_path / "public", no_redact="tokens")
    assert view(public, "rl") == [
        row for row in view(out, "rl") if (row["trace_id"], row["branch"]) in {("trace-forked", 1), ("trace-clean", 0)}
    ]
    entry = manifest(public)["views"]["rl"]
    assert (entry["traces_kept"], entry["rows"]) == (2, {"train": 2})
    assert list(entry["traces_left_out"].values()) == list(entry["rows_left_out"].values()) == [1]
    assert "the view rl lost 2 of its 4 rows (50%)" in outcome.warnings[0]


def test_tokens_whose_text_was_not_logged_are_not_published(tmp_path):
    call = {"tool_call_id": "call_0_1", "function_name": "bash_command", "arguments": {}}
    metrics = {"prompt_token_ids": [1], "completion_token_ids": list(TOKEN.encode())}
    steps = [
        {"source": "user", "message": "go"},
        {"source": "agent", "message": "A digest of the reply", "tool_calls": [call], "metrics": metrics},
    ]
    result = {"id": "a", "task_name": "t", "trial_name": "a", "task_checksum": "c"}
    write_jsonl(tmp_path / "logs/a/result.json", [result | {"verifier_result": {"rewards": {"reward": 1}}}])
    trajectory = {"schema_version": "ATIF-v1.7", "agent": {"name": "tester", "model_name": "m"}, "steps": steps}
    write_jsonl(tmp_path / "logs/a/agent/trajectory.json", [trajectory])
    out = build(tmp_path / "logs", tmp_path / "out", views=["rl"])
    release(out, public := tmp_path / "public", tables="messages", no_redact="tokens")
    assert TOKEN in everything_in(out / "data") and TOKEN not in everything_in(public)
    assert "cannot be checked" in next(iter(manifest(public)["views"]["rl"]["traces_left_out"]))
    assert manifest(public)["counts"]["traces_without_tokens"] == 1


def test_tokens_among_other_logged_fields_are_not_published(tmp_path):
    pieces = [TOKEN[at : at + 5] for at in range(0, len(TOKEN), 5)]
    scored = [{"bytes": list(piece.encode()), "logprob": -1.5, "token": piece} for piece in pieces]
    reply = {"role": "assistant", "content": TOKEN, "logprobs": {"content": scored}}
    record = {"tokens": pieces, "labels": [[-100, *TOKEN.encode()]], "shape": [2, 3], "trial_uri": "file:///srv/a"}
    log = write_jsonl(tmp_path / "chat.jsonl", [{"messages": [{"role": "user", "content": "Go"}, reply], **record}])
    out = build(log, tmp_path / "out", exports=["traces"])
    release(out, public := tmp_path / "public", tables=PUBLISHABLE_TABLES)
    private = [pieces[3], ",".join(map(str, pieces[3].encode())), "/srv/a"]
    assert [text for text in private if text in everything_in(out)] == private
    assert [text for text in private if text in everything_in(public)] == []
    assert json.loads(table(public, "traces")[0]["extra"])["shape"] == [2, 3]


def test_a_listed_string_in_the_name_of_a_split_stops_the_release(tmp_path):
    out = built(tmp_path, episode("a"), split="train=0.5,acme_eval=0.5")
    with pytest.raises(tracemill.TracemillError, match="the split acme_eval"):
        release(out, tmp_path / "public", redact=["Acme"])
    assert not (tmp_path / "public").exists()


def byte_tokenizer(folder, template):
    tokenizers, transformers = needs_module("tokenizers"), needs_module("transformers")
    model = tokenizers.Tokenizer(tokenizers.models.BPE({chr(code): code for code in range(128)}, []))
    model.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(tokenizer_object=model, chat_template=template).save_pretrained(folder)
    return folder


def test_sft_tokens_are_made_again_from_the_redacted_text(tmp_path):
    template = "{% for m in messages %}<{{m.role}}>{{m.content}};{% endfor %}{{'<assistant>' if add_generation_prompt}}"
    tokenizer = byte_tokenizer(tmp_path / "tokenizer", template)
    logs = [episode("leaky", f"Use {TOKEN}", "Mail ann@corp.de", "Why?", "So."), episode("clean")]
    out = built(tmp_path, *logs, views=["sft", "sft-tokens"], tokenizer=tokenizer)
    release(out, public := tmp_path / "public")
    (leaky, clean), text = view(public, "sft-tokens"), view(public, "sft")[0]
    messages = text["prompt"] + text["completion"]
    assert bytes(leaky["input_ids"]).decode() == "".join(f"<{m['role']}>{m['content']};" for m in messages)
    assert bytes(label for label in leaky["labels"] if label >= 0).decode() == f"{messages[1]['content']};So.;"
    assert (leaky["nodes"], leaky["reward"], leaky["num_tokens"]) == ([1, 3], 1, len(leaky["input_ids"]))
    assert clean == view(out, "sft-tokens")[1] and verify(str(public)) == []
    assert manifest(public)["options"]["tokenizer"] == "tokenizer"
    with pytest.raises(tracemill.TracemillError, match="does not give the tokens of the build"):
        release(out, public, tokenizer=byte_tokenizer(tmp_path / "other", "!" + template))


def test_exports_of_tokens_are_written_from_the_redacted_rows(tmp_path):
    tokenizer = byte_tokenizer(tmp_path / "tokenizer", "{% for m in messages %}{{m.content}};{% endfor %}")
    exports = ["llamafactory", "verl-tokens"]
    out = built(tmp_path, episode("a", f"Use {TOKEN}", "Done"), exports=exports, tokenizer=tokenizer, workers=1)
    release(out, public := tmp_path / "public", workers=1, dry_run=True)
    release(out, public, workers=1)
    (row,) = view(public, "sft-tokens")
    assert row["input_ids"] != view(out, "sft-tokens")[0]["input_ids"] and verify(str(public)) == []
    stream = pa.ipc.open_stream(public / "exports/llamafactory/train/tokens.arrow").read_all()
    assert stream.to_pylist() == [{name: row[name] for name in ("input_ids", "attention_mask", "labels")}]
    assert pq.read_table(public / "exports/verl-tokens.parquet").to_pylist() == [
        {"input_ids": row["input_ids"], "loss_mask": [label != -100 for label in row["labels"]]}
    ]
    assert (public / "exports/verl_dataset.py").read_text() == (out / "exports/verl_dataset.py").read_text()


def test_a_release_of_sft_tokens_alone_reports_its_findings(tmp_path):
    tokenizer = byte_tokenizer(tmp_path / "tokenizer", "{% for m in messages %}{{m.content}};{% endfor %}")
    out = built(tmp_path, episode("clean"), episode("a", f"Use {TOKEN}", "ok"), views="sft-tokens", tokenizer=tokenizer)
    outcome = release(out, tmp_path / "public")
    assert outcome.manifest["counts"]["redactions"]["secret"] == {"values": 1, "places": 1}
    (finding,) = jsonl(tmp_path / "public.review.jsonl")
    assert [finding[key] for key in ("row", "column", "trace_id", "outcome")] == [1, "input_ids", "trace-a", "redacted"]


def test_sft_tokens_hold_no_reply_behind_an_image_in_a_text(tmp_path):
    tokenizer = byte_tokenizer(tmp_path / "tokenizer", "{% for m in messages %}{{m.content}};{% endfor %}")
    shown = episode("shown", "See data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAAB", "It is Ann.")
    out = built(tmp_path, episode("clean"), shown, views="sft-tokens", tokenizer=tokenizer, workers=1)
    entry = release(out, tmp_path / "public", workers=1).manifest["views"]["sft-tokens"]
    assert [row["trace_id"] for row in view(tmp_path / "public", "sft-tokens")] == ["trace-clean"]
    assert entry["traces_left_out"] == {"a reply follows an image or another binary attachment": 1}


def test_recorded_ids_are_published_only_once_they_were_decoded_and_searched(tmp_path):
    def spelling(role, logged, text, parent=None, **message):
        return node(role, text, parent, message={"content": logged, **message})

    asked, call = node("user", "q"), {"id": "c", "name": "search", "arguments": "{}"}
    logs = {
        "clean": [asked, spelling("assistant", "4", " 4<|end|>\n", 0)],
        "call": [asked, spelling("assistant", None, '<call>{"name": "search"}</call>', 0, tool_calls=[call])],
        "hidden": [spelling("user", "q", f"KEY={TOKEN} q"), node("assistant", "a", 0)],
        "forked": [asked, spelling("assistant", "The answer is four.", f"{TOKEN} The answer is four.", 0)],
        "other": [asked, spelling("assistant", "The answer is four.", "Uif botxfs jt gpvs/", 0)],
        "by-chance": [asked, spelling("assistant", "4", "zq4xv kkw", 0)],
        "unknown-id": [node("user", "é"), node("assistant", "a", 0)],
    }
    logs["forked"].append(node("assistant", "b", 0))
    episodes = [episode(name, nodes=nodes) for name, nodes in logs.items()]
    episodes[0]["traces"][0]["task"]["data"] = {"prompt_token_ids": [901, 902], "numbers": list(range(9))}
    out, public = built(tmp_path, *episodes, views=["rl", "prompts"], exports=["traces"]), tmp_path / "public"

    def published(**options):
        outcome = release(out, public, tables="messages", workers=1, **options)
        rows = [(row["trace_id"].removeprefix("trace-"), row["branch"]) for row in view(public, "rl")]
        with_ids = {row["trace_id"].removeprefix("trace-") for row in table(public, "messages") if row["token_ids"]}
        return rows, with_ids, " ".join(outcome.warnings)

    rows, with_ids, said = published()
    assert (rows, with_ids) == ([], set()) and TOKEN not in everything_in(public)
    assert "7 traces of rl" in said and "--tokenizer" in said and "--no-redact tokens" in said
    assert json.loads(view(public, "prompts")[0]["task"]) == {"prompt_token_ids": [], "numbers": list(range(9))}
    rows, with_ids, said = published(tokenizer=byte_tokenizer(tmp_path / "tokenizer", None))
    assert (rows, with_ids) == ([("clean", 0), ("call", 0), ("forked", 1)], {"clean", "call"})
    assert "does not decode them to the logged reply: 3 traces of rl" in said and TOKEN not in everything_in(public)
    places = {(f["trace_id"], f["row"]) for f in jsonl(tmp_path / "public.review.jsonl") if f["column"] == "token_ids"}
    assert places == {("trace-hidden", 5), ("trace-forked", 7)}
    assert len(published(no_redact="tokens")[0]) == 8 and "Nobody decoded them" in (public / "README.md").read_text()


@pytest.mark.parametrize(
    ("overflow", "as_tokens", "as_text"),
    [("drop", [], []), ("cut", [[1, 3]], [[1, 3]]), ("window", [[1, 3], [5]], [[1, 3]])],
)
def test_a_row_that_placeholders_take_past_the_limit_is_fitted_again(tmp_path, overflow, as_tokens, as_text):
    template = "{% for m in messages %}{{m.content}};{% endfor %}"
    options = {"tokenizer": byte_tokenizer(tmp_path / "tokenizer", template), "max_tokens": 70, "overflow": overflow}
    logs = episode("long", "Go", "ok", "Acme?", "Acme!", "Acme?", "Done."), episode("short", "Acme", "Yes")
    out = built(tmp_path, *logs, views=["sft", "sft-tokens"], workers=1, **options)
    assert [row["nodes"] for row in view(out, "sft-tokens")] == [[1, 3, 5], [1]]
    entries = release(out, public := tmp_path / "public", redact="Acme", workers=1).manifest["views"]
    for name, expected in (("sft-tokens", as_tokens), ("sft", as_text)):
        assert [row["nodes"] for row in view(public, name)] == [*expected, [1]]
        lost = entries[name]["traces_left_out"] | entries[name]["rows_left_out"]
        assert lost == ({} if [5] in expected else {"redaction made it longer than --max-tokens": 1})
    assert max(len(row["input_ids"]) for row in view(public, "sft-tokens")) <= 70


def test_ideas_are_redacted_in_the_trajectory_and_in_the_names_of_lessons(tmp_path):
    shutil.copytree(SAMPLES / "arbor/a_maximize_chat", tmp_path / "logs/session")
    out = build(tmp_path / "logs", tmp_path / "out", views=["skills", "ideation"])
    words = ["classifier", table(out, "ideas")[0]["hypothesis"][:12].lower()]
    assert all(word in everything_in(out / "exports").lower() for word in words)
    release(out, public := tmp_path / "public", redact=words, tables="ideas")
    assert not any(word in everything_in(public).lower() for word in words)
    assert len(jsonl(public / "exports/trajectory.jsonl")) == len(jsonl(out / "exports/trajectory.jsonl"))


def test_shards_are_joined_and_the_bytes_repeat(tmp_path, monkeypatch):
    logs = [episode(str(n), f"{n} ann{n}@corp.de " + "word " * 60, "a") for n in range(12)]
    out = built(tmp_path, *logs, part_mb=0.008, workers=1, split="train=0.5,test=0.5")
    assert len(list(out.glob("data/sft/*"))) > 4
    for name in ("one", "two"):
        release(out, tmp_path / name, name="same")
    assert digest(tmp_path / "one") == digest(tmp_path / "two") and manifest(tmp_path / "one") == manifest(
        tmp_path / "two"
    )
    files = list(tmp_path.glob("one/data/sft/*"))
    assert len(files) == 2 and pq.read_metadata(files[0]).row_group(0).column(0).has_offset_index
    monkeypatch.setattr(packing, "FILE_BYTES", 3000)
    release(out, small := tmp_path / "small", tables=["traces", "messages", "calls"])
    assert len(list(small.glob("tables/messages/*"))) > 1 and verify(str(small)) == []
    assert view(small, "sft") == view(tmp_path / "one", "sft")


def test_what_the_second_scan_finds_stops_the_release(tmp_path, monkeypatch):
    out = built(tmp_path, episode("a"), exports=["sft"])
    release(out, public := tmp_path / "public")
    before = digest(public)
    monkeypatch.setattr(exports, "_redact_file", _leaky_export)
    with pytest.raises(tracemill.TracemillError, match="second scan still found something in exports/"):
        release(out, public, workers=1)
    assert digest(public) == before and not list(tmp_path.glob(".*"))
    assert jsonl(tmp_path / "public.review.jsonl")[0]["outcome"] == "found by the second scan"


def test_the_second_scan_finds_a_cell_that_was_written_unredacted(tmp_path, monkeypatch):
    out = built(tmp_path, episode("a", "clean", "text"), episode("b", f"use {TOKEN}", "ok"))
    monkeypatch.setattr("tracemill.release.rewrite.columns._changed", lambda array, change: array)
    with pytest.raises(tracemill.TracemillError, match="second scan still found something in data/sft"):
        release(out, tmp_path / "public", workers=1)
    assert not (tmp_path / "public").exists()


def _leaky_export(store, path, *_):
    return exports.Ledger(store).result({path: store.put_bytes(TOKEN.encode())})


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    needs_module("kingfisher_sdk")
    folder = tmp_path_factory.mktemp("samples")
    out = build(SAMPLES, folder / "out", views=[*TEXT_VIEWS, "rl"], exports=["tokens", "openai", "sft"])
    release(out, folder / "public", tables=PUBLISHABLE_TABLES, key_file=folder / "key", **AS_BUILT)
    return out, folder / "public"


def test_a_build_with_nothing_to_redact_is_released_unchanged(samples):
    out, public = samples
    for built_entry, entry in zip(manifest(out)["views"].values(), manifest(public)["views"].values(), strict=True):
        assert entry == built_entry | {"sources": {"all": built_entry["sources"]["data-samples"]}}
    for name in manifest(out)["views"]:
        assert repr(view(public, name)) == repr(view(out, name))
    changed = {path for path, checksum in digest(out).items() if digest(public).get(path) != checksum}
    assert {path for path in changed if path.startswith("exports/")} == {"exports/walltime_summary.csv"}
    assert "seed-42" not in everything_in(public)


def test_the_other_commands_read_a_release(samples):
    _, public = samples
    first = tracemill.open(public).traces.collect()["trace_id"][0]
    assert f"trace {first}" in run_here("tracemill", "show", public, first).stdout
    assert (
        run_here("tracemill", "export", public, "openai", "-o", "-").stdout
        == (public / "exports/openai.jsonl").read_text()
    )


def test_datasets_loads_a_release(samples, tmp_path):
    _, public = samples
    loaded = needs_module("datasets").load_dataset(str(public), "sft", split="train", cache_dir=str(tmp_path))
    assert list(loaded["prompt"]) == [row["prompt"] for row in view(public, "sft")]


def test_mlcroissant_validates_and_reads_every_record_set(samples):
    _, public = samples
    dataset = needs_module("mlcroissant").Dataset(jsonld=public / "croissant.json")
    stated = {f"{name}-train": entry["rows"]["train"] for name, entry in manifest(public)["views"].items()}
    stated |= manifest(public)["tables"]
    assert {each.id: len(list(dataset.records(each.id))) for each in dataset.metadata.record_sets} == stated
