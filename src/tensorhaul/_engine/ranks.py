"""`split=` and `group=`: a reader whose wants are one rank's parts."""

import contextlib
import dataclasses
import operator
from collections.abc import Generator, Iterable, Sequence
from typing import Any

from tensorhaul import _frameworks
from tensorhaul._engine import batches
from tensorhaul._engine.exchange import Exchange, as_shared
from tensorhaul._engine.progress import Meter
from tensorhaul._engine.read import Want
from tensorhaul._engine.reader import Reader
from tensorhaul._engine.rounds import Shared
from tensorhaul._engine.team import Team, content_digest, digest
from tensorhaul._rules import Rule
from tensorhaul._tensors import Tensor, TensorInfo
from tensorhaul._text import printable, quote


@dataclasses.dataclass(frozen=True)
class Rank:
    """One of `size` readers that each read their own part, with no communication."""

    index: int
    size: int

    def __post_init__(self) -> None:
        if not 0 <= operator.index(self.index) < operator.index(self.size):
            raise ValueError(
                f"a rank's index is from 0 to size - 1, not {self.index} of {self.size}"
            )


class Membership:
    """What `group=` names. Its steps are collective if that is a process group."""

    def __init__(self, group: Any) -> None:
        self.rank: Rank | None = group
        self.team: Team | None = None
        if group is not None and not isinstance(group, Rank):
            found = _frameworks.process_group(group)
            if found is None:
                raise TypeError(
                    "group is a tensorhaul.Rank, or a torch or Paddle process group that this "
                    f"process is in, not {quote(group)}"
                )
            self.rank, self.team = Rank(found.index, found.size), Team(found)

    def together(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.team is None else self.team.together()

    def reader(self, framework: str, device: Any, dtype: Any, io: str, split: Any) -> Reader:
        if self.rank is None:
            if split is not None:
                raise ValueError(
                    "split needs a group: pass group=Rank(index, size), or a process group"
                )
            return Reader(framework, device, dtype, io)
        if self.team is None:
            return RankReader(framework, device, dtype, io, split, self.rank)
        # A mapping would be read again by every rank whose pages it touches.
        reader = TeamReader(
            framework, device, dtype, "read" if io == "auto" else io, split, self.rank
        )
        reader.team = self.team
        self.team.group.prefer(reader.device.default)
        return reader


def _dimension(spec: Any) -> int | None:
    if isinstance(spec, bool) or not (spec is None or hasattr(spec, "__index__")):
        raise TypeError(f"split maps names to dimensions, which are integers, not {quote(spec)}")
    return None if spec is None else operator.index(spec)


class RankReader(Reader):
    def __init__(
        self, framework: str, device: Any, dtype: Any, io: str, split: Any, rank: Rank
    ) -> None:
        super().__init__(framework, device, dtype, io)
        self.rank, self.split = rank, Rule("split", split, _dimension)

    def dimension(self, info: TensorInfo) -> int | None:
        dim = self.split(info.name)
        if dim is not None and not -len(info.shape) <= dim < len(info.shape):
            raise ValueError(
                f"{printable(info.file)}: tensor {quote(info.name)} of shape {info.shape} has no "
                f"dimension {dim} to split; narrow the pattern, or map this name to None"
            )
        return None if dim is None else dim % len(info.shape)

    def want(self, info: TensorInfo, index: object = ...) -> Want:
        if index is ... and (dim := self.dimension(info)) is not None:
            chunk = -(-info.shape[dim] // self.rank.size)
            part = slice(self.rank.index * chunk, (self.rank.index + 1) * chunk)
            want = super().want(info, (slice(None),) * dim + (part,))
            want.dim = dim
            return want
        return super().want(info, index)

    def wants(self, infos: Iterable[TensorInfo]) -> list[Want]:
        return [self.want(info) for info in infos]


class TeamReader(RankReader):
    """`agree`, `read` and `stream` are collective."""

    team: Team

    def agree(self, wants: Sequence[Want], *choices: object) -> None:
        with self.team.together():
            content = content_digest(self.catalog, [want.info for want in wants])
            shared = [self._shared(0, want) is not None for want in wants]
        options = [(want.dtype, want.dim) for want in wants], shared, choices
        names = digest([want.info.name for want in wants])
        self.team.agree(
            {
                "asks for other tensors than {other}: its select, target or files differ": names,
                "has a different checkpoint than {other}; give every rank the same files": content,
                "has another split, dtype or max_memory than {other}": digest(options),
            }
        )

    def _shared(self, number: int, want: Want) -> Shared | None:
        spread = want.device is not None and want.device.kind == "spread"
        if spread or want.info.name in self.catalog.strides:
            return None
        return as_shared(number, want, want.dim, self.rank.size)

    def read(self, wants: Sequence[Want], meter: Meter | None = None) -> list[Tensor]:
        overflowed: set[str] = set()
        tensors = self._read(wants, meter or Meter(0), overflowed)
        self.report(overflowed)
        return tensors

    def stream(
        self, wants: Sequence[Want], budget: int, meter: Meter
    ) -> Generator[Tensor, None, None]:
        overflowed: set[str] = set()
        # Cut by the largest part, so that every rank cuts alike.
        parts = list(batches.split(wants, budget, self._largest_part))
        try:
            for number, (batch, _) in enumerate(parts, 1):
                tensors = self._read(batch, meter, overflowed)
                tensors.reverse()
                try:
                    while tensors:
                        yield tensors.pop()
                except GeneratorExit as stop:
                    if number < len(parts):  # the others will wait for the next batch
                        self.team.check(stop)
                    raise
        finally:
            self.report(overflowed)

    def _largest_part(self, want: Want) -> int:
        whole = want.info.nbytes * want.dtype.bits // want.info.dtype.bits
        size = 1 if want.dim is None else want.info.shape[want.dim] or 1
        return whole if want.dim is None else whole // size * -(-size // self.rank.size)

    def _read(self, wants: Sequence[Want], meter: Meter, overflowed: set[str]) -> list[Tensor]:
        team = self.team
        with team.together():
            shared = [s for number, want in enumerate(wants) if (s := self._shared(number, want))]
            for tensor in shared:
                wants[tensor.number].arrives = True
            reading = self.prepare(wants)
            exchange = Exchange(team, self.catalog, wants, shared, self.io)
        exchange.run(reading, meter)
        with team.together():
            tensors = reading.tensors()
        overflowed |= reading.overflowed
        if any(want.dtype is not want.info.dtype for want in wants):
            overflowed.update(*team.share(sorted(exchange.overflowed)))
        return tensors
