"""The one save sequence: alone or from ranks, now or in the background."""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import msgspec

from tensorhaul._common.progress import ProgressOption
from tensorhaul._distributed import ranks_of
from tensorhaul._distributed.coordinator import Coordinator
from tensorhaul._frameworks import registry as frameworks
from tensorhaul._read.partition import Rank
from tensorhaul._storage import opening
from tensorhaul._write import background
from tensorhaul._write.capture import Contents
from tensorhaul._write.inputs import pairs_of
from tensorhaul._write.plan import Alias
from tensorhaul._write.session import SaveSession
from tensorhaul._write.snapshot import Buffers
from tensorhaul._write.target import SaveTarget
from tensorhaul._write.tensor_source import TensorSource


class SaveCall(msgspec.Struct, frozen=True):
    target: Any
    dtype: object
    max_shard_size: object
    checksums: bool
    overwrite: bool
    durable: bool | None
    format: str | None
    progress: ProgressOption
    group: object
    in_background: bool
    prefers_folder: bool = False
    afterwards: Callable[[], None] | None = None  # a last step, once the checkpoint is in place


def run(describe: Callable[[], Contents], call: SaveCall) -> "Future[None] | None":
    """`describe` may raise, and then does so on every rank."""
    if isinstance(call.group, Rank):
        raise TypeError("a save's ranks exchange data, so its group is a process group, not a Rank")
    ranks = ranks_of(call.group)
    with contextlib.ExitStack() as cleanup:
        with ranks.together():
            turn = cleanup.enter_context(background.turn()) if call.in_background else None
            background.warn_of_failure()
            contents = describe()
        if call.group is None:
            ranks = ranks_of(_own_group(contents))
        has_group = isinstance(ranks, Coordinator)
        with ranks.together():
            pairs, session = pairs_of(contents.tensors), _session(contents, call, has_group)
            # Another kind of mapping may make its tensors on demand.
            is_at_hand = isinstance(contents.tensors, dict | list | tuple)
            if is_at_hand:
                items = session.inputs.take_all(pairs)
            elif turn is None and not has_group:
                _save_each(session, pairs)
                return None
            else:  # each is copied before the next is made
                buffers = Buffers(pins=False) if turn is None or has_group else turn.buffers
                items = [_copied([session.inputs.take(*pair)], buffers)[0] for pair in pairs]
        write: Callable[[], None]
        copies = not (contents.is_settled and all(map(_is_free_threaded, items)))
        if isinstance(ranks, Coordinator):
            from tensorhaul._distributed.saving import GroupSave

            shared = GroupSave(ranks, session, contents, items, call.in_background)
            if turn is not None:
                shared.snapshot(turn.buffers, copies)
            write = functools.partial(shared.write, call.afterwards)
        else:
            if turn is not None:
                session.planner.plan(items).index_maker()  # what would not load is refused at once
                items = _copied(items, turn.buffers) if is_at_hand and copies else items
                session.inputs.report()
            write = functools.partial(_save_all, session, items, call.afterwards)
        if turn is not None:
            return turn.start(session.target.name, session.target.folder, write)
        write()
        return None


def _own_group(contents: Contents) -> object:
    tensors = contents.tensors.values() if isinstance(contents.tensors, dict) else ()
    groups = ((found := frameworks.of(tensor)) and found.own_group(tensor) for tensor in tensors)
    return next(filter(None, groups), None)


def _session(contents: Contents, call: SaveCall, has_group: bool) -> SaveSession:
    options = call.format, call.max_shard_size, call.overwrite, call.durable
    if (path := opening.as_path(call.target)) is not None:  # a save under way may make it a folder
        background.wait_for_folder(path)
    where = SaveTarget(call.target, *options, call.prefers_folder or has_group)
    background.wait_for_folder(where.folder)
    return SaveSession(
        where,
        contents.metadata,
        call.dtype,
        contents.dedupe,
        call.checksums,
        call.progress,
        contents.state,
        has_group,
        contents.counters,
        contents.convention,
    )


def _copied(items: list[TensorSource | Alias], buffers: Buffers) -> list[TensorSource | Alias]:
    tensors = [item for item in items if not isinstance(item, Alias) and item.parts is None]
    copies = {copy.name: copy for copy in buffers.copy(tensors)}
    return [copies.get(item.name, item) for item in items]


def _is_free_threaded(item: TensorSource | Alias) -> bool:
    return isinstance(item, Alias) or (item.expression is not None and item.expression().any_thread)


def _save_all(
    session: SaveSession, items: list[TensorSource | Alias], afterwards: Callable[[], None] | None
) -> None:
    with contextlib.closing(session):
        session.save_all(items)
    if afterwards is not None:
        afterwards()


def _save_each(session: SaveSession, pairs: Any) -> None:
    with contextlib.closing(session):
        session.start()
        for name, tensor in pairs:
            session.add(session.inputs.take(name, tensor))
            del tensor
        session.commit()
