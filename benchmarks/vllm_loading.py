"""Times vLLM's `load_weights` on a CPU, from a cold page cache, with three loaders.

It runs in the environment that `make .venv-integrations/vllm` sets up.
"""

import argparse
import functools
import sys
from pathlib import Path

import harness

sys.path.append(str(Path(__file__).parents[1] / "tests/integrations/ecosystem"))
import vllm_on_cpu

FORMATS = {"default": "auto", "runai_streamer": "runai_streamer", "tensorhaul": "tensorhaul"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    files = sorted(arguments.model.rglob("*.safetensors"))
    if not files:
        parser.error(f"{arguments.model} holds no safetensors files")
    configs = {
        label: vllm_on_cpu.configure(arguments.model, load_format=name, use_tqdm_on_load=False)
        for label, name in FORMATS.items()
    }
    # vLLM has imported the other loaders by now, and no sample should pay for an import.
    import runai_model_streamer  # noqa: F401

    import tensorhaul._integrations.vllm_loader  # noqa: F401

    def setup():
        vllm_on_cpu.join_group(configs["default"])
        model = vllm_on_cpu.build(configs["default"])
        harness.evict(*files)
        return model

    def load(config, model):
        with vllm_on_cpu.loader_for(config) as loader:
            loader.load_weights(model, config.model_config)
        return model

    peers = {label: functools.partial(load, config) for label, config in configs.items()}
    size = sum(file.stat().st_size for file in files)
    case = harness.Case(
        f"{arguments.model.name}, {size / 1e6:.0f} MB, cold",
        peers.pop("tensorhaul"),
        peers,
        setup=setup,
        check=lambda model: tuple(vllm_on_cpu.hashes(model).items()),
        memory=min(size, 2 << 30),
    )
    row = harness.measure(case, arguments.repeats)
    cells = [row["title"], harness.duration(row["ours"])]
    for seconds in row["peers"].values():
        cells += [harness.duration(seconds), f"{seconds / row['ours']:.2f}"]
    print("| Model | tensorhaul | Default | Ratio | runai_streamer | Ratio |")
    print("|---|---|---|---|---|---|")
    print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
