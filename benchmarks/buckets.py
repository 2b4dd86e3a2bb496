"""Sharded BART to S3 servers on loopback that wait 30 ms before each request.

SeaweedFS takes part if `weed` is on the PATH; conda-forge has it. It shares the clients' cores.
"""

import concurrent.futures
import multiprocessing
import os
import shutil
import sys
import time
from pathlib import Path

import botocore.config
import light_s3
import safetensors.numpy

import tensorhaul

import harness
from harness import Case

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support import buckets


def _relay(endpoint, answer):
    with buckets.Bucket(endpoint, 0.03) as bucket:
        answer.put((bucket.url, bucket.name))
        time.sleep(3600)


def cases(folder, model):
    os.environ.update(buckets.isolated_environment())
    server = light_s3.Server()
    multiprocessing.Process(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"

    def clear():
        buckets.client_of(url).delete_bucket(Bucket="bucket")

    yield _case("a server that only keeps the bytes", folder / "local", model, clear, url, "bucket")
    if shutil.which("weed"):
        clear()
        with buckets.s3_server("seaweedfs") as endpoint:
            answer = multiprocessing.Queue()
            multiprocessing.Process(target=_relay, args=(endpoint, answer), daemon=True).start()
            relay, name = answer.get()

            def empty():
                direct = buckets.client_of(endpoint)
                for item in direct.list_objects_v2(Bucket=name).get("Contents", []):
                    direct.delete_object(Bucket=name, Key=item["Key"])

            yield _case("SeaweedFS", folder / "local", model, empty, relay, name)


def _case(server, local, model, clear, url, bucket):
    root, shard = f"s3://{bucket}/", 200_000_000

    def setup():
        shutil.rmtree(local, ignore_errors=True)
        local.mkdir()
        clear()
        os.sync()
        return tensorhaul.load(model, io="read")

    def by_boto3(tensors, at_once, **settings):
        shards = [{}]
        for name, tensor in tensors.items():
            if sum(t.nbytes for t in shards[-1].values()) + tensor.nbytes > shard and shards[-1]:
                shards.append({})
            shards[-1][name] = tensor
        names = [f"model-{n + 1:05d}-of-{len(shards):05d}.safetensors" for n in range(len(shards))]
        for name, part in zip(names, shards, strict=True):
            safetensors.numpy.save_file(part, local / name)
        client = buckets.client_of(url, botocore.config.Config(**settings))
        with concurrent.futures.ThreadPoolExecutor(at_once) as pool:
            list(pool.map(lambda name: client.upload_file(local / name, bucket, name), names))

    def check(_):
        options = buckets.KEYS | {"endpoint": url}
        return harness.digest(tensorhaul.load(root, storage_options=options))

    options = {"max_shard_size": shard, "storage_options": buckets.KEYS | {"endpoint": url}}
    return Case(
        f"Save BART in shards to {server}",
        lambda tensors: tensorhaul.save(tensors, root, **options),
        {
            "safetensors, then boto3": lambda tensors: by_boto3(tensors, 1),
            "safetensors, then boto3 for 4 files at once": lambda tensors: by_boto3(
                tensors, 4, max_pool_connections=40
            ),
        },
        setup=setup,
        check=check,
        memory=2 * os.path.getsize(model),
        most_repeats=5,
    )
