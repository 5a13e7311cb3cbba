import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from capflow_tests.serving import free_port

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("world_size", [1, 2])
def test_real_trainers_see_each_image_once_and_resume_with_the_same_batches(
    trainers, album, repository, tmp_path, world_size
):
    command = [sys.executable, "-m", "capflow_tests.loading.trainer_runs", album.folder, tmp_path]
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    group |= {"WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size}
    logs, ranks = [tmp_path / f"{rank}.log" for rank in range(world_size)], []
    with ExitStack() as stack:
        for rank, log in enumerate(logs):
            variables = group | {"RANK": rank, "LOCAL_RANK": rank} if world_size > 1 else {}
            environment = os.environ | {name: str(value) for name, value in variables.items()}
            output = stack.enter_context(log.open("w"))
            process = subprocess.Popen(command, cwd=repository, env=environment, stdout=output, stderr=output)
            ranks.append(stack.enter_context(process))
            stack.callback(process.kill)
        codes = [process.wait(400) for process in ranks]
    assert codes == [0] * world_size, "\n".join(log.read_text()[-3000:] for log in logs)
