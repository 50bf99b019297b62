import os

from report import FOLDER, MODEL, pixels_of, report
from swift.dataset import load_dataset
from swift.model import get_processor
from swift.template import get_template

os.environ["ROOT_IMAGE_DIR"] = f"{FOLDER}/exports"
processor = get_processor(MODEL, model_type="llava1_5_hf")
template = get_template(processor, template_type="llava1_5_hf", max_length=8192, agent_template="hermes")
template.set_mode("train")
rows, _ = load_dataset(f"{FOLDER}/exports/swift.jsonl", strict=True)
encoded = list(map(template.encode, rows))
report({"rows": encoded}, pixels=list(map(pixels_of, encoded)))
