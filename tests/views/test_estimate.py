"""Lengths without a tokenizer: the estimate, and the `max_length` that the card gives."""

import base64
import inspect
import json
import random
import re
import uuid

import numpy as np
import pytest
from conversations import built, chat, say, step, trained
from support import episode, manifest, needs_module, view

from tracemill.views.counts import length_bucket
from tracemill.views.tokens import estimate
from tracemill.views.tokens.ruler import Ruler

CHANCE = random.Random(0)
ENGLISH = "The build reads every log in the folder, and then it writes one row for each conversation that it can use. "
TEXTS = {
    "english": ENGLISH,
    "python": inspect.getsource(json.decoder),
    "json": json.dumps([{"id": n, "price": n / 7, "tags": ["a", None]} for n in range(50)]),
    "numbers": " ".join(str(CHANCE.randrange(10**6)) for _ in range(300)),
    "base64": base64.b64encode(CHANCE.randbytes(2000)).decode(),
    "uuids": "\n".join(str(uuid.UUID(bytes=CHANCE.randbytes(16))) for _ in range(50)),
    "finnish": "Ohjelma lukee kansion kaikki lokit ja kirjoittaa jokaisesta keskustelusta yhden rivin. ",
    "russian": "Программа читает все журналы в папке и записывает по одной строке на каждый разговор. ",
    "arabic": "يقرأ البرنامج كل السجلات في المجلد ثم يكتب سطرا واحدا لكل محادثة. ",
    "hindi": "यह प्रोग्राम फ़ोल्डर के सभी लॉग पढ़ता है और हर बातचीत के लिए एक पंक्ति लिखता है। ",
    "telugu": "ఈ ప్రోగ్రామ్ ప్రతి సంభాషణకు ఒక వరుసను రాస్తుంది. ",
    "chinese": "程序读取文件夹中的所有日志，然后为每段对话写入一行。",
    "japanese": "プログラムはフォルダ内のすべてのログを読み、会話ごとに一行を書き込みます。",
    "korean": "프로그램은 폴더의 모든 로그를 읽고 대화마다 한 줄을 씁니다. ",
    "symbols": "🎉🧪🚀 ∀x∈ℝ ⠋⠙⠹ ┌────────┐",
}


@pytest.fixture(scope="module")
def count():
    path = needs_module("huggingface_hub").hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    tokenizer = needs_module("tokenizers").Tokenizer.from_file(path)
    return lambda text: len(tokenizer.encode(text))


def max_length(out):
    return int(re.search(r"max_length=(\d+)", (out / "README.md").read_text())[1])


@pytest.mark.parametrize("kind", TEXTS)
def test_the_estimate_is_safe_and_not_wasteful(count, kind):
    text = TEXTS[kind] * 5
    # This tokenizer was trained on English, and the docs allow for that in other languages of the Latin script.
    least = 0.95 if kind == "finnish" else 1
    assert least * count(text) <= Ruler(None).count(text) <= (1.4 if kind in ("english", "python") else 2) * count(text)


def test_many_texts_at_once_cost_what_each_does_alone(monkeypatch):
    chance, alphabet = random.Random(1), "".join(text[:40] for text in TEXTS.values())
    for size in (1, 2, 7, 64, 4096):
        texts = ["".join(chance.choices(alphabet, k=chance.choice([1, 2, 9, 300]))) for _ in range(40)]
        alone = list(map(estimate.cost, texts))
        offsets, data = np.cumsum([0, *(len(text.encode()) for text in texts)]), memoryview("".join(texts).encode())
        with monkeypatch.context() as patch:
            patch.setattr(estimate, "_CHUNK_BYTES", size)
            assert estimate.costs(data, offsets).tolist() == alone == list(map(estimate.cost, texts))
            assert estimate.costs(data, offsets[5:-5]).tolist() == alone[5:-5]
        for text in texts:
            starts = estimate.token_starts(text)
            assert len(starts) == Ruler(None).count(text) and starts[0] == 0 and starts[-1] < len(text)
            assert (np.diff(starts) >= 0).all()


def test_windows_of_every_kind_of_text_fit_a_real_tokenizer(tmp_path, count):
    def session(kind, text):
        return chat("q", *(message for n in range(12) for message in step(f"{kind}{n}", text * 30)))

    logs = [session(kind, text) for kind, text in TEXTS.items()]
    out = built(tmp_path, logs, max_tokens=1500, overflow="window", max_tool_output=400)
    assert len(trained(out)) == 12 * len(TEXTS) and max_length(out) == 1500
    for row in view(out, "sft"):
        said = (
            m["role"] + m["content"] + json.dumps(m.get("tool_calls", "")) for m in row["prompt"] + row["completion"]
        )
        assert count("\n".join([json.dumps(row["tools"]), *said])) <= 1500


def test_the_card_covers_the_longest_row_as_the_limit_measures_it(tmp_path, count):
    logs = [chat("q", *step("a", TEXTS["chinese"] * 200), say("assistant", "b")), chat("q", "a")]
    out = built(tmp_path, logs)
    longest = manifest(out)["views"]["sft"]["estimated_tokens"]["max"]
    assert count(TEXTS["chinese"] * 200) < longest < max_length(out) <= longest + 1024
    kept = [len(view(built(tmp_path, logs, max_tokens=limit), "sft")) for limit in (longest, longest - 100)]
    assert kept == [2, 1] and length_bucket(longest) == longest


def test_the_card_counts_neither_images_nor_logged_usage(tmp_path):
    picture = [{"type": "image_url", "image_url": {"url": "data:image/png;base64," + TEXTS["base64"][:2000] * 50}}]
    usage = {"node": 1, "model": "m", "usage": {"prompt_tokens": 20_000, "completion_tokens": 5}}
    used = episode("a", "hi", "hello", calls=[usage])
    for node in used["traces"][0]["nodes"]:
        node.update(token_ids=[], mask=[], logprobs=[])
    for log in (chat(say("user", picture), "a cat"), used):
        out = built(tmp_path, [log], views=["chat"])
        assert view(out, "chat") and max_length(out) == 1024


def test_the_card_counts_the_longer_side_of_a_pair(tmp_path):
    logs = [episode(str(n), "q", str(n) * 900, reward=n, task="t") for n in (1, 2)]
    assert max_length(built(tmp_path, logs, views=["preference"])) == 1024
