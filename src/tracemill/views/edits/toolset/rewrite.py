"""Rewrites a conversation for one toolset: its calls, their results and its tools."""

import re
from collections.abc import Container, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from tracemill.model.conversation import Conversation
from tracemill.model.jsontext import dumps
from tracemill.model.message import Message, ToolCall
from tracemill.model.tool import parse_tools
from tracemill.views.edits.toolset.actions import Translator
from tracemill.views.edits.toolset.file_viewer import FileViewer
from tracemill.views.edits.toolset.harnesses import FINISH, SUBMIT
from tracemill.views.edits.toolset.prompts import old_tools_pattern
from tracemill.views.edits.toolset.text_actions import with_calls
from tracemill.views.edits.toolset.vocabulary import Action, Toolset
from tracemill.views.trainer_json import call_arguments

# Where one call becomes several, the last gets the logged result, and each of the others gets this.
_DONE = "Done."
# Two tools cannot share a name, so a call that stays as it was gives way.
_CLASH_SUFFIX = "_original"
# How a result starts where a change was not made, for the logs that do not flag it.
_FAILURE = re.compile(r"\W*(?:\w+\W+){0,3}?(?:error|failed|invalid|could not|found \d+ )", re.IGNORECASE)


class Rewritten(NamedTuple):
    """A conversation in the toolset's calls, still with its logged prompt."""

    conversation: Conversation
    # By node, the kinds of `--mask` of the actions that were written as text.
    faults: dict[int, set[str]]
    # The replies with a call that has no counterpart.
    foreign: set[int]
    # A pattern that finds what teaches the old tools in a system prompt.
    old_tools: str


class Rewriter:
    """The rewriter of conversations for one toolset."""

    def __init__(self, toolset: Toolset) -> None:
        self._toolset, self._translator = toolset, Translator(toolset)
        self._definitions = toolset.definitions()
        self._names = {term.name for term in toolset.tools.values()}

    def rewrite(self, logged: Conversation, failed: Container[int], new_nodes: Iterator[int]) -> Rewritten:
        """Rewrites calls and results, and declares the four tools. `failed` has the results that are not `ok`."""
        conversation, faults, foreign, writes_actions = with_calls(logged, self._translator.knows, new_nodes)
        result_places, viewer = _result_places(conversation.messages), FileViewer()
        path, messages = list[int](), list[Message]()
        # By the place of a result, the calls that it now answers.
        answered: dict[int, list[ToolCall]] = {}
        # The names of the calls that stay, each with its logged one.
        kept: dict[str, str] = {}
        # The place of the result of the latest call that became a plain reply.
        needless = None
        for at, (node, message) in enumerate(zip(conversation.path, conversation.messages, strict=True)):
            if at == needless:
                continue
            place = result_places.get((at, 0))
            if message.tool_calls and _ends_turn(conversation, place, failed) and (plain := _with_last_words(message)):
                message, needless = plain, place
            calls = []
            for number, call in enumerate(message.tool_calls or ()):
                place = result_places.get((at, number))
                result = "" if place is None else conversation.messages[place].content or ""
                has_failed = place is not None and conversation.path[place] in failed
                if actions := self._actions(call, result, has_failed, viewer):
                    made = self._calls(call, actions)
                else:
                    made = [call._replace(name=call.name + _CLASH_SUFFIX) if call.name in self._names else call]
                    kept[made[0].name] = call.name
                    foreign.add(node)
                calls += made
                if place is not None:
                    answered[place] = made
            if calls:
                message = replace(message, tool_calls=calls)
            elif at in answered:
                *others, last = answered[at]
                path += [next(new_nodes) for _ in others]
                messages += [_result_of(call, replace(message, content=_DONE, parts=None)) for call in others]
                message = _result_of(last, message)
            path.append(node)
            messages.append(message)

        tools = self._tools(logged.tools, kept)
        rewritten = replace(conversation.with_messages(path, messages), tools=tools, context_tools=frozenset(kept))
        return Rewritten(rewritten, faults, foreign, old_tools_pattern(self._old_names(logged), writes_actions))

    def _actions(self, call: ToolCall, result: str, has_failed: bool, viewer: FileViewer) -> list[Action] | None:
        arguments = call_arguments(call)
        if isinstance(arguments, str):
            return None
        actions = self._translator.actions(call.name, arguments, result) or viewer.actions(call.name, arguments, result)
        # A call that makes several changes fails as a whole, and the log does not say what each would have done.
        if actions and len(actions) > 1 and (has_failed or _FAILURE.match(result, 0, 200)):
            return None
        return actions

    def _calls(self, logged: ToolCall, actions: list[Action]) -> list[ToolCall]:
        """Returns a call for each action. The last keeps the logged id."""
        calls = []
        for number, action in enumerate(actions, 1):
            name, arguments = self._toolset.spell(action)
            call_id = f"{logged.id}_{number}" if logged.id and number < len(actions) else logged.id
            calls.append(ToolCall(call_id, name, dumps(arguments)))
        return calls

    def _tools(self, logged: str | None, kept: dict[str, str]) -> str:
        """Returns the four tools, and the logged definitions of the calls that stay."""
        definitions = list(self._definitions)
        functions = {tool.name: tool.definition["function"] for tool in parse_tools(logged) if tool.is_function}
        for name, logged_name in sorted(kept.items()):
            if logged_name in functions:
                definitions.append({"type": "function", "function": functions[logged_name] | {"name": name}})
        return dumps(definitions)

    def _old_names(self, logged: Conversation) -> list[str]:
        """Returns the names of a conversation's own shell and file tools, unless it has none but the toolset's."""
        names = {call.name for message in logged.messages for call in message.tool_calls or ()}
        names.update(tool.name for tool in parse_tools(logged.tools))
        return [] if names <= self._names else list(filter(self._translator.knows, names))


def _ends_turn(conversation: Conversation, result: int | None, failed: Container[int]) -> bool:
    """Checks that the model did not go on from a call's result, as it does when SWE-agent asks for a review."""
    if result is None:
        return True
    following = conversation.messages[result + 1 : result + 2]
    return conversation.path[result] not in failed and all(message.role == "user" for message in following)


def _with_last_words(reply: Message) -> Message | None:
    """Returns a reply without its call, if all that the call does is to end the turn with a message to the user."""
    call, *others = reply.tool_calls or []
    arguments = call_arguments(call) if call.name in (FINISH, SUBMIT) and not others else None
    if type(arguments) is not dict:
        return None
    said = (reply.content or "").strip()
    words = arguments.get("message") if call.name == FINISH else None
    # Other arguments may hold the answer itself.
    if not words and arguments.keys() <= {"task_completed"}:
        words = said.rpartition("</think>")[2]
    if type(words) is not str or not words.strip():
        return None
    return replace(reply, content=said if words in said else f"{said}\n\n{words}".strip(), parts=None, tool_calls=None)


def _result_places(messages: list[Message]) -> dict[tuple[int, int], int]:
    """Returns the place of each result, by the place of its reply and the number of its call.

    A result answers the latest call that has its id, or else the call in its own position.
    """
    places: dict[tuple[int, int], int] = {}
    waiting: dict[str | None, tuple[int, int]] = {}
    reply = position = 0
    for at, message in enumerate(messages):
        if message.role == "assistant":
            reply, position = at, 0
            waiting.update((call.id, (at, number)) for number, call in enumerate(message.tool_calls or ()) if call.id)
        elif message.role == "tool":
            calls = messages[reply].tool_calls or ()
            is_in_position = position < len(calls) and calls[position].id == message.tool_call_id
            own = (reply, position)
            places.setdefault(own if is_in_position else waiting.pop(message.tool_call_id, own), at)
            position += 1
    return places


def _result_of(call: ToolCall, result: Message) -> Message:
    """Returns a result with its call's id and name, where it had those."""
    return replace(result, tool_call_id=result.tool_call_id and call.id, name=result.name and call.name)
