"""Make Typer's flags from the declared options, and group them in `--help`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

import typer
from typer.core import TyperCommand

from tracemill.options.building import GROUPS
from tracemill.options.parsing import Option

Command = TypeVar("Command", bound=Callable[..., None])


def value(flag: str, metavar: str, help: str, group: str | None = None) -> Any:
    """A switch has no metavar."""
    return typer.Option(*flag.split(), metavar=metavar or None, help=help, show_default=False, rich_help_panel=group)


def with_flags(options: Mapping[str, Option]) -> Callable[[Command], Command]:
    """Puts a flag for each option in the place of a command's `**given`. One that was not given is None."""

    def decorate(command: Any) -> Any:
        *parameters, _ = inspect.signature(command).parameters.values()
        for name, option in options.items():
            kind: Any = option.type if option.type in (bool, int, float) and not option.flag.parse else str
            flag = value(option.spelling, option.flag.metavar, option.help, option.flag.group)
            hint = Annotated[(list[kind] if option.repeatable else kind) | None, flag]  # type: ignore[valid-type]
            parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint))
        command.__signature__ = inspect.Signature(parameters)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


class GroupedHelp(TyperCommand):
    """Typer groups flags only through Rich, whose import would double the time of `--help`."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {title: [] for title in ("Arguments", *GROUPS, "Options")}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
                groups[getattr(parameter, "rich_help_panel", None) or usual].append(record)
        for title in filter(groups.get, groups):
            with formatter.section(title):
                formatter.write_dl(groups[title])
