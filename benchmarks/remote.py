"""Sharded BART from an HTTP server on loopback that waits 30 ms before each reply."""

import concurrent.futures
import multiprocessing
import os
import shutil
import urllib.request

import light_http
import safetensors.numpy

import tensorhaul

import harness
from harness import Case, touch


def _serve(folder, answer):
    server = light_http.Server(folder)
    answer.put(server.url)
    server.serve_forever()


def cases(folder, model):
    size, shards, copies = os.path.getsize(model), folder / "shards", folder / "copies"
    tensorhaul.save(tensorhaul.open(model), shards, max_shard_size=size // 30)
    names = sorted(file.name for file in shards.glob("*.safetensors"))
    answer = multiprocessing.Queue()
    multiprocessing.Process(target=_serve, args=(shards, answer), daemon=True).start()
    url = answer.get()

    def setup():
        import tensorhaul._storage.remote.remote_folder  # noqa: F401

        for name in names:
            harness.raw_map(shards / name)  # so that the server waits for no disk
        shutil.rmtree(copies, ignore_errors=True)
        copies.mkdir()

    def download(name):
        with urllib.request.urlopen(f"{url}/{name}") as reply, open(copies / name, "wb") as file:
            shutil.copyfileobj(reply, file, 1 << 20)
        return copies / name

    def download_first(load):
        download("model.safetensors.index.json")  # which names the shards
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            files = list(pool.map(download, names))
        return touch({name: array for file in files for name, array in load(file).items()})

    yield Case(
        f"Open {len(names)} shards",
        lambda _: list(tensorhaul.open(url)),
        {},
        setup=setup,
        check=len,
    )
    yield Case(
        "Load them",
        lambda _: touch(tensorhaul.load(url)),
        {
            "download, then map": lambda _: download_first(tensorhaul.load),
            "download, then safetensors": lambda _: download_first(safetensors.numpy.load_file),
        },
        setup=setup,
        check=harness.digest,
        memory=2 * size,
    )
