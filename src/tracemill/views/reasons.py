"""Names the reasons for which a view leaves out a reply, a row or a trace."""

from enum import StrEnum
from typing import NamedTuple

from tracemill.folder.manifest import Manifest, ViewEntry


class Reason(StrEnum):
    """A reason, whose value is the text that manifests and decisions store. `{}` stands for a detail.

    Those that reading finds are in `model/incomplete.py`.
    """

    # An option asked for it.
    MASK = "--mask"
    TRANSFORM = "--transform"
    TOO_LONG = "--max-tokens"
    MIN_KEPT = "--min-kept"
    MIN_REWARD = "--min-reward"
    MIN_MARGIN = "--min-margin"
    BEST_OF_GROUP = "--best-of-group"
    ZERO_ADVANTAGE = "--drop-zero-advantage"
    DUPLICATE = "--dedup"
    WHERE = "--where"
    DROP_TRUNCATED = "--drop-truncated"
    DECONTAMINATE = "--decontaminate"
    EXCLUDE = "--exclude"
    VERDICT = "--verdicts"
    BAD_REPLY = "a reply was judged bad"
    MAX_PER_TASK = "--max-per-task"
    MIX = "--mix"
    TOKEN_BUDGET = "--token-budget"

    # The trace says nothing of the policy.
    FAILED = "it failed"
    EPISODE_FAILED = "its episode failed"
    NOT_TRAINABLE = "its agent is not trainable"
    DROPPED = "its producer dropped it"
    REWRITTEN = "its log holds other text than the model saw and wrote"
    NO_REPLY = "it has no sampled reply"

    # The trace would carry the data of one split into another.
    HELD_OUT_QUESTION = "its question is held out"
    PARENT_IN_OTHER_SPLIT = "its parent is in another split"

    # The trace does not suit the view.
    NO_REWARD = "it has no reward"
    REJECTED_SIDE = "it is the rejected side of a logged pair"
    TASK_HAS_ROW = "another trace gave its task's row"

    # The text views.
    NO_PROMPT = "a reply has nothing before it"
    BEHIND_MEDIA = "a reply follows an image or another attachment"
    FORGED_TURN = "a text spells one of the model's turn tokens (sft-tokens keeps it as text)"
    NO_COUNTERPART = "a call has no counterpart in --toolset"
    UNGROUNDED = "a reply quotes text that its row would lack"
    BAD_IMAGE = "a reply follows an image that is corrupt or too large"
    ALL_WITHDRAWN = "every reply was withdrawn"

    # Preference pairs. The first is no loss: the trace is the worse side, and is counted with the better one.
    COUNTED_WITH_CHOSEN = "counted with the chosen side"
    NO_RIVAL = "its group has no other scored rollout"
    TIED = "its group's rewards tie"
    MIDDLING = "it is neither best nor worst"
    SAME_REPLIES = "the best and worst rollouts give the same replies"
    DIFFERENT_PROMPTS = "the best and worst rollouts differ before any reply does"

    # Ideas.
    NO_IDEAS = "its run has no ideas"
    NO_HYPOTHESIS = "an idea has no hypothesis"
    NO_OUTCOME = "an idea has no outcome to trust"
    NO_SCORED_IDEA = "a reply proposed no scored idea"
    UNKNOWN_TRUNK = "the trunk that its ideas started from is unknown"
    NO_SIBLINGS = "no two sibling ideas were scored"
    SIBLINGS_TIE = "sibling ideas tie"

    # Recorded tokens.
    NO_TOKEN_IDS = "no token ids were recorded"
    NO_PROMPT_IDS = "the prompt's token ids were not recorded"
    NO_ADVANTAGE = "no advantage was recorded"
    ARRAYS_DISAGREE = "its arrays disagree in length ({})"

    # Chat templates.
    NO_TEMPLATE = "the template is missing: the tokenizer has none, and --chat-template gives none"
    TEMPLATE_RAISED = "the template raised an error: {}"
    TEMPLATE_DROPS = "the template drops {}"
    PREFIX_RULE = "the template breaks the prefix rule: a reply does not start with its own prompt"

    def about(self, detail: str) -> str:
        """Returns the text to store, with its detail filled in."""
        return self.format(detail)

    @classmethod
    def of(cls, stored: str) -> "Reason | None":
        """Returns the member that a stored text was made from, or None if it came from reading."""
        for reason in cls:
            before, has_detail, after = reason.partition("{}")
            if stored == reason or (has_detail and stored.startswith(before) and stored.endswith(after)):
                return reason
        return None


# No user expects these, so a build warns of them.
FAULTS = frozenset(
    (Reason.ARRAYS_DISAGREE, Reason.NO_TEMPLATE, Reason.TEMPLATE_RAISED, Reason.TEMPLATE_DROPS, Reason.PREFIX_RULE)
)

# The user asked for a trace to go for these, so a release leaves it out of the tables too. A mask is not among them,
# since it only says which replies to train.
BY_OPTION = frozenset(
    (
        Reason.TRANSFORM,
        Reason.TOO_LONG,
        Reason.MIN_KEPT,
        Reason.MIN_REWARD,
        Reason.MIN_MARGIN,
        Reason.BEST_OF_GROUP,
        Reason.ZERO_ADVANTAGE,
        Reason.DUPLICATE,
        Reason.WHERE,
        Reason.DROP_TRUNCATED,
        Reason.DECONTAMINATE,
        Reason.EXCLUDE,
        Reason.VERDICT,
        Reason.MAX_PER_TASK,
        Reason.MIX,
        Reason.TOKEN_BUDGET,
    )
)


class LeftOut(NamedTuple):
    """What a view yields in place of a row that it could not make."""

    # A `Reason`, or a value of the column `messages.incomplete`.
    reason: str


def lost_replies_to_media(view: ViewEntry) -> bool:
    """Returns whether a view left out any reply because it follows an image or another attachment."""
    return Reason.BEHIND_MEDIA in (*view["traces_left_out"], *view["rows_left_out"])


def vision_advice(manifest: Manifest) -> list[str]:
    """Names the view `vision` if a build's text views left replies out for their images."""
    blind = [view for view, entry in manifest["views"].items() if lost_replies_to_media(entry)]
    if not blind or "vision" in manifest["views"]:
        return []
    return [f"Replies behind images are left out of {', '.join(blind)}; --view vision trains them"]
