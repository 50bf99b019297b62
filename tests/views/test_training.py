"""What TRL really trains on, with a tiny random model."""

import re

import pytest
from conversations import built, tangled
from support import needs_module


@pytest.mark.parametrize("name", ["sft", "sft-tokens", "kto"])
def test_the_loss_covers_every_sampled_reply_once_and_nothing_else(tmp_path, tiny_model, name):
    trl, datasets = needs_module("trl"), needs_module("datasets")
    out = built(tmp_path, [tangled()], views=name, tokenizer=tiny_model)
    data = datasets.load_dataset(str(out), name, split="train", cache_dir=str(tmp_path / "cache"))
    settings = {"output_dir": str(tmp_path), "use_cpu": True, "bf16": False, "max_length": None, "report_to": "none"}
    if name == "kto":
        trainer = trl.KTOTrainer(str(tiny_model), args=trl.KTOConfig(**settings), train_dataset=data)
    else:
        config = trl.SFTConfig(assistant_only_loss=name == "sft", **settings)
        trainer = trl.SFTTrainer(str(tiny_model), args=config, train_dataset=data)
    trained = ""
    for batch in trainer.get_train_dataloader():
        mask = batch["completion_mask"].bool() if name == "kto" else batch["labels"] != -100
        trained += trainer.processing_class.decode(batch["input_ids"][mask])
    assert sorted(re.findall("[A-Z]{4,}[0-9]?", trained)) == [f"REPLY{n}" for n in range(1, 9)]
    assert '"p": 0.7}' in trained and trained.count("<|im_end|>") == 5
