from report import FOLDER, MODEL, report
from swift.dataset import load_dataset
from swift.model import get_processor
from swift.template import get_template

template = get_template(get_processor(MODEL, model_type="qwen2"), template_type="qwen2_5", max_length=8192)
template.set_mode("train")
rows, _ = load_dataset(f"{FOLDER}/exports/swift.jsonl", strict=True)
report({"swift": map(template.encode, rows)})
