"""How an option is declared: as a field of a struct, annotated with a `Flag`."""

from collections.abc import Callable
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import msgspec

Count = Annotated[int, msgspec.Meta(ge=1)]

# Where an option acts. `read` and `views` are cached tasks, which are given the options and keyed on those of their
# stage. `plan` is worked out in every build, and reaches tasks only through their other arguments. `run` changes how
# a build runs, never what it writes.
Stage = Literal["read", "plan", "views", "run"]


class Flag(NamedTuple):
    """The flag, the recipe key, the keyword and docs/options.md all follow from this."""

    # Its heading in `--help`.
    group: str
    # Empty for a switch.
    metavar: str
    help: str
    # An option with no stage is in every cache key.
    stage: Stage | None = None
    # A path is relative to its recipe, watched for changes, and cut to its last part in a release.
    path: bool = False
    # The name on the command line, if it is not the field's. Recipes and Python take both.
    alias: str | None = None
    # Turns the option as typed into the field's value. Raises ValueError with the cause.
    parse: Callable[[str], Any] | None = None


class Option(NamedTuple):
    name: str
    flag: Flag
    # The type of one value, without its constraints.
    type: Any = str
    repeatable: bool = False
    default: Any = None

    @property
    def spelling(self) -> str:
        return "--" + (self.flag.alias or self.name).replace("_", "-")

    @property
    def help(self) -> str:
        default = f" Default: {self.default}." if self.default and isinstance(self.default, (str, int, float)) else ""
        return f"{'Repeatable. ' * self.repeatable}{self.flag.help}{default}"


@cache
def declared(struct: type[msgspec.Struct]) -> dict[str, Option]:
    options = {}
    for field in msgspec.structs.fields(struct):
        kind, *_, flag = get_args(field.type)
        options[field.name] = Option(field.name, flag, _plain_type(kind), get_origin(kind) is tuple, field.default)
    return options


def _plain_type(kind: Any) -> Any:
    while get_origin(kind) in (Annotated, Union, UnionType, tuple):
        kind = next(part for part in get_args(kind) if part is not NoneType)
    return kind
