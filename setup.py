"""The optional cast kernels. Everything else is in pyproject.toml."""

import sys

from setuptools import Extension, setup

posix = sys.platform != "win32"
kernels = Extension(
    "tensorhaul._kernels._native",
    ["src/tensorhaul/_kernels/_native.c"],
    extra_compile_args=["-O3"] if posix else [],
    libraries=["m"] if posix else [],
    py_limited_api=True,
    optional=True,
)
setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
