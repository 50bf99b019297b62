"""Takes out of a conversation's prompts what teaches the old tools, and gives it a new system prompt."""

import re
from collections.abc import Collection

from msgspec.structs import replace

from tracemill.model.conversation import Conversation
from tracemill.model.message import Message

# What a conversation gets in place of a prompt that teaches other tools, unless `--system` gives one.
SYSTEM_PROMPT = "You are an assistant with tools that act on the user's computer. Use them where the task needs them."

# What only a prompt for one of the known harnesses says.
_MARKS = (
    r"apply_patch|exec_command|sandbox_permissions|with_escalated_permissions|run_shell_command|str_replace_editor"
    r"|execute_bash|TodoWrite|(?:Bash|Read|Write|Edit)`? tool|<function=|mswea_bash_command|\(Open file: "
    r"|bash code block|coding agent harness|oldText"
)
# How harnesses tell a model where it works. Its calls go on to use that folder, so the new prompt names it too.
_FOLDER = re.compile(r"<cwd>([^<\n]+)</cwd>|(?i:working (?:in the )?directory): ((?:/|[A-Z]:\\)[^<\n]*)")
# The worked examples, in the old tools, that SWE-agent and OpenHands put before the task.
_EXAMPLE = re.compile(
    r"\AHere is a demonstration of .*?--- END OF DEMONSTRATION ---\s*"
    r"|\AHere's a running example of .*?-- NEW TASK DESCRIPTION -+\s*"
    r"|^-{3,40} END OF NEW TASK DESCRIPTION -+\s*PLEASE follow the format strictly![^\n]*\s*\Z",
    re.DOTALL | re.MULTILINE,
)
# SWE-agent and mini-swe-agent follow the task with instructions of their own. Each entry has the words with which
# those begin, and what in them teaches the old commands or their form. The rest is advice that the replies follow.
_SWE_AGENT = (
    "INSTRUCTIONS:\nNow, you're going to solve this issue",
    re.compile(
        r" or the special interface|^bash-\$\s*\Z"
        r"|^.*(?:submit command|scroll_down|find_file|[Oo]pen file|wrong line number).*\n*",
        re.MULTILINE,
    ),
)
_MINI_FORM = re.compile(
    r"^(?:.*:\n+)?<example_response>(?s:(?:(?!<example_response>).)*?)</example_response>\n*"
    r"|^.*(?:THOUGHT|(?:code|bash) block|triple backticks|Formatting your response).*\n?",
    re.MULTILINE,
)
_MINI_SWE_AGENT = [
    (start, _MINI_FORM) for start in ("<instructions>\n", "You can execute bash commands and edit files")
]


def old_tools_pattern(names: Collection[str], writes_actions: bool) -> str:
    """Returns the pattern of a system prompt that teaches these tools, or that taught to write actions as text."""
    if writes_actions:
        return ""  # Only the prompt can have taught the form, so any text matches.
    return rf"{_MARKS}|\b(?:[Tt]ools?|{'|'.join(sorted(map(re.escape, names)))})\b" if names else _MARKS


def with_new_prompt(conversation: Conversation, old_tools: str, system: str | None, new_node: int) -> Conversation:
    """Returns a conversation whose prompts teach no old tools, and which starts with a system prompt.

    `old_tools` comes from `old_tools_pattern`. `system` replaces the first system message, whatever that says.
    """
    logged = conversation.messages
    first_reply = next((at for at, message in enumerate(logged) if message.role == "assistant"), len(logged))
    path, messages = list[int](), list[Message]()
    for at, (node, message) in enumerate(zip(conversation.path, logged, strict=True)):
        text = message.content or ""
        if message.role == "system" and at < first_reply:
            if (system and at == 0) or not text.strip() or re.search(old_tools, text):
                continue
        elif message.role == "system":
            # A later one may be all that the next reply answers.
            if at + 1 < len(logged) and logged[at + 1].role != "assistant" and re.search(_MARKS, text):
                continue
        elif at < first_reply and not message.parts and (task := _task(text, not old_tools)) != text:
            if not task:
                continue
            message = replace(message, content=task.rstrip())
        path.append(node)
        messages.append(message)
    if logged[0].role != "system" or not messages or messages[0] is not logged[0]:
        path.insert(0, conversation.path[0] if logged[0].role == "system" else new_node)
        messages.insert(0, Message("system", system or _short_prompt(logged[:first_reply])))
    return conversation.with_messages(path, messages)


def _short_prompt(opening: list[Message]) -> str:
    """Returns `SYSTEM_PROMPT`, with the working folder if the harness named it."""
    for message in opening:
        text = message.content or ""
        if (message.role == "system" or "<environment_context>" in text) and (found := _FOLDER.search(text)):
            return f"{SYSTEM_PROMPT}\nThe working folder is {(found[1] or found[2]).strip()}"
    return SYSTEM_PROMPT


def _task(text: str, writes_actions: bool) -> str:
    """Returns a user's turn without the examples and instructions that a harness put around the task."""
    text = _EXAMPLE.sub("", text)
    for start, old_commands in [_SWE_AGENT, *(_MINI_SWE_AGENT if writes_actions else ())]:
        task, found, instructions = text.rpartition(start)
        if found:
            return task + found + old_commands.sub("", instructions)
    return text
