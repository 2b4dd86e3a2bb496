"""The drop-in beside the original, in one framework."""

import functools
import importlib
import os

import safetensors

import tensorhaul.safetensors

import harness
import models
from harness import Case, touch


def cases(folder, model, name):
    modules = {
        package: importlib.import_module(f"{package.__name__}.{name}")
        for package in (safetensors, tensorhaul.safetensors)
    }
    tiny, small = models.small_tensors(folder, 10), models.small_tensors(folder, 5000)
    size, target = os.path.getsize(model), folder / "saved.safetensors"
    harness.warm(model)

    def warm_up():
        for module in modules.values():
            touch(module.load_file(tiny))
        safetensors.safe_open(tiny, "np")  # without this, the original's pread fails in Paddle

    def race(title, work, backends=("mmap", "pread"), **options):
        """Our default against each of the original's backends."""
        peers = {
            f"safetensors {backend}".removesuffix(" mmap"): functools.partial(
                work, safetensors, backend
            )
            for backend in backends
        }
        ours = functools.partial(work, tensorhaul.safetensors, "mmap")
        return Case(
            f"{name}: {title}", ours, peers, **{"setup": warm_up, "memory": 2 * size} | options
        )

    def load_file(package, backend, _):
        return touch(modules[package].load_file(model, backend=backend))

    def get_tensors(path, package, backend, _):
        with package.safe_open(path, name, backend=backend) as file:
            return {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118

    def halves(axis, package, backend, _):
        parts = {}
        with package.safe_open(model, name, backend=backend) as file:
            for key in file.keys():  # noqa: SIM118
                part = file.get_slice(key)
                if len(shape := part.get_shape()) == 2 and shape[0] > 1:
                    half = slice(shape[axis] // 2)
                    parts[key] = part[:, half] if axis else part[half]
        return touch(parts)

    def before_save():
        target.unlink(missing_ok=True)
        os.sync()
        return touch(modules[safetensors].load_file(model))

    yield race("load_file", load_file)
    yield race("get_tensor loop", lambda *arguments: touch(get_tensors(model, *arguments)))
    yield race("get_tensor, 5,000 small", functools.partial(get_tensors, small), memory=0, loops=3)
    yield race("row slices", functools.partial(halves, 0))
    yield race("column slices", functools.partial(halves, 1))
    yield race(
        "save_file",
        lambda package, _, tensors: modules[package].save_file(tensors, target),
        ["mmap"],
        setup=before_save,
        check=lambda _: harness.digest(tensorhaul.load(target)),
    )
