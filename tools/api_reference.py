"""Writes docs/api.md from the signatures and docstrings. `make docs` runs it."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

import tensorhaul

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
INTRODUCTION = """# API reference

Every public name of `tensorhaul`, from its docstring.
The [drop-ins](switching.md) keep the originals' signatures.
This page is made by `make docs`, so change the docstrings and not the page.

## Which function takes which option

`merge` takes all the options of `convert`.
An option means the same everywhere, [with two exceptions](loading.md#options).
"""
WITH_OPTIONS = "open load stream load_into load_state save save_state convert diff verify"
HEADINGS = {"parameters": "Argument", "attributes": "Attribute", "raises": "Raises"}


def page() -> str:
    values = {name: getattr(tensorhaul, name) for name in sorted(tensorhaul.__all__, key=str.lower)}
    lines = [INTRODUCTION, *options_table(), ""]
    for heading, is_wanted in (("Functions", inspect.isfunction), ("Classes", inspect.isclass)):
        lines += [f"## {heading}", ""]
        for name, value in values.items():
            if is_wanted(value):
                lines += described(name, value, level=3)
    return "\n".join(lines)


def options_table() -> Iterator[str]:
    """Those that more than one function takes."""
    takers: dict[str, list[str]] = {}
    functions = WITH_OPTIONS.split()
    for function in functions:
        for name, parameter in inspect.signature(getattr(tensorhaul, function)).parameters.items():
            if parameter.default is not parameter.empty and not name.startswith("_"):
                takers.setdefault(name, []).append(function)
    yield row("Option", *(f"[`{function}`](#{function})" for function in functions))
    yield "|---" * (len(functions) + 1) + "|"
    for name, its_takers in sorted(takers.items()):
        if len(its_takers) > 1:
            yield row(f"`{name}`", *("yes" if f in its_takers else "" for f in functions))


def described(name: str, value: Any, level: int) -> Iterator[str]:
    yield from (f"{'#' * level} `{name}`", "")
    is_class = inspect.isclass(value)
    if inspect.isfunction(value) or (is_class and "Args:" in (value.__doc__ or "")):
        yield from ("```text", name + signature(value), "```", "")
    yield from sections(inspect.getdoc(value) or "")
    for key, member in sorted(vars(value).items()) if is_class else ():
        is_documented = isinstance(member, property) or inspect.isfunction(member)
        if is_documented and member.__doc__ and not key.startswith("_"):
            yield from described(f"{name}.{key}", member, level + 1)


def signature(value: Any) -> str:
    """Without the annotations, which the descriptions say in words."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in inspect.signature(value).parameters.items()
        if name != "self" and not name.startswith("_")
    ]
    return str(inspect.Signature(parameters))


def sections(docstring: str) -> Iterator[str]:
    parsed = griffe.Docstring(docstring).parse(
        "google",
        warnings=False,
        returns_multiple_items=False,
        returns_named_value=False,
        returns_type_in_property_summary=False,
    )
    for section in parsed:
        kind = section.kind.value
        if kind == "text":
            yield section.value
        elif kind in HEADINGS:
            yield from (row(HEADINGS[kind], "Meaning"), "|---|---|")
            for item in section.value:
                label = item.annotation if kind == "raises" else item.name
                yield row(f"`{label}`", one_line(item.description))
        elif kind in ("returns", "yields"):
            yield f"**{kind.capitalize()}:** " + " ".join(
                one_line(i.description) for i in section.value
            )
        else:
            raise ValueError(f"a docstring has a section of the kind {kind}, which is not laid out")
        yield ""


def one_line(text: str) -> str:
    return re.sub(r"\s+", " ", text)


def row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


if __name__ == "__main__":
    PAGE.write_text(page())
