"""`protocol` is a name that programs use too."""

import subprocess
import sys

import pytest

from tests.processes import cli
from tests.reports import inference_count, report_of

OURS = "from profiling_daemon import Gap, Runtime, connect"
THEIRS = "import protocol"
ORDERS = pytest.mark.parametrize("imports", [(OURS, THEIRS), (THEIRS, OURS)], ids=["ours first", "theirs first"])


@ORDERS
@pytest.mark.parametrize("file", ["protocol.py", "protocol/__init__.py"])
def test_a_program_keeps_its_own_protocol_module_and_is_profiled(processes, home, imports, file):
    (home / file).parent.mkdir(exist_ok=True)
    (home / file).write_text("WHOSE = 'theirs'")
    work = """
import pickle, sys
assert protocol.WHOSE == "theirs"
assert [name for name in sys.modules if name.startswith("protocol.")] == []
assert pickle.loads(pickle.dumps(Gap(1, "why"))) == Gap(1, "why")
with Runtime() as runtime, runtime.span("detect"):
    pass
"""
    (home / "app.py").write_text("\n".join(imports) + work)
    cli("run", "-o", "kept", sys.executable, "app.py")
    assert inference_count(report_of(home / "kept")) == 1


def test_a_protocol_module_that_joins_the_path_later_is_the_programs(home):
    (home / "lib").mkdir()
    (home / "lib/protocol.py").write_text("WHOSE = 'theirs'")
    source = f"{OURS}; import sys; sys.path.insert(0, 'lib'); {THEIRS}; print(protocol.WHOSE)"
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "theirs\n"


@ORDERS
def test_everyone_else_shares_one_protocol_package_with_us(imports):
    check = """
import protocol.extension, protocol.structure
from protocol.timeline import Link
assert protocol.extension.Gap is Gap
assert Link is protocol.Link
print(type(protocol.decode(0x10000, b"")).__name__)
"""
    printed = subprocess.check_output([sys.executable, "-c", "\n".join(imports) + check], text=True)
    assert printed == "Acknowledgement\n"
