from pathlib import Path

HERE = Path(__file__).parent


def judge(conversation):
    text = conversation["messages"][-1]["content"]
    with open(HERE / "asked", "a") as log:
        print(text, file=log)
    return None if text == "none" else len(text) * int((HERE / "scale.txt").read_text())
