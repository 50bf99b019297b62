"""Makes Typer's flags from the declared options, and lays out `--help`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

import typer
from typer.core import TyperCommand

from tracemill.options.building import GROUPS
from tracemill.options.parsing import ADVANCED, Option

Command = TypeVar("Command", bound=Callable[..., None])


def flag(names: str, metavar: str, help: str, group: str | None = None) -> Any:
    """Declares a flag with these space-separated names. A switch has an empty `metavar`."""
    return typer.Option(*names.split(), metavar=metavar or None, help=help, show_default=False, rich_help_panel=group)


def argument(metavar: str, help: str) -> Any:
    """Declares a positional argument."""
    return typer.Argument(metavar=metavar, help=help, show_default=False)


def help_text(summary: str, *examples: str) -> str:
    """Returns the opening of a command's `--help`: what it does, and then examples."""
    # Typer does not rewrap a paragraph that opens with this character.
    return f"{summary}\n\n\b\nExamples:\n" + "\n".join(f"  {example}" for example in examples)


def with_flags(options: Mapping[str, Option]) -> Callable[[Command], Command]:
    """Returns a decorator that replaces a command's `**given` with a flag for each option, None by default."""

    def decorate(command: Any) -> Any:
        *parameters, _ = inspect.signature(command).parameters.values()
        for name, option in options.items():
            # Typer checks only plain numbers and switches. `parse_options` checks the rest, as it does for recipes.
            is_plain = option.type in (bool, int, float) and not option.flag.parse
            kind: Any = option.type if is_plain else str
            kind = list[kind] if option.repeatable else kind
            declaration = flag(option.spelling, option.flag.metavar, option.help, option.heading)
            hint = Annotated[kind | None, declaration]
            parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint))
        command.__signature__ = inspect.Signature(parameters)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


class GroupedHelp(TyperCommand):
    """A command whose `--help` lists flags under headings.

    Typer can do that only through Rich, whose import would double the time of `--help`.
    """

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """Returns the words of the usage line, with each argument spelled as it was declared."""
        return ["[OPTIONS]", *(each.metavar or "" for each in self.params if each.param_type_name == "argument")]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Writes the arguments, then the flags by topic, and the advanced ones last."""
        groups: dict[str, list[tuple[str, str]]] = {title: [] for title in ("Arguments", *GROUPS, "Options", ADVANCED)}
        for parameter in self.get_params(ctx):
            if parameter.param_type_name == "argument":
                groups["Arguments"].append((parameter.metavar or "", getattr(parameter, "help", "")))
            elif record := parameter.get_help_record(ctx):
                groups[getattr(parameter, "rich_help_panel", None) or "Options"].append(record)
        for title, records in groups.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)
