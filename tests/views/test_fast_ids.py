"""The fast tokenizer is used only where it gives the ids of the real one."""

import random
import string

import numpy as np
import pytest
from support import ROOT, needs_module

from tracemill.views.tokens import encoder
from tracemill.views.tokens.fast_ids import FastIds

# How Llama 3 splits text into words. Qwen differs only in taking one digit at a time.
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
WORDS += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


@pytest.fixture(scope="module")
def backend():
    tokenizers = needs_module("tokenizers")
    splitters = tokenizers.pre_tokenizers
    made = tokenizers.Tokenizer(tokenizers.models.BPE())
    made.normalizer, made.decoder = tokenizers.normalizers.NFC(), tokenizers.decoders.ByteLevel()
    split = splitters.Split(tokenizers.Regex(WORDS), "isolated")
    made.pre_tokenizer = splitters.Sequence([split, splitters.ByteLevel(add_prefix_space=False, use_regex=False)])
    settings = {"initial_alphabet": splitters.ByteLevel.alphabet(), "special_tokens": ["<|end|>"]}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=2000, show_progress=False, **settings)
    made.train_from_iterator([(ROOT / "README.md").read_text()], trainer)
    return made


def test_odd_text_gets_the_real_tokenizers_ids_and_offsets(backend, monkeypatch):
    monkeypatch.setattr(encoder, "_SLOW_CHARACTERS", 0)
    coder = encoder.Encoder(needs_module("transformers").PreTrainedTokenizerFast(tokenizer_object=backend))
    rng, parts = random.Random(0), [*string.printable, " the", "'S", "2025", "  \n", "e\u0301", "\x1c", "\u180e", "ſ"]
    for _ in range(500):
        rare = [chr(rng.choice([rng.randrange(0xD800), rng.randrange(0xE000, 0x20000)])) for _ in range(4)]
        text = "".join(rng.choices(parts + rare * 3, k=20))
        real = backend.encode(text)
        assert coder.labelled(text, [])[0].tolist() == real.ids
        assert coder.token_starts(text).tolist() == [start for start, _ in real.offsets]
    assert coder._fast and coder._fast.takes("plain é中")


def test_what_the_two_differ_on_is_left_to_the_real_tokenizer(backend, monkeypatch):
    fast, ids = FastIds.of(backend), FastIds.ids

    def wrong_on(character):
        return lambda self, texts: [np.array([0])] if character in texts[0] else ids(self, texts)

    monkeypatch.setattr(FastIds, "ids", wrong_on("é"))
    assert fast.takes("naïve") and not fast.takes("café") and not fast.takes("nai\u0308ve")
    monkeypatch.setattr(FastIds, "ids", wrong_on("~"))
    assert FastIds.of(backend) is None
