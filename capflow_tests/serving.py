"""Dagster's real web server and daemon, on loopback."""

import json
import os
import signal
import socket
import subprocess
import urllib.request
from contextlib import contextmanager, suppress

from capflow_tests.scenes import wait_for


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def served(command, log, **options):
    """Yield the server's address; then stop it as Ctrl-C does, which must end all its processes."""
    port = free_port()
    with log.open("w") as output:
        arguments = [*map(str, command), "--port", str(port)]
        server = subprocess.Popen(arguments, stdout=output, stderr=output, start_new_session=True, **options)

    def is_ready():
        assert server.poll() is None, log.read_text()
        with suppress(OSError):
            return ask(f"http://127.0.0.1:{port}", "{ version }")

    def is_gone():
        with suppress(ProcessLookupError):
            return os.killpg(server.pid, 0)
        return True

    try:
        wait_for(is_ready)
        yield f"http://127.0.0.1:{port}"
        os.killpg(server.pid, signal.SIGINT)
        assert server.wait(90) == 0, log.read_text()
        wait_for(is_gone, 60)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def ask(address, query, **variables):
    body = json.dumps({"query": query, "variables": variables}).encode()
    request = urllib.request.Request(f"{address}/graphql", body, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
        return json.load(response)["data"]
