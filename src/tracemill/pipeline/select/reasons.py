"""Lists the reasons for which the selection leaves a whole trace out of a view."""

from enum import StrEnum

from tracemill.views.reasons import Reason


class TraceReason(StrEnum):
    """Why a view does not take a trace. The value is the text that the manifest and the decisions store."""

    # The trace says nothing of the policy.
    FAILED = "it failed"
    EPISODE_FAILED = "its episode failed"
    NOT_TRAINABLE = "its agent is not trainable"
    DROPPED = "its producer dropped it"
    REWRITTEN = "its log holds other text than the model saw and wrote"
    NO_REPLY = "it has no sampled reply"

    # It would carry the data of one split into another.
    HELD_OUT_QUESTION = "its question is held out"
    PARENT_IN_OTHER_SPLIT = "its parent is in another split"

    # It does not suit the view.
    NO_REWARD = "it has no reward"
    NO_IDEAS = "its run has no ideas"
    REJECTED_SIDE = "it is the rejected side of a logged pair"
    TASK_HAS_ROW = "another trace gave its task's row"
    NO_RIVAL = "its group has no other scored rollout"
    TIED = "its group's rewards tie"
    MIDDLING = "it is neither best nor worst"
    WORSE_SIDE = Reason.COUNTED_WITH_CHOSEN

    # An option removed it.
    WHERE = "--where"
    DROP_TRUNCATED = "--drop-truncated"
    DECONTAMINATE = "--decontaminate"
    EXCLUDE = "--exclude"
    MIN_REWARD = "--min-reward"
    BEST_OF_GROUP = "--best-of-group"
    DEDUP = Reason.DUPLICATE
    MAX_PER_TASK = "--max-per-task"
    MIN_MARGIN = "--min-margin"
    DROP_ZERO_ADVANTAGE = "--drop-zero-advantage"
    MIX = "--mix"
    TOKEN_BUDGET = "--token-budget"


# The reasons that the user asked for, and that a release therefore respects in every table.
BY_OPTION = frozenset(
    {
        TraceReason.WHERE,
        TraceReason.DROP_TRUNCATED,
        TraceReason.DECONTAMINATE,
        TraceReason.EXCLUDE,
        TraceReason.MIN_REWARD,
        TraceReason.BEST_OF_GROUP,
        TraceReason.DEDUP,
        TraceReason.MAX_PER_TASK,
        TraceReason.MIN_MARGIN,
        TraceReason.DROP_ZERO_ADVANTAGE,
        TraceReason.MIX,
        TraceReason.TOKEN_BUDGET,
    }
)
