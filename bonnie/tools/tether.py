"""Runs a program so that neither it nor anything that it starts outlives its use, or Bonnie.

This file is also the script that stands between the two, so it imports nothing of Bonnie's.
"""

import _thread
import json
import os
import resource
import signal
import stat
import sys
import time

ORDERS = "BONNIE_TETHER"
WATCH_SECONDS = 0.05
_PR_SET_CHILD_SUBREAPER = 36


def tethered(
    command: list[str], environment: dict[str, str], limits: dict[int, int] | None = None
) -> tuple[list[str], dict[str, str]]:
    """The command and environment to start in a new session. SIGTERM to it ends everything.

    The program gets exactly `environment`, and `limits` as its resource limits.
    """
    orders = {"parent": os.getpid(), "environment": environment, "limits": list((limits or {}).items())}
    return [sys.executable, "-I", "-S", "-Xutf8", __file__, *command], {ORDERS: json.dumps(orders)}


def _become(command: list[str], environment: dict[str, str], limits: list[tuple[int, int]]) -> None:
    try:
        os.setpgid(0, 0)
        if os.geteuid() == 0 and stat.S_ISFIFO(os.fstat(1).st_mode):
            os.fchmod(1, 0o622)  # so that `> /dev/stdout` works after a step down from root
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and that is inherited
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        for kind, wanted in limits:
            ceiling = resource.getrlimit(kind)[1]
            value = wanted if ceiling == resource.RLIM_INFINITY else min(wanted, ceiling)
            resource.setrlimit(kind, (value, value))
        os.execvpe(command[0], command, environment)
    except (OSError, ValueError) as error:
        print(f"{command[0]} could not be started: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(127)


def _kill(*targets: int) -> None:
    for target in targets:
        try:
            os.kill(target, signal.SIGKILL)
        except OSError:
            continue


def _adopted() -> list[int]:
    try:
        with open(f"/proc/self/task/{os.getpid()}/children") as listing:
            return [int(pid) for pid in listing.read().split()]
    except OSError:  # not Linux: the process group is all that can be reached
        return []


def _watch(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(WATCH_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)


def _main(command: list[str]) -> int:
    orders = json.loads(os.environ[ORDERS])
    if sys.platform == "linux":
        import ctypes

        # A process that leaves its session and its parent then becomes a child of this one.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    awaited = {signal.SIGTERM, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    if (child := os.fork()) == 0:
        _become(command, orders["environment"], orders["limits"])
    _thread.start_new_thread(_watch, (orders["parent"],))
    code = None
    while code is None and signal.sigwait(awaited) == signal.SIGCHLD:
        while code is None and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                code = os.waitstatus_to_exitcode(ended[1])
    _kill(-child)
    if code is None:
        code = -signal.SIGKILL
        _kill(child)
    try:
        while True:
            _kill(*_adopted())
            os.wait()
    except ChildProcessError:
        return code if code >= 0 else 128 - code


if __name__ == "__main__":
    os._exit(_main(sys.argv[1:]))
