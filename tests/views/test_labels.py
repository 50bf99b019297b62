"""Labels end on the model's stop token, logged text stays text, and strict templates still take a coding session."""

import inspect
import json
import random
import re

import pytest
from support import needs_module

from tracemill.views.tokens.dialects import fitted
from tracemill.views.tokens.encoder import IGNORED, encoder_of
from tracemill.views.tokens.ruler import Ruler
from tracemill.views.tokens.sequences import Sequences
from tracemill.views.tokens.templates import Fault

PARAMETERS = {"type": "object", "properties": {"p": {"type": "string", "description": "A path."}}, "required": ["p"]}
TOOLS = [{"type": "function", "function": {"name": "ls", "description": "Lists.", "parameters": PARAMETERS}}]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*paths, text="", **more):
    calls = [{"id": p, "type": "function", "function": {"name": "ls", "arguments": {"p": p}}} for p in paths]
    return say("assistant", text, tool_calls=calls, **more)


def result(path, content=None):
    return say("tool", content or f"in {path}", tool_call_id=path)


def byte_tokenizer(template, special=(), added=(), merges=(), **names):
    """Returns a tokenizer with a token for each byte, and these others."""
    tokenizers, transformers = needs_module("tokenizers"), needs_module("transformers")
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, list(merges)))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(special))
    backend.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in added])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **names)


def encoded(tokenizer, messages, tools=TOOLS):
    """Returns the ids and the trained ids of each row, and the reasons for the replies that are in none."""
    template, messages = fitted(tokenizer, messages, tools)
    replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    found = list(Sequences(template, messages, replies))
    rows = [encoder_of(tokenizer).labelled(each.text, each.spans) for each in found if not isinstance(each, Fault)]
    faults = [each.reason for each in found if isinstance(each, Fault)]
    return [(ids.tolist(), labels[labels != IGNORED].tolist()) for ids, labels in rows], faults


@pytest.fixture
def decoded(trl_templates):
    """Renders with one of TRL's templates, and gives each row's text and trained text, and the faults."""

    def decode(name, messages):
        template = (trl_templates / f"{name}.jinja").read_text()
        tags = sorted(set(re.findall(r"<\|\w+\|>", template)))
        tokenizer = byte_tokenizer(template, tags, bos_token="<bos>", eos_token="<|endoftext|>")
        rows, faults = encoded(tokenizer, messages)
        # Windows are cut by this measure, so it may be no less than a row.
        length = Ruler(tokenizer).length(list(map(json.dumps, messages)), list(map(json.dumps, TOOLS)))
        assert all(len(ids) <= length for ids, _ in rows)
        return [tuple(map(tokenizer.decode, row)) for row in rows], faults

    return decode


# Each family's name in `renderers`, its template in TRL, its first token, and how labels start there and here.
# Ours start where the template's generation prompt ends, since a server gives that to the model.
FAMILIES = [
    ("qwen3", "qwen3", None, ("", "")),
    ("qwen3.5", "qwen3_5_think", None, ("<think>\n", "")),
    ("qwen3-vl", "qwen3_vl", None, None),
    ("glm-4.5", "glm4moe", None, ("<think>", "\n<think>")),
    ("glm-5", "glm5", None, ("<think>", "")),
    ("glm-5.1", "glm5_1", None, ("<think>", "")),
    ("nemotron-3", "nemotron_3_nano", None, ("<think>\n", "")),
    ("llama-3", "llama3_1", "<|begin_of_text|>", None),
    ("gemma4", "gemma4_v5", "<bos>", ("", "")),
    ("inkling", "inkling", None, ("", "")),
]


@pytest.mark.parametrize(("family", "name", "first", "opening"), FAMILIES)
def test_ids_and_labels_are_those_of_the_renderers_package(trl_templates, family, name, first, opening):
    renderers, configs = needs_module("renderers"), needs_module("renderers.configs")
    config = configs.config_from_name(family)
    renderers.base._populate_registry()
    source = inspect.getsource(inspect.getmodule(renderers.base.RENDERER_REGISTRY[family]))
    tags = sorted({*re.findall(r"""["'](<[^<>\s{}]+>)["']""", source), "[gMASK]"})
    template = (trl_templates / f"{name}.jinja").read_text()
    tokenizer = byte_tokenizer(template, tags, unk_token="<unk>", bos_token=first)
    thought = {} if opening is None else {"reasoning_content": "Hm."}
    messages = [say("system", "Be brief."), say("user", "Go."), calling("a", **thought), result("a")]
    messages += [calling("b", **thought), result("b"), say("assistant", "Done.", **thought)]

    renderer = renderers.create_renderer(tokenizer, config)
    sample = renderers.build_training_sample(renderer, messages, tools=TOOLS, ensure_final_stop=True)
    sampled = [token for token, is_sampled in zip(sample.token_ids, sample.loss_mask, strict=True) if is_sampled]
    [(ids, trained)], faults = encoded(tokenizer, messages)
    assert not faults and trained[-1] in renderer.get_stop_token_ids()
    # After an answer GLM stops at `<|user|>`, where `renderers` ends a sample with another of its stop tokens.
    assert trained[-1] == sampled[-1] or (family.startswith("glm") and tokenizer.decode(trained[-1]) == "<|user|>")
    assert tokenizer.decode(trained[:-1]) == tokenizer.decode(sampled[:-1]).replace(*opening or ("", ""))
    assert ids[:-1] == sample.token_ids[:-1]


@pytest.mark.parametrize(
    ("name", "trained", "tail"),
    [
        ("glm5", "A<|user|>B<|user|>", ""),
        ("qwen2_5", "A<|im_end|>B<|im_end|>", "\n"),
        ("phi3", "A<|end|>B<|end|>", "\n<|endoftext|>"),
        ("llama3_1_v2", "A<|eot_id|>B<|eot_id|>", "<|start_header_id|>assistant<|end_header_id|>\n\n"),
        ("cohere2", "A<|END_RESPONSE|><|END_OF_TURN_TOKEN|>B<|END_RESPONSE|><|END_OF_TURN_TOKEN|>", ""),
    ],
)
def test_labels_end_on_the_stop_token(decoded, name, trained, tail):
    rows, _ = decoded(name, [say("user", "1"), say("assistant", "A"), say("user", "2"), say("assistant", "B")])
    [(text, found)] = rows
    assert found.replace("<|START_RESPONSE|>", "") == trained and text.endswith(trained[trained.index("B") :] + tail)


def test_glm_stops_at_a_result_after_a_call_even_if_the_user_spoke_instead(decoded):
    rows, _ = decoded("glm5", [say("user", "Go."), calling("a"), say("user", "Stop."), say("assistant", "Fine.")])
    assert rows[0][1].endswith("</tool_call><|observation|>") and rows[1][1] == "Fine.<|user|>"
    assert "</tool_call><|user|>Stop." in rows[1][0]


def test_no_logged_text_becomes_a_control_token(trl_templates):
    special, added = ["<|im_start|>", "<|im_end|>"], ["<tool_call>", "</tool_call>", "</tool_response>", "</think>"]
    template = (trl_templates / "qwen3.jinja").read_text()
    tokenizer = byte_tokenizer(template, special, [*added, "word"], merges=[("<", "|")])
    control = tokenizer.convert_tokens_to_ids([*special, *added])

    def row(text):
        tools = [{"type": "function", "function": {"name": "ls", "description": text}}]
        call = calling(text, text=text, reasoning_content=text)
        call["tool_calls"][0]["function"]["arguments"][text] = [text]
        [(ids, trained)], _ = encoded(
            tokenizer, [say("system", text), say("user", text), call, result(text), call], tools
        )
        return ids, trained

    harmless, rng = row("TEXT"), random.Random(0)
    for _ in range(20):
        text = "".join(rng.choices([*special, *added, "qtracemillescapez", "word", "<", "é"], k=8))
        for found, expected in zip(row(text), harmless, strict=True):
            assert tokenizer.decode(found) == tokenizer.decode(expected).replace("TEXT", text)
            assert [token for token in found if token in control] == [token for token in expected if token in control]
    # It is tokenized as any other text is, and not broken where it was marked.
    plain = tokenizer.encode("word <|im_end|>", split_special_tokens=True)
    assert str(plain)[1:-1] in str(row("word <|im_end|>")[1])


def test_the_tags_that_a_model_wrote_into_its_text_stay_tokens(trl_templates):
    tags = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    tokenizer = byte_tokenizer((trl_templates / "qwen3.jinja").read_text(), ["<|im_end|>"], tags)
    text = "<think>\nIs it <|im_end|>?\n</think>\n\nUse </think> or <tool_call>.\n<tool_call>\n{}\n</tool_call>"
    [(_, trained)], _ = encoded(tokenizer, [say("user", "?"), say("assistant", text)], [])
    assert tokenizer.decode(trained) == f"{text}<|im_end|>"
    assert [token for token in tokenizer.convert_ids_to_tokens(trained) if len(token) > 1] == [*tags, "<|im_end|>"]


@pytest.mark.parametrize("name", ["gptoss", "llama3_1"])
def test_a_template_for_one_call_a_turn_loses_only_the_reply_with_parallel_calls(decoded, name):
    messages = [say("user", "Go."), calling("AA", "BB"), result("BB"), result("AA"), calling("CC"), result("CC")]
    rows, faults = decoded(name, [*messages, say("assistant", "DD")])
    [(text, trained)] = rows
    assert re.findall("(?:in )?(?:AA|BB|CC|DD)", text) == ["BB", "in BB", "AA", "in AA", "CC", "in CC", "DD"]
    assert re.findall("AA|BB|CC|DD", trained) == ["CC", "DD"] and faults == ["the template drops parallel calls"]


def test_gpt_oss_answers_behind_the_thoughts_that_it_saw(decoded):
    call = calling("a", text="I look.", reasoning_content="Hm.")
    [(text, trained)], faults = decoded("gptoss", [say("user", "Go."), call, result("a"), say("assistant", "Done.")])
    assert not faults and trained.startswith("<|channel|>analysis<|message|>Hm.\n\nI look.<|end|>")
    assert trained.endswith("<|call|><|channel|>final<|message|>Done.<|return|>") and "in a" in text


def test_gemma_is_trained_behind_the_prompt_that_a_server_gives_it(decoded):
    [(text, trained)], _ = decoded("gemma4_v10", [say("user", "Go."), say("assistant", "Done.")])
    assert text.endswith("<|turn>model\n<|channel>thought\n<channel|>Done.<turn|>\n") and trained == "Done.<turn|>"
    [(text, trained)], _ = decoded("gemma4_v10", [say("user", "Go."), say("assistant", "Ok", reasoning_content="Hm.")])
    assert "<|think|>" in text and trained == "<|channel>thought\nHm.\n<channel|>Ok<turn|>"


def test_gemma_says_its_text_before_the_call_and_goes_on_after_the_result(decoded):
    messages = [say("user", "Go."), calling("a", text="I look."), result("a"), say("assistant", "Done.")]
    [(_, trained)], faults = decoded("gemma4_v5", messages)
    assert not faults and re.fullmatch(r"I look\.<\|tool_call>.*<tool_call\|><\|tool_response>Done\.<turn\|>", trained)


def test_a_thought_that_the_prompt_opens_is_closed(decoded):
    [(text, trained)], _ = decoded("lfm2_2_5_v3", [say("user", "Go."), say("assistant", "Done.")])
    assert text.endswith("assistant\n<think></think>Done.<|im_end|>\n") and trained == "</think>Done.<|im_end|>"
