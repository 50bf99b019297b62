"""One branch of a trace, in a form that can be edited."""

from collections.abc import Mapping
from typing import Any

import msgspec

from tracemill.folder.trees import Branch, Node, Tree
from tracemill.views.trainer_json import holds_media, message_dict, text_of, tool_dicts


class Conversation(msgspec.Struct, frozen=True):
    branch: int
    # A message keeps the number of its node. One that was added has a number past the trace's last.
    path: list[int]
    nodes: dict[int, Node]
    trained: frozenset[int]
    tools: str | None
    # Whether `tools` differ from the logged ones only by those inferred from the calls, which counts as no edit.
    tools_inferred: bool = False

    @classmethod
    def of(cls, tree: Tree, branch: Branch) -> "Conversation":
        nodes = {node: tree.nodes[node] for node in branch.path}
        return cls(branch.number, branch.path, nodes, branch.trained, tree.tools_for(branch.path))

    def holding(self, nodes: dict[int, Node]) -> "Conversation":
        """With these messages, in this order."""
        return msgspec.structs.replace(self, path=list(nodes), nodes=nodes, trained=self.trained.intersection(nodes))

    def before_media(self) -> "Conversation":
        """Returns the start that is all text. Chat templates for text render a message with parts as nothing."""
        end = next((at for at, node in enumerate(self.path) if holds_media(self.nodes[node].parts)), None)
        return self if end is None else self.holding({node: self.nodes[node] for node in self.path[:end]})

    def intact(self, tree: Tree) -> int:
        """How many of its first messages are as the model saw them."""
        logged, parent = tree.nodes, None
        for at, node in enumerate(self.path):
            if node >= len(logged) or self.nodes[node] is not logged[node] or logged[node].parent != parent:
                return at
            if at == 0 and not self.tools_inferred and self.tools != tree.tools_for(self.path):
                return 0
            parent = node
        return len(self.path)

    def first_reasoning(self) -> int:
        """The place of the first message that `--no-reasoning` changes."""
        nodes = enumerate(map(self.nodes.__getitem__, self.path))
        return next((at for at, n in nodes if n.reasoning or text_of(n, False) != text_of(n, True)), len(self.path))

    def for_hook(self, trace: Mapping[str, Any], reasoning: bool = True) -> dict[str, Any]:
        messages = [message_dict(self.nodes[node], reasoning) for node in self.path]
        for node, message in zip(self.path, messages, strict=True):
            message["node"] = node if node < trace["nodes"] else None
            if message["role"] == "assistant":
                message["train"] = node in self.trained
        return {"messages": messages, "tools": tool_dicts(self.tools), "trace": dict(trace)}


def new_message(role: str, content: str) -> Node:
    return Node(None, role, content, None, None, None, None, None, sampled=False, withdrawn=False, tools=None)
