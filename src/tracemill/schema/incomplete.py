"""The values of `messages.incomplete`. Each is also the reason that a view gives for leaving the reply out."""

EMPTY = "a reply is empty"
ONLY_REASONING = "a reply is only reasoning"
ABORTED = "a reply was aborted"
FILTERED = "a reply was stopped by a filter"
PAUSED = "a reply was paused"
OUT_OF_CONTEXT = "a reply ran out of context"
INVALID = "a reply broke its schema"
CUT_CALL = "a tool call was cut off"
CONTINUED = "a later call continues a reply"
INTERLEAVED = "a reply was logged inside another"
TWO_MODELS = "a reply was begun by another model"
UNKNOWN_STOP = "a reply has an unknown stop reason"
UNREAD_MASK = "a reply has a mask that is not understood"

# These two go before the `gap` of the reply itself, or of a message in its context.
HOLDS = "a reply holds "
FOLLOWS = "a reply follows "
