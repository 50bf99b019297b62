"""The short cuts of sft-tokens give what the plain way gives: each reply after its whole history, one text at once."""

import copy
import random

import numpy as np
import pytest
from support import needs_module

from tracemill.views.tokens.dialects import fitted
from tracemill.views.tokens.encoder import IGNORED, encoder_of
from tracemill.views.tokens.sequences import Sequences
from tracemill.views.tokens.templates import Fault, Template

TOOLS = [{"type": "function", "function": {"name": name}} for name in "fg"]
TEXTS = ["Yes.", " padded \n", "A b\n", "é中", "", "<think>\nhm\n</think>\n\nso", "<|im_end|>", 'tracemilltext1"x']
TEXTS += ['"a"\t\\ <b>', "Quick /no_think"]
NAMES = "qwen3 qwen3_training qwen3_5_think qwen3_coder glm4moe gptoss llama3_1 smollm2 gemma3 glm4_7 gemma4_v10 phi3"
# These look further back than an excerpt reaches, or into its texts.
FAR_SIGHTED = {
    "numbered": "{% for m in messages %}{{ loop.index }} {{ m }}\n{% endfor %}",
    "shouting": "{% for m in messages %}{{ m.content | replace('Yes', 'YES') }}{{ m.tool_calls }}\n{% endfor %}",
    "forgetful": "{% for m in messages %}{{ m if loop.revindex < 9 or m.role != 'assistant' }}\n{% endfor %}",
}


@pytest.fixture(scope="module")
def loaded(tokenizer):
    return needs_module("transformers").AutoTokenizer.from_pretrained(tokenizer)


def with_template(loaded, text):
    (tokenizer := copy.copy(loaded)).chat_template = text
    tokenizer.bos_token = "<|pad|>"
    return tokenizer


def session(rng, turns, thinking, calling):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Go."}]
    for n in range(turns):
        messages.append(reply := {"role": "assistant", "content": rng.choice(TEXTS if thinking else TEXTS[:4])})
        if rng.random() < thinking:
            reply["reasoning_content"] = "Let me think."
        if rng.random() < calling:
            arguments = {"text": rng.choice(TEXTS), "more": rng.choice([n, TEXTS if thinking == 1 else TEXTS[:4], "g"])}
            call = {"id": f"call{n:05}", "type": "function", "function": {"name": "g", "arguments": arguments}}
            reply["tool_calls"] = [call]
            messages.append({"role": "tool", "content": rng.choice(TEXTS), "tool_call_id": call["id"]})
        else:
            messages.append({"role": "user", "content": rng.choice(TEXTS)})
    return messages


def plainly(template, messages, replies):
    texts, faults = [], []
    for at in replies:
        if isinstance(turn := template.checked_turn(messages[: at + 1]), Fault):
            faults.append(turn)
            continue
        earlier = texts.pop()[2] if texts and turn.prompt.startswith(texts[-1][0]) else []
        up_to_stop = turn.prompt + turn.reply
        texts.append((up_to_stop, turn.tail, [*earlier, (len(turn.prompt), len(up_to_stop))]))
    return [(up_to_stop + tail, spans) for up_to_stop, tail, spans in texts], len(faults)


@pytest.mark.parametrize("name", [*NAMES.split(), *FAR_SIGHTED])
def test_excerpts_give_the_texts_and_spans_of_whole_renders(loaded, trl_templates, name):
    tokenizer = with_template(loaded, FAR_SIGHTED.get(name) or (trl_templates / f"{name}.jinja").read_text())
    rng, kept = random.Random(name), 0
    for thinking, calling in [(0, 0), (0, 0.7), (0.5, 0), (0.5, 0.7), (1, 1)]:
        template, messages = fitted(tokenizer, session(rng, 12, thinking, calling), TOOLS if calling else [])
        replies = [at for at, m in enumerate(messages) if m["role"] == "assistant" and rng.random() < 0.8]
        found = list(Sequences(template, messages, replies))
        texts = [(each.text, each.spans) for each in found if not isinstance(each, Fault)]
        assert (texts, len(found) - len(texts)) == plainly(template, messages, replies)
        kept += len(texts)
    assert kept


@pytest.mark.parametrize(
    ("name", "thinking", "calling"),
    [("smollm2", 0, 0), ("smollm2", 0, 0.5), ("qwen3_training", 0.5, 0.7), ("qwen3_coder", 0.5, 0.7)],
)
def test_ten_times_the_turns_render_about_ten_times_the_messages(
    loaded, trl_templates, monkeypatch, name, thinking, calling
):
    tokenizer, render = with_template(loaded, (trl_templates / f"{name}.jinja").read_text()), Template.render
    counts = []
    monkeypatch.setattr(Template, "render", lambda t, shown, **more: seen.extend(shown) or render(t, shown, **more))
    for turns in (20, 200):
        seen = []
        template, messages = fitted(tokenizer, session(random.Random(0), turns, thinking, calling), TOOLS)
        list(Sequences(template, messages, list(range(2, len(messages), 2))))
        counts.append(len(seen))
    assert counts[1] < 14 * counts[0]


def test_a_conversation_with_a_known_outline_is_rendered_once(loaded, trl_templates, monkeypatch):
    tokenizer, render = with_template(loaded, (trl_templates / "qwen3_training.jinja").read_text()), Template.render
    monkeypatch.setattr(Template, "render", lambda t, shown, **more: seen.append(shown) or render(t, shown, **more))
    for word in ("one", 'another "word"\nand line'):
        seen = []
        call = {"id": word, "type": "function", "function": {"name": "g", "arguments": {"text": word}}}
        reply = {"role": "assistant", "content": word, "reasoning_content": word, "tool_calls": [call]}
        turns = [{"role": "user", "content": word}, *[reply, {"role": "tool", "content": word}] * 5]
        (text,) = Sequences(*fitted(tokenizer, turns, TOOLS), [1, 3, 5, 7, 9])
    assert len(seen) == 1 and text.text.count(word) == 15


@pytest.mark.parametrize("kind", ["bytes", "metaspace"])
def test_a_text_cut_at_control_tokens_gives_the_ids_and_labels_of_the_whole(loaded, kind):
    if kind == "metaspace":
        tokenizers = needs_module("tokenizers")
        backend = tokenizers.Tokenizer(
            tokenizers.models.BPE({p: n for n, p in enumerate([*"▁Ab\né?", "▁A"])}, [("▁", "A")], unk_token="?")
        )
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.add_special_tokens(["<|im_end|>", tokenizers.AddedToken("<|pad|>", lstrip=True, rstrip=True)])
        loaded = needs_module("transformers").PreTrainedTokenizerFast(tokenizer_object=backend)
    rng = random.Random(0)
    for _ in range(100):
        text = "".join(rng.choices(["A", " ", "b", "\n", "é", "<|im_end|>", "<|pad|>"], k=30))
        spans = list(zip(*[iter(sorted(rng.sample(range(1, len(text) + 1), 6)))] * 2, strict=True))
        whole = loaded(text, add_special_tokens=False, return_offsets_mapping=True)
        trained = [
            any(start <= a < end or (a < start and text[start:b].strip()) for start, end in spans)
            for a, b in whole["offset_mapping"]
        ]
        ids, found = encoder_of(loaded).labelled(text, spans)
        assert ids.tolist() == whole["input_ids"] and np.array_equal(found != IGNORED, trained)
