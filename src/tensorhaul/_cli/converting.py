"""`convert` and `merge`."""

import os
from typing import TYPE_CHECKING, Any

import click

import tensorhaul
from tensorhaul._cli import options
from tensorhaul._cli.options import chosen
from tensorhaul._cli.writing import Writing, writing_options
from tensorhaul._common.messages import printable
from tensorhaul._common.renaming import in_order, renamed

if TYPE_CHECKING:
    from tensorhaul._api.conversion import Opened
    from tensorhaul._read.lazy import Tensors


@click.command()
@options.source
@click.argument("target")
@options.select
@click.option("--exclude", multiple=True, help="Leave out names that match this glob. Repeatable.")
@click.option(
    "--rename",
    multiple=True,
    metavar="OLD=NEW",
    help="Replace a regular expression in names. Repeatable.",
)
@click.option("--transpose", multiple=True, help="Transpose matrices that match this. Repeatable.")
@writing_options
def convert(
    source: str,
    select: tuple[str, ...],
    exclude: tuple[str, ...],
    rename: tuple[str, ...],
    transpose: tuple[str, ...],
    **writing: Any,
) -> None:
    """Change format, dtype, sharding or names, in bounded memory. Metadata is kept.

    TARGET is a file or a folder; - is standard output. From a folder to a folder, the config,
    tokenizer and other side files come along. --select and --exclude see the stored names, and
    --dtype and --transpose the new ones.
    """
    rules = options.pairs("--rename", "OLD=NEW", rename)
    new_name = in_order(rules)

    def edit(parts: "list[Opened]") -> "list[Tensors]":
        every = dict.fromkeys(name for part in parts for name in part.tensors)
        kept = set(chosen(every, select))
        if exclude and not (kept := kept.difference(chosen(every, exclude, "--exclude"))):
            raise ValueError("--exclude leaves no tensor; `inspect` lists the names")
        _check_rules(list(kept), rules)
        edited = []
        for _, name, tensors in parts:
            names = renamed(filter(kept.__contains__, tensors), new_name, name)
            edited.append({new: tensors[old] for new, old in names.items()})
        return _transposed(edited, transpose) if transpose else edited

    Writing(**writing).run(source, edit)


def _check_rules(names: list[str], rules: list[tuple[str, str]]) -> None:
    for rule in rules:
        before, names = names, list(map(in_order([rule]), names))
        if names == before:
            raise ValueError(f"--rename {rule[0]!r} changes no name; `inspect` lists the names")


def _transposed(parts: "list[Tensors]", patterns: tuple[str, ...]) -> "list[Tensors]":
    matrices = {name for part in parts for name, tensor in part.items() if len(tensor.shape) == 2}
    names = set(chosen(matrices, patterns, "--transpose", "matrix"))
    return [
        {name: t.T if name in names and len(t.shape) == 2 else t for name, t in part.items()}
        for part in parts
    ]


@click.command()
@click.argument("sources", nargs=-1, required=True, metavar="SOURCE...")
@click.argument("target")
@click.option("--weights", metavar="A,B,...", help="Each checkpoint's share. Equal by default.")
@click.option("--scale", metavar="A,B,...", help="A factor for each adapter, or one for all.")
@writing_options
def merge(sources: tuple[str, ...], weights: str | None, scale: str | None, **writing: Any) -> None:
    """Average checkpoints, and add LoRA adapters to the result, in bounded memory.

    A SOURCE that has an adapter_config.json is an adapter. The first of the others gives the
    config, the tokenizer, the dtypes and the tensors that are not floats.
    """
    from tensorhaul._api.adapter import is_adapter
    from tensorhaul._api.averaging import average

    adapters = [
        source for source in sources if source != "-" and is_adapter(options.located(source))
    ]
    bases = [source for source in sources if source not in adapters]
    if not bases or len(sources) < 2:
        raise ValueError("merge takes a model and its adapter, or several models, and a target")
    shares = _numbers("--weights", weights, bases, "checkpoint")
    scales = _numbers("--scale", scale, adapters, "adapter")

    def edit(parts: "list[Opened]") -> "list[Tensors]":
        if adapters and parts[0].path:
            cause = f"name the subfolder that the adapter is for, such as {parts[0].path!r}"
            raise ValueError(f"{printable(bases[0])} is a pipeline; {cause}")
        merged = []
        for path, name, tensors in parts:
            others = [os.path.join(base, path) if path else base for base in bases[1:]]
            models = [(name, tensors), *((other, _lazy(other, writing)) for other in others)]
            merged.append(average(models, shares) if others else tensors)
        for adapter, factor in zip(adapters, scales, strict=True):
            merged[0] = tensorhaul.merge_lora(merged[0], options.located(adapter), scale=factor)
        return merged

    Writing(**writing).run(bases[0], edit)


def _lazy(source: str, writing: dict[str, Any]) -> "Tensors":
    from tensorhaul._api.conversion import Source
    from tensorhaul._api.sources import lazy_tensors
    from tensorhaul._catalog.model_folder import folder_of

    given = options.source_of(source)
    catalog = Source(given, writing["format"], writing["variant"], writing["dequantize"]).open(
        folder_of(given)
    )
    click.get_current_context().call_on_close(catalog.close)
    return lazy_tensors(catalog)


def _numbers(flag: str, text: str | None, sources: list[str], kind: str) -> list[float]:
    if text is None:
        return [1.0] * len(sources)
    try:
        numbers = [float(number) for number in text.split(",")]
    except ValueError:
        numbers = []
    if not sources or len(numbers) not in (1, len(sources)):
        raise ValueError(
            f"{flag} takes a number for each {kind}, with commas between them; there are "
            f"{len(sources)}, and it is {text!r}"
        )
    return numbers * (len(sources) // len(numbers))
