"""What `steps` finds out about a run's steps, a manager's or a trainer's."""

import contextlib
import errno
import functools
from collections.abc import Iterator
from typing import NamedTuple

from tensorhaul._calls.sources import SourceOptions, open_source
from tensorhaul._catalog import model_folder
from tensorhaul._catalog.catalog import Catalog
from tensorhaul._checks import statistics, trainer_steps
from tensorhaul._checks.folder_verification import SourceVerification
from tensorhaul._common.runtime.progress import metering
from tensorhaul._common.text.errors import Error
from tensorhaul._common.values.dtypes import MAY_BE_NAN
from tensorhaul._read.checking import Checking
from tensorhaul._state.steps import Steps, metrics_in, subfolder_of
from tensorhaul._storage.run_folder import run_folder
from tensorhaul._write.facts import facts_of


class Step(NamedTuple):
    number: int
    subfolder: str
    is_a_trainers: bool


class Condition(NamedTuple):
    fault: str  # empty if the step is whole
    metrics: dict[str, float]


class RunListing:
    def __init__(self, place: str) -> None:
        self.folder = run_folder(place)
        self._own = Steps(self.folder)
        matches = map(trainer_steps.SUBFOLDER.fullmatch, self.folder.subfolders())
        trainers = [Step(int(match[1]), match[0], True) for match in matches if match]
        own = [Step(number, subfolder_of(number), False) for number in self._own.begun()]
        self.steps = sorted([*own, *trainers])
        if not self.steps:
            cause = "No step in this folder, such as step-00000500/ or checkpoint-500/"
            raise FileNotFoundError(errno.ENOENT, cause, self.folder.name)

    def condition(self, step: Step, *, reads_data: bool) -> Condition:
        try:
            if step.is_a_trainers:
                return self._of_a_trainers(step, reads_data)
            if not self._own.exists(step.number):
                return Condition("its save, or its deletion, did not finish", {})
            with contextlib.closing(self._own.open(step.number)) as catalog:
                if reads_data:
                    Checking(io="auto").confirm_tensors(catalog, catalog.tensors.values())
                return Condition("", metrics_in(catalog) or {})
        except (Error, FileNotFoundError) as error:
            return Condition(str(error), {})

    def _of_a_trainers(self, step: Step, reads_data: bool) -> Condition:
        path = self.folder.path(step.subfolder)
        folder = model_folder.folder_of(path)
        metrics = {} if folder is None else trainer_steps.metrics_in(folder)
        fault = self._what_each_lacks[step]
        if not fault:
            options = SourceOptions(dequantize=False)
            found = SourceVerification(options, finite=False, reads_data=reads_data, progress=False)
            found.run(path)
            fault = next(iter(found.problems), "")
        return Condition(fault, metrics)

    @functools.cached_property
    def _what_each_lacks(self) -> dict[Step, str]:
        steps = [step for step in self.steps if step.is_a_trainers]
        paths = self.folder.names_in_each([step.subfolder for step in steps])
        faults = {}
        whole: set[str] = set()  # the names in the latest step that lacks nothing
        for step in steps:
            names = {path.partition("/")[0] for path in paths[step.subfolder]}
            faults[step] = trainer_steps.what_it_lacks(names, whole)
            if not faults[step]:
                whole = names
        return faults

    def summaries(self, step: Step) -> dict[str, statistics.Summary]:
        """Of the model's floats. An optimizer's change too much from step to step."""
        with contextlib.closing(self._open(step)) as catalog:
            names = list(_models_floats(catalog))
            nbytes = sum(catalog.tensors[name].nbytes for name in names)
            with metering(True, nbytes, f"Step {step.number}") as meter:
                return statistics.summaries(catalog, names, meter, with_histograms=False)

    def _open(self, step: Step) -> Catalog:
        if not step.is_a_trainers:
            return self._own.open(step.number)
        subfolder = step.subfolder
        folder = model_folder.folder_of(self.folder.path(subfolder))
        if folder is not None and "model_state" in folder.subfolders():
            subfolder += "/model_state"  # as PaddleFormers has it
        return open_source(self.folder.path(subfolder), SourceOptions())


def _models_floats(catalog: Catalog) -> Iterator[str]:
    facts = facts_of(catalog)
    of_optimizers = facts.optimizers_tensors()
    for name, tensor in catalog.tensors.items():
        is_own = name not in catalog.ties and name not in of_optimizers
        if is_own and tensor.dtype in MAY_BE_NAN and tensor.refusal is None:
            yield name
