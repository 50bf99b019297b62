"""A whole rollout logged as one sequence of token ids, with a mask over the sampled ones."""

from collections.abc import Mapping

import numpy as np

from tracemill.errors import BadRecord
from tracemill.folder.schema.tables import Call, Message, Trace
from tracemill.model.arrays import named


class Tokens:
    """Each stream is given with a value for every token, for all but the first, or for the sampled ones only."""

    def __init__(self, ids: np.ndarray, mask: np.ndarray, streams: Mapping[str, np.ndarray]) -> None:
        if len(mask) != len(ids):
            raise BadRecord(f"the loss mask has {len(mask)} values for {len(ids)} token ids")
        self.ids, self.mask = ids, mask
        self.streams = {name: self._sampled(name, values) for name, values in streams.items()}
        # Where each stretch of sampled tokens starts and ends.
        self.replies: list[list[int]] = (
            np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()
        )

    def attach(self, trace: Trace) -> None:
        """Give each reply its stretch. If they do not pair up, the text is not known to match, and serves no view."""
        nodes = [node for node, message in enumerate(trace.messages) if message.sampled]
        if not nodes or not self.replies:
            trace.dropped = trace.dropped or "its loss mask selects no reply"
            return
        ends = [*(end for _, end in self.replies[:-1]), len(self.ids)]
        if len(nodes) != len(ends):
            for node in nodes[:-1]:
                trace.messages[node].sampled = False
            nodes, ends, trace.rewritten = nodes[-1:], ends[-1:], True
        start = done = 0
        for node, end in zip(nodes, ends, strict=True):
            message = trace.messages[node]
            message.token_ids, message.mask = self.ids[start:end], self.mask[start:end]
            sampled = int(np.count_nonzero(message.mask))
            set_streams(message, {name: values[done : done + sampled] for name, values in self.streams.items()})
            trace.calls.append(Call(node=node, input_tokens=start + int(message.mask.argmax()), output_tokens=sampled))
            start, done = end, done + sampled

    def _sampled(self, name: str, values: np.ndarray) -> np.ndarray:
        if len(values) == len(self.mask):
            return np.compress(self.mask, values)
        if len(values) == len(self.mask) - 1 and not self.mask[0]:
            return np.compress(self.mask[1:], values)
        if len(values) == (sampled := np.count_nonzero(self.mask)):
            return values
        raise BadRecord(
            f"`{name}` has {len(values)} values for {len(self.mask)} tokens, of which {sampled} are sampled"
        )


def set_streams(reply: Message, streams: dict[str, np.ndarray]) -> None:
    """Each stream has one value for each sampled token."""
    reply.logprobs, reply.advantages = streams.pop("logprobs", None), streams.pop("advantages", None)
    reply.arrays = [*(reply.arrays or ()), *(named(name, values) for name, values in streams.items())] or None
