"""`convert` and `merge`."""

import contextlib
import os
import re
from typing import TYPE_CHECKING, Any

import click

import tensorhaul
from tensorhaul._cli import options
from tensorhaul._cli.options import chosen
from tensorhaul._cli.writing import Writing, writing_options
from tensorhaul._common.text.messages import printable, warn
from tensorhaul._common.text.renaming import in_order

if TYPE_CHECKING:
    from tensorhaul._convert.edits import Weights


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
    from tensorhaul._convert.edits import new_names, with_transposed

    rules = [_rule(text) for text in rename]
    new_name = in_order(rules)

    def edit(parts: "list[Weights]") -> "list[Weights]":
        every = dict.fromkeys(name for part in parts for name in part.tensors)
        kept = set(chosen(every, select))
        if exclude and not (kept := kept.difference(chosen(every, exclude, "--exclude"))):
            raise ValueError("--exclude leaves no tensor; `inspect` lists the names")
        _check_rules(list(kept), rules)
        names = [new_names(part, kept, new_name) for part in parts]
        to_transpose = _to_transpose(parts, names, transpose)
        edited = []
        for part, its_names, its_matrices in zip(parts, names, to_transpose, strict=True):
            edited.append(with_transposed(part, its_matrices).renamed(its_names))
        return edited

    Writing(**writing).run(source, edit)


def _rule(text: str) -> tuple[str, str]:
    """OLD ends at the first "=" that leaves it whole, since a lookahead has one of its own."""
    for position, character in enumerate(text):
        if character == "=":
            with contextlib.suppress(re.error, OverflowError):
                re.compile(text[:position])
                return text[:position], text[position + 1 :]
    return options.pairs("--rename", "OLD=NEW", [text])[0]


def _check_rules(names: list[str], rules: list[tuple[str, str]]) -> None:
    rename = in_order(rules)
    for name in names:
        rename(name)
    for position, (old, _) in enumerate(rules):
        if position not in rename.used:
            raise ValueError(f"--rename {old!r} changes no name; `inspect` lists the names")


def _to_transpose(
    parts: "list[Weights]", names: list[dict[str, str]], patterns: tuple[str, ...]
) -> list[list[str]]:
    """For each part, the stored names of the matrices whose new names match."""
    if not patterns:
        return [[] for _ in parts]
    matrices = [
        {old: new for old, new in its_names.items() if len(part.tensors[old].shape) == 2}
        for part, its_names in zip(parts, names, strict=True)
    ]
    every = {new for own in matrices for new in own.values()}
    matching = set(chosen(every, patterns, "--transpose", "matrix"))
    return [[old for old, new in own.items() if new in matching] for own in matrices]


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
    from tensorhaul._convert.adapters.peft import is_adapter

    adapters = [
        source for source in sources if source != "-" and is_adapter(options.located(source))
    ]
    bases = [source for source in sources if source not in adapters]
    if not bases or len(sources) < 2:
        raise ValueError("merge takes a model and its adapter, or several models, and a target")
    shares = _numbers("--weights", weights, bases, "checkpoint")
    scales = _numbers("--scale", scale, adapters, "adapter")

    settings = Writing(**writing)

    def edit(parts: "list[Weights]") -> "list[Weights]":
        if adapters and parts[0].path:
            cause = f"name the subfolder that the adapter is for, such as {parts[0].path!r}"
            raise ValueError(f"{printable(bases[0])} is a pipeline; {cause}")
        merged = []
        for part in parts:
            paths = [os.path.join(base, part.path) if part.path else base for base in bases[1:]]
            others = [_open(settings, path) for path in paths]
            merged.append(_averaged([part, *others], shares) if others else part)
        for adapter, factor in zip(adapters, scales, strict=True):
            tuned = tensorhaul.merge_lora(merged[0].tensors, options.located(adapter), scale=factor)
            merged[0] = merged[0].with_tensors(tuned)
        return merged

    settings.run(bases[0], edit)


def _open(settings: Writing, argument: str) -> "Weights":
    from tensorhaul._convert.model_source import weights_of
    from tensorhaul._catalog.model_folder import folder_of

    source = settings.source(argument)
    catalog = source.open(folder_of(source.given))
    click.get_current_context().call_on_close(catalog.close)
    return weights_of(catalog)


def _averaged(models: "list[Weights]", shares: list[float]) -> "Weights":
    from tensorhaul._convert.averaging import average

    first = models[0]
    layouts = {model.facts.convention: model.name for model in models if model.facts.convention}
    if len(layouts) > 1:
        sides = " and ".join(f"{printable(name)} is {own}'s" for own, name in layouts.items())
        warn(f"{sides}, and their Linear weights are transposed, unless one was converted already")
    orders = first.facts.optimizers_orders()
    for other in models[1:]:
        theirs = other.facts.optimizers_orders()
        if len(theirs) == len(orders) and theirs != orders:
            raise ValueError(
                f"the optimizers of {printable(first.name)} and {printable(other.name)} list their "
                "parameters differently; take the models out of the runs, and average those"
            )
    named = [(model.name, model.tensors) for model in models]
    return first.with_tensors(average(named, shares, keep=first.counters()))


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
