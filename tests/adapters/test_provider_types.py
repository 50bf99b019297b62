"""Whatever the providers' own packages define has a stated handling, so a newer package shows what is missing."""

from typing import Annotated, Literal, Required, get_args, get_origin, get_type_hints

import pytest
from support import needs_module

from tracemill.model.incomplete import Incomplete
from tracemill.providers.blocks import HANDLING
from tracemill.providers.frameworks import response_of
from tracemill.providers.stop_reasons import why_unfinished

BLOCKS = """
    openai.types.responses:ResponseOutputItem openai.types.responses:ResponseInputItemParam
    openai.types.responses:ResponseInputContent openai.types.responses.response_output_message:Content
    openai.types.chat:ChatCompletionContentPartParam
    openai.types.chat.chat_completion_assistant_message_param:ContentArrayOfContentPart
    anthropic.types:ContentBlock anthropic.types:ContentBlockParam
    anthropic.types.beta:BetaContentBlock anthropic.types.beta:BetaContentBlockParam
""".split()
STOP_REASONS = """
    anthropic.types:StopReason anthropic.types.beta:BetaStopReason openai.types.responses:ResponseStatus
    openai.types.responses.response:IncompleteDetails.reason openai.types.chat.chat_completion:Choice.finish_reason
    openai.types.chat.chat_completion_chunk:Choice.finish_reason openai.types:CompletionChoice.finish_reason
""".split()


def field(model, name):
    return model.model_fields[name].annotation if hasattr(model, "model_fields") else get_type_hints(model)[name]


def words(kind):
    """The literals of a union, and of the `type` of each class in it."""
    if get_origin(kind) is Literal:
        return set(get_args(kind))
    if get_origin(kind):
        members = get_args(kind)[:1] if get_origin(kind) in (Annotated, Required) else get_args(kind)
        return set().union(*map(words, members))
    return set() if kind is type(None) else words(field(kind, "type"))


def defined(place):
    module, _, names = place.partition(":")
    name, *fields = names.split(".")
    kind = getattr(needs_module(module), name)
    found = words(field(kind, *fields) if fields else kind)
    assert len(found) > 1
    return found


@pytest.mark.parametrize("place", BLOCKS)
def test_every_block_and_item_has_a_handling(place):
    assert defined(place) - HANDLING.keys() == set()


@pytest.mark.parametrize("place", STOP_REASONS)
def test_every_stop_reason_has_a_meaning(place):
    assert [reason for reason in defined(place) if why_unfinished(reason) == Incomplete.UNKNOWN_STOP] == []


def test_a_traced_output_of_responses_items_is_read_as_such():
    items = [{"type": "reasoning", "summary": []}, {"type": "function_call", "call_id": "c", "name": "f"}]
    assert response_of(items) == {"output": items}
