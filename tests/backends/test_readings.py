"""Files of /proc that are kept open between readings."""

import os

import psutil
import pytest

from profiling_daemon.backends.readings import close_reread_files, reread_proc
from tests.waiting import wait_until


@pytest.fixture(autouse=True)
def _none_open():
    close_reread_files()
    yield
    close_reread_files()


def test_a_file_that_is_kept_open_gives_new_readings_until_its_process_ends(processes):
    program = processes.python("while True: pass")
    path = f"/proc/{program.pid}/schedstat"
    first = reread_proc(path)
    wait_until(lambda: reread_proc(path) != first)
    program.kill()
    program.wait()
    with pytest.raises(FileNotFoundError):
        reread_proc(path)


def test_few_files_stay_open_and_all_can_be_closed(home):
    def still_open():
        return {os.path.basename(file.path) for file in psutil.Process().open_files() if str(home) in file.path}

    for name in map(str, range(100)):
        (home / name).write_text(name)
        assert reread_proc(name) == name.encode()
        assert reread_proc("0") == b"0"
    assert still_open() == {"0", *map(str, range(69, 100))}
    close_reread_files()
    assert not still_open()
