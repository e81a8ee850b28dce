"""`run --pty`, from a real terminal."""

import contextlib
import fcntl
import os
import select
import subprocess
import termios

import pytest

from support.broker import wait_until
from support.cluster import CPLANE

SHELL = ("env", "PS1=ready> ", "bash", "--norc", "--noprofile")


class Terminal:
    def __init__(self, cluster, *words):
        self.master, self.slave = os.openpty()
        termios.tcsetwinsize(self.master, (30, 100))
        self.settings = termios.tcgetattr(self.slave)
        self._unread = b""
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.slave)
        take = lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)  # noqa: E731
        self.command = cluster.popen("run", *words, **streams, start_new_session=True, preexec_fn=take)

    def type(self, keys, then=None):
        os.write(self.master, keys.encode())
        if then:
            self.expect(then)

    def expect(self, text):
        def has_come():
            while select.select([self.master], [], [], 0)[0]:
                self._unread += os.read(self.master, 65536)
            return text.encode() in self._unread

        with contextlib.ExitStack() as on_failure:
            on_failure.callback(lambda: print(self._unread))
            wait_until(has_come, repr(text), 20)
            on_failure.pop_all()
        self._unread = self._unread.partition(text.encode())[2]

    @property
    def is_restored(self):
        return termios.tcgetattr(self.slave) == self.settings


@pytest.fixture
def terminal(site):
    opened = []
    yield lambda *words: opened.append(Terminal(site, *words)) or opened[-1]
    for each in opened:
        os.close(each.master)
        os.close(each.slave)


def work_in(shell):
    # What is expected never appears in what is typed, which the terminal echoes.
    shell.type("echo $((6 * 7)) $(stty size) $(tty | cut -c -9)\r", "42 30 100 /dev/pts/\r\n")
    assert not shell.is_restored
    shell.type("sh -c 'echo a$0; exec sleep 99' sleep\r", "asleep")
    shell.type("\x03", "ready> ")
    shell.type("echo code $?\r", "code 130")
    shell.type("sh -c 'echo a$0; exec sleep 99' gain\r", "again")
    shell.type("\x1a", "Stopped")
    shell.type("bg; kill %1; wait; echo $((1 + 1))done\r", "2done")
    shell.type("""sh -c 'trap "stty size; exit" WINCH; echo a$0; while :; do sleep 0.02; done' rmed\r""", "armed")
    termios.tcsetwinsize(shell.master, (41, 123))
    shell.expect("41 123")


def test_typing_ctrl_c_job_control_and_resizing_reach_the_node_and_the_terminal_is_restored(terminal):
    shell = terminal("--pty", *SHELL)
    shell.expect("ready> ")
    wait_until(lambda: not shell.is_restored, "raw mode")
    work_in(shell)
    shell.type("exit 7\r")
    assert (shell.command.wait(20), shell.is_restored) == (7, True)


def test_a_step_on_another_node_has_a_terminal_too(terminal):
    shell = terminal("-N", 2, "--pty", "sh", "-c", '[ $CPLANE_RANK = 1 ] || srun -r 1 --pty "$@"', "sh", *SHELL)
    shell.expect("ready> ")
    shell.type("echo step $CPLANE_STEP_ID.\r", "step 1.")
    work_in(shell)
    shell.type("\x04")
    assert (shell.command.wait(20), shell.is_restored) == (0, True)


@pytest.mark.parametrize("how", ["cancel", "terminate", "escape"])
def test_the_terminal_is_restored_however_the_session_ends(site, terminal, how):
    shell = terminal("--pty", *SHELL)
    shell.expect("ready> ")
    wait_until(lambda: not shell.is_restored, "raw mode")
    (job,) = site.client.jobs()
    ends = {"cancel": lambda: site.client.cancel(job.id), "escape": lambda: shell.type("\r~.")}
    ends.get(how, shell.command.terminate)()
    assert (shell.command.wait(20), shell.is_restored, site.job(job.id).state) == (143, True, "cancelled")


def test_piped_input_is_typed_and_its_end_is_ctrl_d(site):
    done = subprocess.run([CPLANE, "run", "--pty", "wc", "-c"], input=b"ab\nc", env=site.env, capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"ab\r\nc4\r\n")
