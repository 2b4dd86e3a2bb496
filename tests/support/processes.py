"""Starts Python processes: new ones, or forks of a parent that has a framework imported.

A fork saves the seconds that the import takes. Its parent has imported nothing of tensorhaul's,
has computed nothing and has one thread. A test about imports, start-up or memory, or one that sets
variables which a framework reads as it is imported, needs a new process.
"""

import atexit
import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WARM_IMPORTS = {
    "torch": [
        "torch._dynamo",  # which every optimizer imports
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "torch.distributed.tensor.parallel",
    ],
    "paddle": ["paddle"],
    "jax": ["jax"],
}


class Parent:
    """A process that runs warm_parent.py until the tests end."""

    def __init__(self, framework):
        script = Path(__file__).with_name("warm_parent.py")
        self.process = subprocess.Popen(
            [sys.executable, script, "pytest", "ml_dtypes", *WARM_IMPORTS[framework]],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        )
        atexit.register(self.process.communicate)

    def ask(self, **request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, "the warm parent has ended: see its error output"
        return json.loads(answer)


@functools.cache
def _parent(framework, family):
    return Parent(framework)


class Fork:
    """A child of a warm parent, with the methods of `subprocess.Popen` that we need."""

    def __init__(self, parent, **request):
        self.parent = parent
        self.pid = parent.ask(**request)
        self.returncode = None

    def poll(self):
        if self.returncode is None:
            self.returncode = self.parent.ask(poll=self.pid)
        return self.returncode

    def wait(self, timeout=60):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            time.sleep(0.02)
        return self.returncode

    def kill(self):
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)


@contextlib.contextmanager
def python(*arguments, warm=None, family=0, env=None, cwd=None):
    """Starts `python ARGUMENTS`, and gives the process and the paths of its output and errors.

    `warm` names the framework whose parent forks it. Forks of one `family` share their hash seed.
    """
    arguments = [str(argument) for argument in arguments]
    with tempfile.TemporaryDirectory() as folder:
        stdout = Path(folder, "stdout")
        stderr = Path(folder, "stderr")
        with stdout.open("ab") as output, stderr.open("ab") as errors:
            if warm:
                process = Fork(
                    _parent(warm, family),
                    arguments=arguments,
                    environment=dict(env or os.environ),
                    cwd=str(cwd or os.getcwd()),
                    stdout=str(stdout),
                    stderr=str(stderr),
                )
            else:
                command = [sys.executable, *arguments]
                process = subprocess.Popen(command, stdout=output, stderr=errors, env=env, cwd=cwd)
        try:
            yield process, stdout, stderr
        finally:
            process.kill()
            process.wait()
