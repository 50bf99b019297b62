"""Holds the rows of a build against what the mock model received and sent."""

import base64
import difflib
import json
from dataclasses import dataclass

from real_writers.scenarios import Ending
from real_writers.turns import PAGES, comparable, from_chat
from support import view


@dataclass
class Said:
    """A reply with all that stands before it, as the mock knows it or as a row trains it."""

    turns: list  # The reply is the last.
    tools: dict
    ending: Ending = Ending.WHOLE

    @property
    def reply(self):
        return self.turns[-1]

    @property
    def label(self):
        return "".join(self.reply.texts) or " ".join(f"{name}()" for _, name, _ in self.reply.calls)

    @property
    def is_trainable(self):
        """Whether the reply is whole, and a client was given all that the model had read."""
        return self.ending is Ending.WHOLE and not any(PAGES in turn.texts for turn in self.turns)


def sent_replies(script, log):
    """Returns the mock's replies. Their prompts lack the system's turns if the log is known to lack them."""
    replies = []
    for exchange in script.exchanges:
        prompt = [turn for turn in exchange.prompt if log.has_system_prompt or turn.role != "system"]
        for at, turn in enumerate(exchange.reply):
            if turn.role == "assistant":
                replies.append(Said(prompt + exchange.reply[: at + 1], exchange.tools, exchange.ending))
    return replies


def trained_replies(out, name):
    """Returns the replies that the view `sft` or `vision` trains."""
    replies = []
    for row in view(out, name):
        messages = with_images(row["prompt"] + row["completion"], row.get("images", []))
        trained = [False] * len(row["prompt"]) + [each["role"] == "assistant" for each in row["completion"]]
        functions = [tool["function"] for tool in row["tools"] or [] if "function" in tool]
        tools = {function["name"]: function.get("parameters") for function in functions}
        turns = from_chat(messages)
        replies += [Said(turns[: at + 1], tools) for at, is_trained in enumerate(trained) if is_trained]
    return replies


def with_images(messages, images):
    """Returns the messages with each image in the part that stands for it."""
    parts = [part for message in messages if isinstance(message["content"], list) for part in message["content"]]
    for part, image in zip([part for part in parts if part["type"] == "image"], images, strict=True):
        part["image_url"] = base64.b64encode(image["bytes"]).decode()
    return messages


def compare(trained, sent, log, is_summarised):
    """Returns each wrongly trained reply with its fault, and the good replies that were sent but are not trained."""
    faults, waiting = [], [reply for reply in sent if reply.is_trainable]
    for reply in trained:
        same = next((each for each in waiting if comparable(each.turns) == comparable(reply.turns)), None)
        if same is None:
            faults.append((reply.label, explain(reply, sent)))
            continue
        waiting.remove(same)
        if reply.reply.reasoning not in (same.reply.reasoning, "" if is_summarised else None):
            faults.append((reply.label, f"has other reasoning: {reply.reply.reasoning!r}"))
        if log.has_schemas and any(reply.tools.get(name) != schema for name, schema in same.tools.items()):
            faults.append((reply.label, f"has other tools:\n{difference(same.tools, reply.tools)}"))
    return faults, waiting


def explain(reply, sent):
    """Says why a trained reply is none of the good ones that were sent."""
    alike = [each for each in sent if each.label.startswith(reply.label)]
    if not alike:
        return "is trained, but the model never said it"
    if alike[0].ending is not Ending.WHOLE:
        return f"is trained, but is not whole: {alike[0].ending}"
    changes = difference(comparable(alike[0].turns), comparable(reply.turns))
    return f"is not trained as it was sent:\n{changes}" if changes else "is trained twice"


def difference(sent, trained):
    sides = (
        json.dumps(side, indent=1, sort_keys=True).replace("\\n", "\\n\n").splitlines() for side in (sent, trained)
    )
    return "\n".join(line[:200] for line in difflib.unified_diff(*sides, "sent", "trained", lineterm="", n=2))
