"""Every command's help reads well and has examples that parse. A new command is found here by itself."""

import re
import shlex

import pytest
import typer.main
from typer.testing import CliRunner

from profiling_daemon.cli.app import app

COMMANDS = typer.main.get_command(app).commands
EACH_COMMAND = pytest.mark.parametrize("name", COMMANDS)


def help_of(*words):
    result = CliRunner().invoke(app, [*words, "--help"], prog_name="profiling-daemon", terminal_width=80)
    assert result.exit_code == 0
    return result.stdout


@EACH_COMMAND
def test_help_fits_80_columns_and_shows_no_python(name):
    text = help_of(name)
    assert [line for line in text.splitlines() if len(line) > 80] == []
    assert re.findall(r"<[^ ]+>|[<>]=|\{.*\}|\b(?:None|TEXT|INTEGER|FLOAT|RANGE)\b", text) == []
    assert [parameter.name for parameter in COMMANDS[name].params if not (parameter.help or parameter.hidden)] == []


@EACH_COMMAND
def test_help_has_examples_that_parse(name):
    examples = help_of(name).partition("\nExamples:\n")[2].splitlines()
    assert examples
    for example in examples:
        program, command, *arguments = shlex.split(example)
        assert (program, command) == ("profiling-daemon", name)
        COMMANDS[name].make_context(name, arguments)  # raises for whatever the command would refuse to parse


def test_the_list_of_commands_cuts_no_sentence_short():
    rows = help_of().partition("\nCommands:\n")[2].splitlines()
    assert len(rows) == len(COMMANDS)
    assert [row for row in rows if row.endswith("...")] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["record", "-o", "x", "--pid", "0"], "'0' is not a whole number from 1 to 4294967295"),
        (["certs", "x", "--host", "a", "--days", "3651"], "'3651' is not a whole number from 1 to 3650"),
    ],
)
def test_a_number_out_of_range_is_refused_in_words(arguments, message):
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 2
    assert message in result.stderr
