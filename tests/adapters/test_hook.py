"""The start-up hook, in a Python that has nothing of ours. An empty `torch.py` stands in for a framework.

OTHER_PYTHONS may name more interpreters to try, with spaces between.
"""

import ast
import json
import os
import subprocess
import sys

import pytest

from profiling_daemon.cli import hook
from tests.adapters.environments import Environment
from tests.processes import CLI, ROOT, cli
from tests.release import Release

ADAPTERS = ROOT / "profiling_daemon/adapters"
OTHER_PYTHONS = os.environ.get("OTHER_PYTHONS", "").split()
STATE = """
import sys
own = sys.modules.get("sitecustomize")
print(sys.path, sorted(sys.modules), getattr(own, "__file__", None), sys.dont_write_bytecode)
"""
ARE_ADAPTERS_ON = "import sys, torch; print('profiling_daemon.adapters.active' in sys.modules)"


@pytest.fixture
def bare(home):
    environment = Environment(home / "venv")
    (environment.site / "torch.py").touch()
    return environment


def hooked(**variables):
    return hook.added_to({**os.environ, **variables})


@pytest.mark.parametrize("path", [None, "", "lib", ":lib"])
@pytest.mark.parametrize("own_hook", [None, "print('theirs')", "import missing", "1 / 0"])
def test_python_starts_as_it_did(bare, home, path, own_hook):
    """Its path, its modules, its `sitecustomize` (else Debian's, if it has one) and that one's errors."""
    (home / "lib").mkdir()
    if own_hook:
        (home / "lib/sitecustomize.py").write_text(own_hook)
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    if path is not None:
        variables["PYTHONPATH"] = path
    plain = bare.run(STATE, env=variables)
    ours = bare.run(STATE, env=hook.added_to(variables))
    assert (ours.stdout, ours.stderr) == (plain.stdout, plain.stderr)
    assert ("theirs" in ours.stdout) == (own_hook == "print('theirs')" and bool(path))


def test_nothing_is_loaded_until_a_framework_has_been(bare):
    (bare.site / "onnxruntime.py").write_text("raise OSError('broken')")
    source = """
        import importlib.util, sys
        assert importlib.util.find_spec("torch").origin.endswith("torch.py")
        for name, failure in [("onnxruntime", OSError), ("tflite_runtime.interpreter", ImportError)]:
            try:
                __import__(name)
            except failure:
                print(name)
        assert not [name for name in sys.modules if "profiling_daemon" in name or "socket" in name]
        import torch
        assert type(torch.__loader__).__name__ == type(torch.__spec__.loader).__name__ == "SourceFileLoader"
        assert "profiling_daemon.adapters.active" in sys.modules
    """
    result = bare.run(source, env=hooked())
    assert (result.stdout.split(), result.stderr) == (["onnxruntime", "tflite_runtime.interpreter"], "")


@pytest.mark.parametrize("file", ["early.pth", "sitecustomize.py"])
def test_a_framework_that_is_imported_at_start_up_is_seen(bare, file):
    (bare.site / file).write_text("import torch\n")
    source = "import sys; print('profiling_daemon.adapters.active' in sys.modules)"
    assert bare.run(source, env=hooked(PYTHONPATH=str(bare.site))).stdout == "True\n"


def test_all_the_library_loads_and_the_program_sees_no_other_package_of_ours(bare):
    source = """
        import importlib.util, sys, typing
        before = dict(vars(typing))
        import torch
        from profiling_daemon import *
        for name in ["protocol", "construct", "construct_typed", "typing_extensions", "numpy", "typer"]:
            assert importlib.util.find_spec(name) is None, name
        print(*sorted({name.partition(".")[0] for name in sys.modules} - sys.stdlib_module_names))
        assert vars(typing) == before
    """
    result = bare.run(source, env=hooked())
    assert set(result.stdout.split()) - {"sitecustomize", "__mp_main__"} == {"__main__", "profiling_daemon", "torch"}


@pytest.mark.parametrize("theirs_first", [True, False])
def test_the_program_keeps_its_own_modules(bare, home, theirs_first):
    names = ["protocol", "construct", "construct_typed", "typing_extensions", "cmd", "code"]
    for name in names:
        (home / f"{name}.py").write_text(f"print({name!r})")
    steps = [f"import {', '.join(names)}", ARE_ADAPTERS_ON]
    expected = [*names, "True"] if theirs_first else ["True", *names]
    result = bare.run("\n".join(steps if theirs_first else reversed(steps)), env=hooked())
    assert (result.stdout.split(), result.stderr) == (expected, "")


def test_the_programs_typing_extensions_still_works(bare):
    """A second copy that patched `typing` would take this one's "no default" for a default."""
    import typing_extensions

    (bare.site / "typing_extensions.py").symlink_to(typing_extensions.__file__)
    source = """
        import typing, typing_extensions, torch
        class Pair(typing.Generic[typing_extensions.TypeVar("A"), typing.TypeVar("B")]): pass
    """
    assert bare.run(source, env=hooked()).stderr == ""


def test_a_program_with_the_released_library_keeps_it_and_is_told(daemon, bare, home):
    Release(bare.site)
    bare.link("construct", "construct_typed")
    (bare.site / "typing_extensions.py").write_text("from typing import *")
    source = """
        import torch, profiling_daemon
        with profiling_daemon.Runtime() as runtime, runtime.span("theirs"):
            pass
    """
    (home / "app.py").write_text(source.replace("\n        ", "\n"))
    result = cli("run", bare.python, "app.py")
    assert "theirs: 1 inference" in result.stdout
    [told] = result.stderr.splitlines()
    assert f"has no adapters; upgrade {bare.site}/profiling_daemon" in told


def test_a_library_that_cannot_load_harms_nothing(bare, home):
    (home / "ctypes.py").write_text("raise RuntimeError('not here')")
    result = bare.run(ARE_ADAPTERS_ON, env=hooked())
    assert result.stdout == "False\n"
    [told] = result.stderr.splitlines()
    assert told.endswith("not profiled: not here")


@pytest.mark.parametrize("file", ["hook/sitecustomize.py", "frameworks.py", "import_watch.py"])
def test_what_the_hook_reads_parses_on_old_pythons(file):
    ast.parse((ADAPTERS / file).read_text(), feature_version=(3, 6))


@pytest.mark.parametrize("base", [sys.executable, *OTHER_PYTHONS])
def test_an_old_python_runs_unharmed_and_is_told_why(home, base):
    environment = Environment(home / "venv", base)
    (environment.site / "torch.py").touch()
    if base == sys.executable:
        (environment.site / "old.pth").write_text("import sys; sys.version_info = (3, 9, 0)\n")
    version = json.loads(environment.run("import sys; print(list(sys.version_info[:2]))").stdout)
    without_framework = environment.run(STATE, env=hooked())
    assert (without_framework.stdout, without_framework.stderr) == (environment.run(STATE).stdout, "")
    result = environment.run(ARE_ADAPTERS_ON, env=hooked())
    if version >= [3, 11]:
        assert (result.stdout, result.stderr) == ("True\n", "")
    else:
        [told] = result.stderr.splitlines()
        assert result.stdout == "False\n"
        assert told.endswith(f"not profiled: it is Python 3.{version[1]}, and profiling needs 3.11 or later")


def test_nested_commands_add_one_hook_and_no_adapters_takes_it_away(daemon, bare, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "lib")
    source = f"import os; print(os.environ['PYTHONPATH']); {ARE_ADAPTERS_ON}"
    nested = cli("exec", *CLI, "exec", bare.python, "-c", source).stdout
    assert nested.split() == [f"{ADAPTERS}/hook:lib", "True"]
    without = cli("exec", *CLI, "run", "--no-adapters", bare.python, "-c", source)
    assert without.stdout.split() == ["lib", "False"]
    assert "Because of --no-adapters, it did not look for: PyTorch" in without.stderr


def test_a_run_that_found_nothing_says_what_it_looked_for(daemon, bare):
    result = cli("run", bare.python, "-I", "-c", ARE_ADAPTERS_ON)
    assert result.stdout == "False\n"
    for words in ["no runtime connected", "PyTorch, ONNX Runtime, LiteRT", "-I, -E or -S", "m_EnableProfiling"]:
        assert words in result.stderr


@pytest.mark.parametrize(
    ("options", "warned"),
    [("-uE -c pass", True), ("-X dev -S -c pass", True), ("-XIES -c pass -I", False), ("/dev/null -I", False)],
)
def test_exec_warns_of_an_option_that_keeps_it_out(options, warned):
    assert ("keeps the adapters out" in cli("exec", sys.executable, *options.split()).stderr) == warned


def test_the_help_of_run_leads_with_what_it_profiles():
    first_paragraph = subprocess.check_output([*CLI, "run", "--help"], text=True).split("\n\n")[1]
    assert "PyTorch, ONNX Runtime, LiteRT" in first_paragraph
