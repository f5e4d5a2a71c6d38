"""Lays out a command's `--help` for people: with examples, and without Python's types."""

import inspect
from typing import Any

from typer.core import TyperArgument, TyperCommand

_EXAMPLES = "\nExamples:\n"


class Command(TyperCommand):
    """Its function's docstring ends with a section `Examples:`, which is shown last, as written.

    Contexts and formatters are `Any`, since Typer's versions take them from different packages.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.help, _, examples = inspect.cleandoc(self.help or "").partition(_EXAMPLES)
        self.examples = [line.strip() for line in examples.splitlines()]

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *map(_usage, self._arguments())]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        arguments = [(_usage(argument), argument.help or "") for argument in self._arguments()]
        options = [
            parameter.get_help_record(ctx)
            for parameter in self.get_params(ctx)
            if not isinstance(parameter, TyperArgument)
        ]
        for title, rows in (("Arguments", arguments), ("Options", list(filter(None, options)))):
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows, col_max=26)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Examples"):
            for line in self.examples:
                formatter.write(f"  {line}\n")

    def _arguments(self) -> list[TyperArgument]:
        return [parameter for parameter in self.params if isinstance(parameter, TyperArgument)]


def _usage(argument: TyperArgument) -> str:
    text = f"{argument.metavar}..." if argument.nargs == -1 else str(argument.metavar)
    return text if argument.required else f"[{text}]"
