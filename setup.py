"""The optional kernels. Everything else is in pyproject.toml."""

import glob
import sys

from setuptools import Extension, setup

posix = sys.platform != "win32"
kernels = Extension(
    "tensorhaul._kernels._native",
    sorted(glob.glob("src/tensorhaul/_kernels/*.c")),
    depends=glob.glob("src/tensorhaul/_kernels/*.h"),
    extra_compile_args=["-O3", "-ffp-contract=off", "-fvisibility=hidden"] if posix else [],
    libraries=["m"] if posix else [],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
