"""Short ways to declare a flag."""

from typing import Any

from typer import Option


def value(flag: str, metavar: str, help: str) -> Any:
    return Option(*flag.split(), metavar=metavar, help=help, show_default=False)


def switch(flag: str, help: str) -> Any:
    return Option(flag, help=help, show_default=False)
