"""Writes data-samples/browsing: three made-up trials of a browser agent in a shop, with drawn screenshots."""

import json
import shutil
from pathlib import Path

from PIL import Image, ImageDraw

FOLDER = Path(__file__).resolve().parent.parent / "data-samples/browsing"
SYSTEM = "You use a web browser. After each screenshot, say what you see and end with click(X, Y) or done()."
GOODS = {"kettle": "firebrick", "lamp": "goldenrod", "chair": "seagreen"}
SIZE = 320, 200
ADD_BUTTON = 180, 120, 300, 150


def tile(item):
    left = 15 + 100 * list(GOODS).index(item)
    return left, 55, left + 90, 145


def click(box):
    return f"click({(box[0] + box[2]) // 2}, {(box[1] + box[3]) // 2})"


def screenshot(page, item):
    """Draws the page `home`, `item` or `added`."""
    image = Image.new("RGB", SIZE, "white")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, SIZE[0], 30), "gainsboro")
    draw.text((10, 10), "shop.example/" + ("" if page == "home" else item), "black")
    draw.text((260, 10), f"Cart ({int(page == 'added')})", "black")
    if page == "home":
        for name, colour in GOODS.items():
            draw.rectangle(tile(name), colour)
            draw.text((tile(name)[0], 152), name.title(), "black")
    else:
        draw.rectangle((20, 50, 160, 180), GOODS[item])
        draw.text((180, 60), item.title(), "black")
        draw.rectangle(ADD_BUTTON, "gray" if page == "added" else "royalblue")
        draw.text((ADD_BUTTON[0] + 30, ADD_BUTTON[1] + 10), "Added" if page == "added" else "Add to cart", "white")
    return image.quantize(16)


def write_trial(item):
    folder = FOLDER / f"buy-{item}"
    (folder / "images").mkdir(parents=True)
    turns = [
        ("home", f"Put the {item} in my cart.", f"The shop lists a {item}. {click(tile(item))}"),
        ("item", "The page has loaded.", f"This is the {item}'s page. {click(ADD_BUTTON)}"),
        ("added", "The page has changed.", f"The cart now holds the {item}. done()"),
    ]
    steps = [{"source": "system", "message": SYSTEM}]
    for number, (page, said, reply) in enumerate(turns, 1):
        path = f"images/step_{number}.png"
        screenshot(page, item).save(folder / path, optimize=True)
        image = {"type": "image", "source": {"media_type": "image/png", "path": path}}
        steps.append({"source": "user", "message": [{"type": "text", "text": said}, image]})
        steps.append({"source": "agent", "message": reply})
    trajectory = {
        "schema_version": "ATIF-v1.6",
        "session_id": f"buy-{item}",
        "agent": {"name": "browser", "version": "1", "model_name": "made-up"},
        "steps": [{"step_id": number, **step} for number, step in enumerate(steps, 1)],
    }
    (folder / "trajectory.json").write_text(json.dumps(trajectory, indent=1) + "\n")


def main():
    shutil.rmtree(FOLDER, ignore_errors=True)
    for item in GOODS:
        write_trial(item)


if __name__ == "__main__":
    main()
