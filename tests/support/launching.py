"""Starts ranks as real processes that talk over gloo on loopback."""

import contextlib
import os
import socket
import sys

from support import FIND_SUPPORT, processes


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


def launch(size, script, *arguments, warm=None, timeout=200):
    """Each rank's exit status and output. A rank that does not end by itself is a failure.

    With `warm="torch"`, `"paddle"` or `"jax"` the ranks are forks that have it imported.
    """
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank, environment in enumerate(environments(size)):
            # Neighbours have different hash seeds, so that their sets differ in order.
            start = processes.python(
                script, *arguments, env=environment, warm=warm, family=rank % 2
            )
            ranks.append(stack.enter_context(start))
        try:
            codes = [process.wait(timeout) for process, _, _ in ranks]
        finally:
            outputs = [stdout.read_text() + stderr.read_text() for _, stdout, stderr in ranks]
            print(*outputs, sep="\n---\n")  # pytest shows it if the test fails
        return list(zip(codes, outputs, strict=True))


def finish_rank():
    """Ends a rank without the interpreter's shutdown, which the frameworks do not always survive.

    A gloo thread of torch's can abort it. Paddle's first rank crashes there about once in 25 runs,
    also in a script that only starts a group.
    """
    print("finished", flush=True)
    sys.stderr.flush()
    os._exit(0)


def run_ranks(size, script, *arguments, warm=None):
    """Launch ranks, each of which has to print "finished" and end well."""
    for rank, (code, output) in enumerate(launch(size, script, *arguments, warm=warm)):
        assert code == 0 and "finished" in output, f"rank {rank}, status {code}: {output[-3000:]}"
