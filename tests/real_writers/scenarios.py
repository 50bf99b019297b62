"""What the mock model is asked in each scenario, and what it answers."""

from dataclasses import dataclass
from enum import StrEnum


class Ending(StrEnum):
    WHOLE = "whole"
    REFUSED = "refused"
    AT_LIMIT = "at limit"
    STREAM_ENDS = "stream ends"  # The response ends in good order, but in mid-text.
    CONNECTION_DROPS = "connection drops"
    SERVER_ERROR = "server error"


@dataclass(frozen=True)
class Reply:
    text: str = ""
    commands: tuple = ()  # Each is a call of the writer's shell tool.
    reasoning: str = ""
    server_tool: str = ""  # `code` or `search`. It runs before the text.
    ending: Ending = Ending.WHOLE


@dataclass(frozen=True)
class Scenario:
    name: str
    questions: tuple
    replies: tuple
    needs: str = ""  # What a writer or its API must have to play it.
    image_side: int = 0  # In pixels, if the first question has an image.


LOOK = Reply("I will look first.", ("echo north",))
GO_ON = "Please go on."
UNFINISHED = "The first of the three steps is to open the valve and"


def interrupted(name, ending, needs=""):
    """Returns a scenario in which a bad reply stands between good ones."""
    replies = (LOOK, Reply(UNFINISHED, ending=ending), Reply("Ask the keeper for the steps."))
    return Scenario(name, (f"List the steps for the {name}.", GO_ON), replies, needs)


SCENARIOS = [
    Scenario(
        "tool loop",
        ("Which way does the café face?", "And its garden?"),
        (
            LOOK,
            Reply(commands=("echo 'no map'; (exit 3)",)),
            Reply('It faces "north".\n\nThe map is missing: 地图.'),
            Reply("The garden faces south."),
        ),
    ),
    Scenario(
        "parallel calls",
        ("Name both rivers.",),
        (Reply("I will ask twice.", ("echo Rhine", "echo Rhone")), Reply("The Rhine and the Rhone.")),
    ),
    Scenario(
        "reasoning",
        ("Is the tide in?",),
        (
            Reply("I will read the gauge.", ("echo high",), reasoning="The gauge would tell."),
            Reply("The tide is in.", reasoning="High means in."),
        ),
    ),
    Scenario("image", ("What is in the picture?",), (LOOK, Reply("A few dots.")), "images", image_side=8),
    Scenario("large image", ("What is on the poster?",), (LOOK, Reply("Many dots.")), "images", image_side=128),
    Scenario(
        "server code",
        ("What is six times seven?", "Is that even?"),
        (Reply("It is 42.", server_tool="code"), Reply("Yes, it is even.")),
        "server code",
    ),
    Scenario(
        "server search",
        ("When does the ferry leave?", "Is that before noon?"),
        (Reply("It leaves at nine.", server_tool="search"), Reply("Yes, three hours before.")),
        "server search",
    ),
    Scenario(
        "stored history",
        ("Here is the timetable. " + "The ferry to the island leaves on the hour. " * 400, "How often is that?"),
        (Reply("I have read the timetable."), Reply("Once an hour.")),
        "stored history",
    ),
    interrupted("broken stream", Ending.STREAM_ENDS, "streams"),
    interrupted("dropped connection", Ending.CONNECTION_DROPS, "streams"),
    interrupted("refusal", Ending.REFUSED),
    interrupted("token limit", Ending.AT_LIMIT),
    Scenario("retry", ("Where is the lighthouse?",), (LOOK, Reply(ending=Ending.SERVER_ERROR), Reply("To the north."))),
]
