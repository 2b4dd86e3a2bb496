"""One rank: loads each case of FOLDER/cases.json, and writes down what it got."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import vllm_on_cpu

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def bytes_read():
    """What this process has asked of `read` and its kin. Mapped pages do not count."""
    return int(Path("/proc/self/io").read_text().split()[1])


def load(config, model):
    from vllm.model_executor.model_loader import weight_utils

    with vllm_on_cpu.loader_for(config) as loader:
        before = bytes_read()
        loader.load_weights(model, config.model_config)
        read = bytes_read() - before
        order = [name for name, _ in loader.get_all_weights(config.model_config, model)]
    with mock.patch.object(weight_utils, "_release_page_cache", return_value=0) as release:
        weight_utils.release_checkpoint_page_cache()
    return {
        "hashes": vllm_on_cpu.hashes(model),
        "read": read,
        "loader": type(loader).__module__,
        "order": order,
        "released": sorted(release.call_args.args[0]) if release.called else [],
    }


def whole(config):
    """The route that a worker takes, less the repacking for kernels that this wheel lacks."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    with (
        set_current_vllm_config(config),
        mock.patch("torch.accelerator.empty_cache"),
        mock.patch("vllm.model_executor.model_loader.base_loader.process_weights_after_loading"),
    ):
        return {"hashes": vllm_on_cpu.hashes(get_model(vllm_config=config))}


def run(arguments, first):
    is_whole = arguments.pop("whole", False)
    then = arguments.pop("then", None)
    config = vllm_on_cpu.configure(tensor_parallel_size=SIZE, **arguments)
    if first:
        vllm_on_cpu.join_group(config, RANK, f"tcp://127.0.0.1:{os.environ['MASTER_PORT']}")
    if is_whole:
        return whole(config)
    model = vllm_on_cpu.build(config)
    result = load(config, model)
    if then:
        config.model_config.model = then  # as a reload from another path does
        result = load(config, model)
    return result | {"imported": "tensorhaul._integrations.vllm_loader" in sys.modules}


if __name__ == "__main__":
    folder, results = Path(sys.argv[1]), {}
    for name, arguments in json.loads((folder / "cases.json").read_text()).items():
        try:
            with mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", name == "offline"):
                results[name] = run(arguments, first=not results)
        except Exception as error:
            if not results:
                raise
            results[name] = {"error": f"{type(error).__name__}: {error}"}
    (folder / f"{RANK}.json").write_text(json.dumps(results))
