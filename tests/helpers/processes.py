"""Starts ranks in processes of their own, which talk over loopback."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers.models import ON_GPU

ROOT = Path(__file__).parents[2]
cpu_only = pytest.mark.skipif(ON_GPU, reason="needs a card per rank")


def launch(*command, launcher="torchrun", ranks=2):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    start = {
        "torchrun": f"torch.distributed.run --nproc_per_node {ranks} --master_addr 127.0.0.1"
        f" --master_port {port}",
        "accelerate": f"accelerate.commands.launch --multi_gpu --num_processes {ranks}"
        f" --main_process_ip 127.0.0.1 --main_process_port {port}",
    }[launcher]
    folders = [ROOT, os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, folders)),
        # DeepSpeed builds an operation with this environment's ninja, and needs LOCAL_SIZE.
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "LOCAL_SIZE": str(ranks),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    if not ON_GPU:
        environment |= {"ACCELERATE_USE_CPU": "1", "DS_ACCELERATOR": "cpu"}
    arguments = [sys.executable, "-m", *start.split(), *command]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, env=environment, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=600)
        finally:
            process.send_signal(signal.SIGTERM)  # The launcher passes it on to its ranks.
    assert process.returncode == 0, errors[-6000:]
    return output
