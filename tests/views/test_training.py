"""What TRL really trains on, with a tiny random model."""

import json
import os
import re
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from conversations import built, left_out, tangled
from support import ROOT, SAMPLES, SCRIPTS, build, needs_module


@pytest.fixture(scope="module")
def model(tmp_path_factory, tokenizer, trl_templates):
    """A folder with a model and a tokenizer that has Qwen3's template."""
    transformers, folder = needs_module("transformers"), tmp_path_factory.mktemp("model")
    shutil.copytree(tokenizer, folder, dirs_exist_ok=True)
    shutil.copy(trl_templates / "qwen3.jinja", folder / "chat_template.jinja")
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=260, **shape)).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", ["sft", "sft-tokens", "kto"])
def test_the_loss_covers_every_sampled_reply_once_and_nothing_else(tmp_path, model, name):
    trl, datasets = needs_module("trl"), needs_module("datasets")
    out = built(tmp_path, [tangled()], views=name, tokenizer=model)
    data = datasets.load_dataset(str(out), name, split="train", cache_dir=str(tmp_path / "cache"))
    settings = {"output_dir": str(tmp_path), "use_cpu": True, "bf16": False, "max_length": None, "report_to": "none"}
    if name == "kto":
        trainer = trl.KTOTrainer(str(model), args=trl.KTOConfig(**settings), train_dataset=data)
    else:
        config = trl.SFTConfig(assistant_only_loss=name == "sft", **settings)
        trainer = trl.SFTTrainer(str(model), args=config, train_dataset=data)
    trained = ""
    for batch in trainer.get_train_dataloader():
        mask = batch["completion_mask"].bool() if name == "kto" else batch["labels"] != -100
        trained += trainer.processing_class.decode(batch["input_ids"][mask])
    assert sorted(re.findall("[A-Z]{4,}[0-9]?", trained)) == [f"REPLY{n}" for n in range(1, 9)]
    assert '"p": 0.7}' in trained and trained.count("<|im_end|>") == 5


def test_the_commands_of_the_training_page_run(tmp_path, model, monkeypatch):
    page = (ROOT / "docs/training.md").read_text().replace("Qwen/Qwen3-0.6B", str(model))
    (tmp_path / "data-samples").symlink_to(SAMPLES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(needs_module("datasets").config, "HF_DATASETS_CACHE", tmp_path / "cache")
    names = {}
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", page, re.DOTALL):
        if language == "sh":
            subprocess.run(["sh", "-ec", code], check=True)
        else:
            exec(code, names)
            assert names["trainer"].state.global_step == 2
    assert (tmp_path / "trained/config.json").exists()


class Judge(BaseHTTPRequestHandler):
    """Answers as OpenAI's chat completions do, and dislikes an agent that gives up."""

    def do_POST(self):
        request = self.rfile.read(int(self.headers["content-length"]))
        self.server.requests.append(self.path)
        reply = {"role": "assistant", "content": "1" if b"no restock script" in request else "5"}
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"index": 0, "message": reply, "finish_reason": "stop"}]}).encode())


def test_the_curation_page_goes_from_sessions_to_a_step(tmp_path, model, monkeypatch):
    needs_module("openai")
    page = (ROOT / "docs/curation.md").read_text().replace("Qwen/Qwen3-0.6B", str(model))
    (tmp_path / "data-samples").symlink_to(SAMPLES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(needs_module("datasets").config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (_, look), (_, hooks), (_, recipe), (_, command), (_, train) = re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL)
    (tmp_path / "hooks.py").write_text(hooks)
    (tmp_path / "recipe.toml").write_text(recipe)
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name, value in {
            "OPENAI_BASE_URL": f"http://127.0.0.1:{server.server_port}/v1",
            "OPENAI_API_KEY": "x",
        }.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        subprocess.run(["sh", "-ec", look + command], check=True)
        build(None, tmp_path / "curated", config="recipe.toml", seed=1)
        server.shutdown()
    assert server.requests == ["/v1/chat/completions"] * 3
    assert left_out(tmp_path / "curated") == {"--transform": 1, "--where": 1}
    exec(train, names := {})
    trainer = names["trainer"]
    loss = "".join(
        trainer.processing_class.decode(b["input_ids"][b["labels"] != -100]) for b in trainer.get_train_dataloader()
    )
    assert trainer.state.global_step == 1 and loss.count("<|im_end|>") == 9
    assert "It now rounds once" in loss and "git clean" not in loss and "PASSED" not in loss
