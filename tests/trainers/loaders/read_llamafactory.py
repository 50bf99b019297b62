import yaml
from llamafactory.data import SFTDataCollatorWith4DAttentionMask, get_dataset, get_template_and_fix_tokenizer
from llamafactory.hparams import DataArguments, ModelArguments
from report import FOLDER, MODEL, card_settings, report, tokenizer
from transformers import Seq2SeqTrainingArguments

found = {}
for name in ("qwen3", "default"):
    data = DataArguments(dataset_dir=f"{FOLDER}/exports", dataset="sharegpt", template=name, cutoff_len=8192)
    template = get_template_and_fix_tokenizer(tokenizer, data)
    settings = Seq2SeqTrainingArguments("unused", use_cpu=True, report_to="none")
    found[name] = get_dataset(template, ModelArguments(MODEL), data, settings, "sft", tokenizer)["train_dataset"]

data = DataArguments(template="qwen3", **yaml.safe_load("\n".join(card_settings("exports/llamafactory/"))))
loaded = get_dataset(template, ModelArguments(MODEL), data, settings, "sft", tokenizer)
collate = SFTDataCollatorWith4DAttentionMask(template=template, tokenizer=tokenizer)
for name, rows in {"train": loaded["train_dataset"], **loaded.get("eval_dataset", {})}.items():
    batch = collate(list(rows))
    assert batch["attention_mask"].sum() == sum(map(len, rows["input_ids"]))
    pairs = zip(batch["input_ids"], batch["labels"], strict=True)
    found[name] = [{"input_ids": ids, "labels": labels} for ids, labels in pairs]
report(found)
