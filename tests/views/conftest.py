from pathlib import Path

import pytest
from support import needs_module

SPECIAL_TOKENS = ["<|im_start|>", "<|im_end|>", "<|pad|>"]


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    """A folder with a tokenizer that has no chat template and a token for each byte, and one for " A"."""
    transformers, tokenizers = needs_module("transformers"), needs_module("tokenizers")
    pieces = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ĠA"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, [("Ġ", "A")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|pad|>")
    made.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return folder


@pytest.fixture(scope="session")
def trl_templates():
    return Path(needs_module("trl").__file__).parent / "chat_templates"
