import gc
import os
import shutil
from pathlib import Path

import pytest
from support import needs_module

SPECIAL_TOKENS = ["<|im_start|>", "<|im_end|>", "<|pad|>"]


def pytest_configure():
    # Most objects here belong to modules and to pytest, and searching them for cycles again and again finds nothing.
    gc.set_threshold(20_000, 20, 20)
    # A build waits for the disk some 25 times, which only a power cut would show. Commands that are started still do.
    os.fsync = os.fstat


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _unskipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _unskipped((yield))


def pytest_collection_finish():
    gc.freeze()


def _unskipped(report):
    """In CI nothing may be missing, so any skip is a failure."""
    if report.skipped and os.environ.get("TRACEMILL_SKIP_NOTHING"):
        report.outcome, report.longrepr = "failed", f"skipped under TRACEMILL_SKIP_NOTHING: {report.longrepr}"
    return report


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


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory, tokenizer, trl_templates):
    """A folder with a model and a tokenizer that has Qwen3's template."""
    transformers, folder = needs_module("transformers"), tmp_path_factory.mktemp("model")
    shutil.copytree(tokenizer, folder, dirs_exist_ok=True)
    shutil.copy(trl_templates / "qwen3.jinja", folder / "chat_template.jinja")
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=260, **shape)).save_pretrained(folder)
    return folder
