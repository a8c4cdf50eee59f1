"""One live run to a folder."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hf_clm import UserError
from hf_clm.checkpoints import lock
from hf_clm.checkpoints.run_folder import RunFolder
from hf_clm.system import ownership
from tests import support

OUT = Path("out")
LOCK_FILE = OUT / "_lock"
# It holds the lock, and forks two children as a data loader would: one leaves the block, and one lives on.
HOLDER = """
import os, sys
from pathlib import Path
from hf_clm.checkpoints import lock

with lock.locked(Path("out")):
    leaver = os.fork()
    if leaver == 0:
        sys.exit()
    assert os.waitpid(leaver, 0)[1] == 0
    if os.fork() == 0:
        print("ready", flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def _short_wait(monkeypatch):
    monkeypatch.setattr(lock, "_TIMEOUT_SECONDS", 0.1)


def is_free():
    try:
        with RunFolder(OUT).locked():
            return True
    except UserError as error:
        assert "out is in use by another run that is still running" in str(error)
        return False


def test_a_second_run_is_kept_out_until_the_first_ends():
    with RunFolder(OUT).locked():
        assert not is_free()
        assert LOCK_FILE.exists()
    assert is_free()


def test_a_run_that_writes_nothing_leaves_nothing():
    with pytest.raises(UserError, match="refused"), RunFolder(Path("new/deep/out")).locked():
        raise UserError("refused")
    assert os.listdir() == []


def test_a_run_leaves_an_empty_lock_file_that_its_record_does_not_list():
    folder = RunFolder(OUT)
    with folder.locked():
        folder.update(identity={})
    assert sorted(os.listdir(OUT)) == [ownership.RECORD, "_lock", "run.json"]
    assert LOCK_FILE.read_bytes() == b""
    assert list(folder.written().checksums) == ["run.json"]
    assert is_free()


@pytest.mark.parametrize("is_a_link", [False, True])
def test_a_users_file_under_the_locks_name_is_not_changed(is_a_link):
    OUT.mkdir()
    if is_a_link:
        LOCK_FILE.symlink_to("../notes")
    LOCK_FILE.write_text("mine")
    before = support.contents(".")
    with RunFolder(OUT).locked():
        assert not is_free()
    assert support.contents(".") == before
    assert LOCK_FILE.is_symlink() == is_a_link


def test_runs_of_this_and_of_earlier_releases_keep_each_other_out():
    OUT.mkdir()
    with open(LOCK_FILE, "a") as file:
        with RunFolder(OUT).locked(), pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert not is_free()


def test_forked_children_neither_free_the_lock_nor_keep_it_after_a_kill():
    environment = {**os.environ, "PYTHONPATH": str(support.ROOT)}
    command = [sys.executable, "-c", HOLDER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as holder:
        assert holder.stdout.readline() == b"ready\n"
        assert not is_free()
        holder.kill()
        assert holder.wait() == -signal.SIGKILL
        assert is_free()


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP])
def test_a_file_system_without_locks_gets_a_warning_on_every_start(number, monkeypatch, capsys):
    def flock(descriptor, operation):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    assert is_free()
    assert os.listdir() == []
    for start in range(2):
        folder = RunFolder(OUT)
        with folder.locked():
            folder.update(start=start)
    assert folder.read()["start"] == 1
    assert LOCK_FILE.read_bytes() == b""
    assert capsys.readouterr().err.count("warning: out cannot be locked here.") == 3


@pytest.mark.parametrize("obstacle", ["a file in place of the folder", "a folder in place of the lock"])
def test_a_folder_that_cannot_be_written_is_named(obstacle):
    if obstacle == "a file in place of the folder":
        OUT.touch()
    else:
        LOCK_FILE.mkdir(parents=True)
    with pytest.raises(UserError, match=r"cannot write to the run folder out \(.*out.*\)"), RunFolder(OUT).locked():
        pass
