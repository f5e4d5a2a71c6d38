"""Each command's arguments and help. `cli/app.py` lists the commands.

A function here is a command: its parameters are the options, and its docstring is the help. It
checks the arguments, then imports the module that does the work and calls it. Importing that late
keeps `--help` quick, and spares each command the libraries of the others.

A docstring ends with `Examples:`, which `tests/cli/test_help.py` parses.
"""
