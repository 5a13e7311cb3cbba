"""Real processes that meet a fault at a chosen point."""

import os
import re
import signal
import sys

from capflow_tests.building import run_stages

_UNSTEADY = re.compile(r"__pycache__|/digests$")
_CHANGES = {"os.rename", "os.link", "os.symlink", "os.remove", "os.mkdir", "os.chmod"}


def _is_change(event, arguments):
    # Whether bytecode or the memo of digests is written depends on earlier runs and on the clock.
    if arguments and isinstance(arguments[0], str | os.PathLike) and _UNSTEADY.search(os.fspath(arguments[0])):
        return False
    return event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))


def list_changes(folder, pipe):
    """Build, and send the kind of each change to the file system in turn."""
    events = []
    sys.addaudithook(lambda event, arguments: _is_change(event, arguments) and events.append(event))
    run_stages(folder)
    pipe.send(events)


def build_until(folder, last_change):
    """Build, and be killed just before the given change to the file system."""
    changes = iter(range(10**9))

    def hook(event, arguments):
        if _is_change(event, arguments) and next(changes) == last_change:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
    run_stages(folder)
