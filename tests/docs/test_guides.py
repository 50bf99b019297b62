"""Follows each guide as a reader would, and checks what comes of it."""

import json
import os
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import polars as pl
import pytest
from conversations import left_out
from support import ROOT, SAMPLES, SCRIPTS, build, jsonl, needs_module, table, view

BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)


@pytest.fixture
def steps(tmp_path, monkeypatch):
    """Gives a function that runs a page's blocks beside the samples, and yields the variables after each Python one.

    A block with a title is saved under that name. A `text` block must be part of what the commands before it printed.
    """
    (tmp_path / "data-samples").symlink_to(SAMPLES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr(needs_module("datasets").config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def run(page, model="Qwen/Qwen3-0.6B"):
        text, names, printed = (ROOT / "docs" / page).read_text().replace("Qwen/Qwen3-0.6B", str(model)), {}, ""
        for language, title, code in BLOCK.findall(text):
            if title:
                (tmp_path / title).write_text(code)
            elif language == "sh":
                done = subprocess.run(["sh", "-ec", code], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
                printed = done.stdout
                assert done.returncode == 0, code + printed
            elif language == "text":
                assert code in printed
            else:
                exec(compile(code, page, "exec"), names)
                yield dict(names)

    return run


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


def test_coding_sessions_to_a_model(steps, tmp_path, tiny_model, monkeypatch):
    needs_module("openai")
    with ThreadingHTTPServer(("127.0.0.1", 0), Judge) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "x")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        (names,) = steps("sessions.md", tiny_model)
        build(None, tmp_path / "out", config="recipe.toml", seed=1, workers=1)
        server.shutdown()
    assert server.requests == ["/v1/chat/completions"] * 3
    assert left_out(tmp_path / "out", "sft-tokens") == {"--transform": 1, "--where": 1}

    trainer = names["trainer"]
    rows, decode = list(trainer.get_train_dataloader()), trainer.processing_class.decode
    assert trainer.state.global_step == 1 and (tmp_path / "trained/config.json").exists()
    assert 1 < len(rows) < 9 and all("The cart total is a cent short" in decode(row["input_ids"][0]) for row in rows)
    loss = "".join(decode(row["input_ids"][row["labels"] != -100]) for row in rows)
    assert set(re.findall(r'"name": "(\w+)"', loss)) == {"bash", "read", "edit"} and loss.count("<|im_end|>") == 9
    assert "It now rounds once" in loss and "git clean" not in loss and "PASSED" not in loss


def test_screenshots_to_a_vision_model(steps, tmp_path):
    needs_module("trl")
    (names,) = steps("screenshots.md")
    trainer, processor = names["trainer"], names["processor"]
    assert trainer.state.global_step == 2

    batch = trainer.data_collator(list(trainer.train_dataset))
    shown = batch["pixel_values"].flatten(2).any(2).sum(1)
    assert shown.tolist() == [1, 2, 2] * 3
    assert ((batch["input_ids"] == processor.image_token_id).sum(1) == shown * processor.image_seq_len).all()
    replies = [row["content"] for row in table(tmp_path / "out", "messages") if row["sampled"]]
    trained = [processor.decode(labels[labels != -100]) for labels in batch["labels"]]
    assert trained == [f" {reply}<end_of_utterance>\n" for reply in replies]


def test_an_rl_run(steps, tmp_path):
    torch, page = needs_module("torch"), steps("training-runs.md")
    torch.manual_seed(0)
    before = next(page)["model"].model.norm.weight.clone()
    updated = next(page)
    # Each row holds just what the model saw and wrote, so the model gives the recorded logprobs again.
    assert np.allclose(updated["ratio"].detach(), 1, atol=2e-3)
    assert updated["advantage"].any() != updated["model"].model.norm.weight.equal(before)
    rows = view(tmp_path / "out", "rl")
    assert [row["step"] for row in rows] == [1, 1, 2, 2] and min(min(row["logprobs"]) for row in rows) < -0.1
    replies = [row["content"] for row in table(tmp_path / "out", "messages") if row["sampled"]]
    sampled = [np.compress(row["loss_mask"], row["input_ids"]).tolist() for row in rows]
    assert updated["tokenizer"].batch_decode(sampled, skip_special_tokens=True) == replies

    flex, compared = page
    places, dense = torch.arange(flex["length"]), updated["batch"]["attention_mask"] == 0
    assert flex["batch"]["attention_mask"].mask_mod(0, 0, places[:, None], places[None]).equal(dense[0, 0])
    assert "Training" in (tmp_path / "report.html").read_text()
    assert compared["change"]["high"].item() < 0 and round(compared["change"]["difference"].item(), 2) == -0.81


def test_arbor_ideas_and_wall_times(steps, tmp_path):
    _, names = steps("arbor.md")
    best = names["best"].collect().row(0, named=True)
    assert 0 < best["improvement"] <= best["gain"]
    assert len(jsonl(tmp_path / "out/exports/trajectory.jsonl")) == 37
    hypotheses = {row["hypothesis"] for row in table(tmp_path / "out", "ideas") if (row["improvement"] or 0) > 0}
    assert best["hypothesis"] in {row["completion"][0]["content"] for row in names["proposals"]} <= hypotheses
    assert len(names["pairs"]) == 8 and len(list((tmp_path / "out/exports/skills").glob("*.md"))) == 7
    assert "<img" in (tmp_path / "report.html").read_text()


def test_publishing_a_dataset(steps, tmp_path):
    needs_module("kingfisher_sdk")
    (names,) = steps("publishing.md")
    private = ["Bluebird", "Xk29vLq81mZt", "ann.lee", "tulip-ocean"]
    built, released = (json.dumps(view(tmp_path / folder, "sft")) for folder in ("out", "public"))
    assert all(text in built and text not in released for text in private) and len(names["rows"]) == 5
    asked, answered = (names["deploy"][column][0]["content"] for column in ("prompt", "completion"))
    assert asked.count("[SECRET_") == 2 and re.search(r"\S+@example\.\w+", asked)[0] in answered
    assert {row["kind"] for row in jsonl(tmp_path / "public.review.jsonl")} == {"secret", "email", "listed"}


def test_the_trainers_page_takes_steps_of_sft_and_dpo(steps, tiny_model):
    (names,) = steps("training.md", tiny_model)
    assert names["sft"].state.global_step == names["dpo"].state.global_step == 2


def test_the_example_of_the_python_api(steps):
    (names,) = steps("api.md")
    assert names["routing"].ndim == 3 and pl.read_parquet("good.parquet")["reward"].min() > 0.5
