import dataclasses
import json
import re

import pytest

from profiling_daemon import ProfilingError
from profiling_daemon.daemon.config import Config, Limits, load
from tests.processes import ROOT, cli

EXAMPLE = ROOT / "systemd/config.toml"


def loaded(home, content):
    (home / "config").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load(home / "config")


def test_the_example_shows_every_key_and_the_true_defaults(home):
    assert load(EXAMPLE) == Config()
    text = re.sub(r"^#(?=\S)", "", EXAMPLE.read_text(), flags=re.MULTILINE)
    config = loaded(home, text)
    assert (config.limits, config.tls, config.backends) == (Limits(), home / "tls", {"disk": {"path": "/var"}})
    for field in dataclasses.fields(Limits):
        [default] = re.findall(rf'^{field.name} = "?(\w+)', text, re.MULTILINE)
        assert f"| `{field.name}` | {default} |" in (ROOT / "docs/configuration.md").read_text()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("lisen = []", "unknown key 'lisen'; did you mean 'listen'?"),
        ("[limits]\nclient = 3", "did you mean 'limits.clients'?"),
        ("clients = 3", "belongs under [limits]"),
        ("[limits]\nlog_level = 'info'", "belongs above the first [table]"),
        ("log_level = 'warn'", "did you mean 'warning'?"),
        ("[limits]\nclients = 0", "limits.clients: 0 is out of range; the nearest valid value is 1"),
        ("[limits]\nclients = '3'", "without quotes"),
        ("[limits]\nhandshake_time = 10", "such as 10ms"),
        ("listen = ['localhost:80']", "tcp:HOST:PORT"),
        ("listen = [", "is not valid TOML"),
        ("log_level = 'info'".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_mistake_is_named(home, content, message):
    with pytest.raises(ProfilingError, match=re.escape(message)):
        loaded(home, content)


def test_a_file_from_windows_reads_the_same(home):
    assert loaded(home, "\ufeff[limits]\r\nclient_queue = '2 MiB'\r\n").limits == Limits(client_queue=2 << 20)


def test_flags_override_the_file(home):
    loaded(home, "listen = 'tcp:127.0.0.1:1'\ncounters_with_timeline = true\nlog_level = 'error'")
    flags = ["--listen", "unix:/a", "--no-counters-with-timeline"]
    settings = json.loads(cli("serve", "--check", "--config", "config", *flags).stdout)
    assert [settings[key] for key in ("listen", "counters_with_timeline", "log_level")] == [["unix:/a"], False, "error"]
