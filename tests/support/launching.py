"""Starts ranks as real processes that talk over gloo on loopback."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile

from support import FIND_SUPPORT


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


def environments(size):
    master, *others = free_ports(size)
    endpoints = [f"127.0.0.1:{port}" for port in (master, *others)]
    shared = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(master), "WORLD_SIZE": str(size)}
    shared |= {"PADDLE_DISTRI_BACKEND": "gloo", "PADDLE_TRAINERS_NUM": str(size)}
    shared |= {"PADDLE_MASTER": endpoints[0], "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints)}
    for rank, endpoint in enumerate(endpoints):
        own = {"RANK": str(rank), "PADDLE_TRAINER_ID": str(rank)}
        yield os.environ | FIND_SUPPORT | shared | own | {"PADDLE_CURRENT_ENDPOINT": endpoint}


def launch(size, script, *arguments, timeout=200):
    """Each rank's exit status and output. A rank that does not end by itself is a failure."""
    command = [sys.executable, str(script), *map(str, arguments)]
    with contextlib.ExitStack() as stack:
        ranks = []
        for environment in environments(size):
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
            stack.callback(process.wait)
            stack.callback(process.kill)
            ranks.append((process, log))
        try:
            codes = [process.wait(timeout) for process, _ in ranks]
        finally:
            outputs = [(log.seek(0), log.read())[1] for _, log in ranks]
            if sys.exception():
                print(*outputs, sep="\n---\n")
        return list(zip(codes, outputs, strict=True))
