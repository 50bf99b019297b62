"""Lists the function that makes the rows of each view that options/outputs.py declares."""

from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa

from tracemill.model.columns import Row
from tracemill.model.conversation import Conversation
from tracemill.views import chains, ideas, preference, rl, rl_tree, text
from tracemill.views.reasons import LeftOut
from tracemill.views.tokens.sft_tokens import sft_tokens
from tracemill.views.view_input import ViewInput
from tracemill.views.vision import vision

Rows = Iterable[Row | LeftOut]

# The views whose rows train the replies of a branch. Each is given every branch, edited and fitted to the limit.
BRANCH_MAKERS: dict[str, Callable[[ViewInput, Conversation], Rows]] = {
    "sft": text.sft,
    "chat": text.chat,
    "vision": vision,
    "sft-tokens": sft_tokens,
    "kto": text.kto,
}

# The other views are given each trace once.
TRACE_MAKERS: dict[str, Callable[[ViewInput], Rows]] = {
    "rl": rl.rl,
    "rl-tree": rl_tree.rl_tree,
    "preference": preference.preference,
    "prompts": text.prompts,
    "ideation": ideas.ideation,
    "skills": ideas.skills,
}

# Some views also have a quicker way to the same rows, for the traces that are a single chain of messages.
CHAIN_MAKERS: dict[str, Callable[[chains.Chains, np.ndarray], tuple[np.ndarray, pa.Table]]] = {
    "sft": chains.sft,
    "rl": chains.rl,
}
