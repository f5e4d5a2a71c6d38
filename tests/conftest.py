import compileall
import contextlib
import gc
import os
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests import warm_start
from tests.builds import INSTALLED
from tests.peers import FakeRuntime, RawClient
from tests.processes import ROOT, Classifier, Daemon, Namespace, Processes

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy's threads spin at each import
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # under nohup, every process that a test starts would ignore it
signal.signal(signal.SIGINT, signal.default_int_handler)  # a script's background job inherits SIGINT as ignored


def pytest_sessionstart():
    """Tests start our command hundreds of times, and under PYTHONDONTWRITEBYTECODE each would compile it anew."""
    if "PYTEST_XDIST_WORKER" not in os.environ:
        for package in ("profiling_daemon", "protocol"):
            compileall.compile_dir(ROOT / package, quiet=2)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that the tests import


def pytest_sessionfinish(session):
    """CI installs everything, so there a test that skips, for whatever reason, fails the run."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") and reporter and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session", autouse=True)
def _warm_start():
    """Must run before any `home`. A test ends every process that has its `home` in the environment."""
    warm_start.enable()


@pytest.fixture(autouse=True)
def home(monkeypatch):
    """A directory short enough for sockets. Every default address leads here, away from the machine's own daemon."""
    with tempfile.TemporaryDirectory(prefix="pd-") as directory:
        for name in [name for name in os.environ if name.startswith("PROFILING_DAEMON_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("XDG_RUNTIME_DIR", directory)
        monkeypatch.setenv("PROFILING_DAEMON_ADDRESS", f"unix:{directory}/clients")
        monkeypatch.setenv("PROFILING_DAEMON_RUNTIME_ADDRESS", f"unix:{directory}/runtimes")
        monkeypatch.chdir(directory)
        yield Path(directory)


@pytest.fixture
def processes(home):
    with contextlib.closing(Processes(home)) as started:
        yield started


@pytest.fixture
def serve(processes):
    """Starts a daemon, and returns once it listens."""
    return lambda *args, **options: Daemon(processes, *args, **options).start()


@pytest.fixture
def daemon(serve):
    return serve()


@pytest.fixture
def cold_daemon(serve):
    """A daemon in an interpreter of its own, for tests of its memory."""
    return serve(warm=False)


@pytest.fixture
def fake(home):
    """Connects a runtime that the test speaks for."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(FakeRuntime(home / "runtimes", *args, **options))


@pytest.fixture
def raw(home):
    """Connects a host that reads only when the test tells it to."""
    with contextlib.ExitStack() as stack:
        yield lambda *commands: stack.enter_context(RawClient(home / "clients", *commands))


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """A directory for compiled programs, which all workers of this run share."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session")
def classifier_path(compiled):
    """The example, compiled for the machine's own Arm NN."""
    return INSTALLED.compile_example(compiled)


@pytest.fixture
def build():
    """The Arm NN that `classifier` runs on. A test chooses others with `tests.builds.on`."""
    return INSTALLED


@pytest.fixture
def classifier_command(build, compiled):
    """The words that start the example. Its options may follow."""
    return build.command(build.compile_example(compiled))


@pytest.fixture
def namespace(processes):
    """Arm NN's socket has a fixed name, so each test gets a network namespace in which to use it."""
    return Namespace(processes)


@pytest.fixture
def armnn(serve, namespace, classifier_command):
    """A daemon on Arm NN's socket."""
    return serve(namespace=namespace)


@pytest.fixture
def classifier(processes, namespace, classifier_command):
    """Starts real Arm NN, and returns once its network has loaded."""
    return lambda **options: Classifier(processes, namespace.command(*classifier_command), **options)
