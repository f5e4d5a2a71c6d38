"""The command line: arguments and presentation.

Each command imports what it needs when it runs, so that all of them start quickly.
"""

from profiling_daemon.cli.guard import guarded


def main() -> None:
    def command() -> None:
        from profiling_daemon.cli.app import app

        app(prog_name="profiling-daemon")

    guarded(command)
