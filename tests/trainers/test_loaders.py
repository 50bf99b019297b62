"""Our files in the trainers' own loaders. `make test-trainers` installs those and runs this.

Every text that must be trained starts with REPLY, and no other word in capitals may reach the loss.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conversations import answering, calling, conversation, tangled
from support import SAMPLES, build, episode, needs_module, table, unavailable, view, write_jsonl
from views.test_vision import image, picture

import tracemill

QUIET = {"AXOLOTL_DO_NOT_TRACK": "1", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
QUIET |= {"RAY_USAGE_STATS_ENABLED": "0", "USE_HF": "1", "WANDB_MODE": "disabled"}
SEARCH = {
    "name": "search",
    "description": "Look it up.",
    "parameters": {"type": "object", "properties": {"q": {"type": "string"}}},
}


def logs():
    loop = [
        ("system", "SYSTEM"),
        ("system", "MORE"),
        ("user", "USER"),
        ("assistant", "REPLY10", calling({"q": "REPLY11 é"})),
    ]
    loop += [("tool", "RESULT", answering()), ("assistant", "REPLY12"), ("user", "USER"), ("assistant", "REPLY13")]
    odd = [
        ("user", "USER"),
        ("user", "AGAIN"),
        ("assistant", "REPLY20", calling({"q": "REPLY21 <tool_call>"}, "REPLY22")),
    ]
    odd += [("tool", "RESULT", answering(0)), ("tool", "RESULT", answering(1)), ("assistant", "REPLY23")]
    masked_call = [("user", "USER"), ("assistant", "MASKED", calling({"q": "MASKED"}) | {"sampled": False})]
    masked_call += [("tool", "RESULT", answering()), ("assistant", "REPLY30")]
    (plain := episode("plain", "2+2?", "REPLY40"))["traces"][0]["task"]["data"] = {"answer": 4}
    return [
        plain,
        conversation("loop", *loop, tools=[SEARCH]),
        conversation("odd", *odd, tools=[{"name": "search"}]),
        conversation("masked-call", *masked_call, tools=[SEARCH]),
        tangled(),
        conversation(
            "thinks", ("user", "USER"), ("assistant", "REPLY50", calling({"q": "x"}, reasoning_content="REPLY51"))
        ),
    ]


# The replies of rows with no masked turn, and those of the others. Reasoning apart.
UNMASKED, BESIDE_MASKED = [10, 11, 12, 13, 20, 21, 22, 23, 40, 50], [1, 2, 4, 6, 7, 8, 30]


@pytest.fixture(scope="module")
def model(tmp_path_factory, tokenizer, trl_templates):
    """A tokenizer with Qwen2.5's template, and a configuration with no weights."""
    shutil.copytree(tokenizer, folder := tmp_path_factory.mktemp("model"), dirs_exist_ok=True)
    shutil.copy(trl_templates / "qwen2_5.jinja", folder / "chat_template.jinja")
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"]}))
    return folder


def run_in(name, *arguments, cwd):
    packages = Path(os.environ.get("TRACEMILL_TRAINERS", "missing"), name).absolute()
    if not packages.is_dir():
        unavailable(f"{name}, which `make test-trainers` installs")
    caches = dict.fromkeys(("HF_HOME", "HF_DATASETS_CACHE", "MODELSCOPE_CACHE"), str(cwd / "cache"))
    environment = os.environ | QUIET | caches | {"PYTHONPATH": str(packages)}
    done = subprocess.run([sys.executable, *arguments], env=environment, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.fixture
def loaded(tmp_path, model):
    def load(name, **options):
        write_jsonl(tmp_path / "logs/traces.jsonl", logs())
        # A malformed call, and a conversation without tools, are to reach the loaders as they are.
        out = build(tmp_path / "logs", tmp_path / "out", workers=1, mask="none", tools="none", **options)
        script = Path(__file__).with_name("loaders") / f"read_{name}.py"
        run_in(name, script, out, model, tmp_path / "result.json", cwd=tmp_path)
        return json.loads((tmp_path / "result.json").read_text())

    return load


def in_the_loss(rows):
    words = re.findall(r"[A-Z]{4,}\d*", " ".join(trained for _, trained in rows))
    assert all(word.startswith("REPLY") for word in words), words
    return sorted(int(word.removeprefix("REPLY")) for word in words)


def test_llamafactory(loaded, model, trl_templates, tmp_path):
    held_out = {
        "split": "test",
        "messages": [{"role": "user", "content": "?"}, {"role": "assistant", "content": "REPLY60"}],
    }
    write_jsonl(tmp_path / "logs/more.jsonl", [held_out])
    template = trl_templates / "qwen3_training.jinja"
    found = loaded("llamafactory", exports=["sharegpt", "llamafactory"], tokenizer=model, chat_template=template)
    assert in_the_loss(found["train"]) == sorted([*UNMASKED, *BESIDE_MASKED, 3, 5, 51])
    assert in_the_loss(found["test"]) == [60]
    assert in_the_loss(found["qwen3"]) == in_the_loss(found["default"]) == [*UNMASKED, 51]
    assert '{"name": "search", "arguments": {"q": "REPLY21 <tool_call>"}}' in found["qwen3"][2][1]
    call = '<tool_call>\n{"name": "search", "arguments": {"q": "x"}}\n</tool_call>'
    assert found["qwen3"][3][1] == f"<think>\nREPLY51\n</think>\n\nREPLY50\n{call}<|im_end|>\n"


def test_swift(loaded):
    rows = loaded("swift", exports="swift")["swift"]
    assert in_the_loss(rows) == sorted([*UNMASKED, *BESIDE_MASKED, 3, 5, 51]) and len(rows) == 7
    assert all(word in rows[1][0] for word in ("SYSTEM\n\nMORE", "Look it up.", "RESULT")) and "MASKED" in rows[3][0]


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory, tokenizer):
    """LLaVA's processor, which leaves the values of pixels as they are, and a configuration with no weights."""
    transformers, folder = needs_module("transformers"), tmp_path_factory.mktemp("vision")
    words = transformers.AutoTokenizer.from_pretrained(tokenizer)
    words.add_special_tokens({"extra_special_tokens": ["<image>"]})
    words.save_pretrained(folder)
    named = {"processor_class": "LlavaProcessor"}
    pixels = {"image_processor_type": "CLIPImageProcessor", "size": 28, "crop_size": 28, "do_rescale": False}
    files = {
        "config": {"model_type": "llava", "image_token_index": words.convert_tokens_to_ids("<image>")},
        "processor_config": named | {"patch_size": 14, "vision_feature_select_strategy": "full"},
        "preprocessor_config": named | pixels | {"do_normalize": False},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize(("name", "export"), [("llamafactory", "sharegpt"), ("swift", "swift")])
def test_images_reach_the_model_in_order(tmp_path, vision_model, name, export):
    first, second, third = (image(picture(shade)) for shade in (10, 20, 30))
    plain = [{"role": "user", "content": "USER"}, {"role": "assistant", "content": "REPLY1"}]
    call = {"id": "c", "type": "function", "function": {"name": "search", "arguments": "{}"}}
    seeing = [
        {"role": "user", "content": [first, {"type": "text", "text": "USER"}]},
        {"role": "assistant", "content": "REPLY2", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": [{"type": "text", "text": "RESULT"}, second]},
        {"role": "user", "content": [third]},
        {"role": "assistant", "content": "REPLY3"},
    ]
    logs = write_jsonl(tmp_path / "chats.jsonl", [{"messages": plain}, {"messages": seeing}])
    out, script = build(logs, tmp_path / "out", exports=export), Path(__file__).with_name("loaders") / f"see_{name}.py"
    run_in(name, script, out, vision_model, tmp_path / "result.json", cwd=tmp_path)
    found = json.loads((tmp_path / "result.json").read_text())
    assert found["pixels"] == [[10, 20, 30], []] and in_the_loss(found["rows"]) == [1, 2, 3]
    assert found["rows"][0][0].count("<image>") == 3 * 4 and "<image>" not in found["rows"][0][1]


def test_verl(loaded, model):
    found = loaded("verl", exports=["verl", "verl-sft", "verl-tokens"], tokenizer=model, no_reasoning=True)
    assert in_the_loss(found["tokens"]) == sorted([*UNMASKED, *BESIDE_MASKED])
    assert in_the_loss(found["sft"]) == [10, 11, 12, 13, 40, 50]
    text, trained = found["sft"][1]
    assert json.dumps(SEARCH) in text and '"arguments": {"q": "REPLY11 é"}}' in trained
    assert not any(word in text for text, _ in found["sft"] for word in ("null", "None"))
    assert len(found["prompts"]) == 5 and found["prompts"][0] == {
        "raw_prompt": [{"role": "user", "content": "2+2?"}],
        "data_source": "tracemill",
        "reward_model": {"style": "rule", "ground_truth": "4"},
        "index": 0,
    }


def test_axolotl(loaded, model):
    found = loaded("axolotl", exports="openai", views="sft-tokens", tokenizer=model, no_reasoning=True)
    assert in_the_loss(found["openai"]) == in_the_loss(found["sft-tokens"]) == sorted([*UNMASKED, *BESIDE_MASKED])
    assert len(found["openai"]) == len(found["sft-tokens"]) == 7
    assert json.dumps(SEARCH) in found["openai"][1][0] and not any("null" in text for text, _ in found["openai"])


def test_duckdb_1_1_reads_the_tokens_of_a_release(tmp_path, monkeypatch):
    needs_module("kingfisher_sdk")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    out = build(SAMPLES / "verifiers/train", tmp_path / "out", workers=1)
    settings = {"license": "mit", "tables": ["messages"], "no_redact": "tokens", "workers": 1}
    tracemill.release.release(out, public := tmp_path / "public", **settings)
    code = "import duckdb, json, sys; print(json.dumps([duckdb.sql(query).fetchall() for query in sys.argv[1:]]))"
    queries = "select input_ids, loss_mask, logprobs from 'data/rl/*.parquet'", "from 'tables/messages/*.parquet'"
    rl, messages = json.loads(run_in("duckdb", "-c", code, queries[0], f"select token_ids {queries[1]}", cwd=public))
    assert rl and rl == [[row["input_ids"], row["loss_mask"], row["logprobs"]] for row in view(public, "rl")]
    assert messages == [[row["token_ids"]] for row in table(public, "messages")]
