"""A FUSE mount that delays each read. It needs /dev/fuse, a C compiler and libfuse 3.12."""

import contextlib
import os
import subprocess
import tempfile
import time
from pathlib import Path


@contextlib.contextmanager
def slow_view(folder, milliseconds=10):
    with tempfile.TemporaryDirectory() as scratch:
        program, point = Path(scratch, "slow_mount"), Path(scratch, "mount")
        flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "fuse3"], text=True)
        source = Path(__file__).with_name("slow_mount.c")
        subprocess.run(["cc", "-O2", source, "-o", program, *flags.split()], check=True)
        point.mkdir()
        with subprocess.Popen([program, folder, str(milliseconds), point]) as server:
            try:
                while not os.path.ismount(point):
                    if server.poll() is not None:
                        raise RuntimeError("FUSE could not be mounted")
                    time.sleep(0.01)
                yield point
            finally:
                server.terminate()
