"""The one save sequence: alone or from ranks, now or in the background."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

import msgspec

from tensorhaul._distributed import ranks_of
from tensorhaul._distributed.coordinator import Coordinator
from tensorhaul._frameworks import registry as frameworks
from tensorhaul._read.partition import Rank
from tensorhaul._storage import opening, pending
from tensorhaul._write import background
from tensorhaul._write.contents import Contents
from tensorhaul._write.inputs import pairs_of
from tensorhaul._write.options import SaveOptions
from tensorhaul._write.plan import Alias
from tensorhaul._write.session import SaveSession
from tensorhaul._write.snapshot import Buffers
from tensorhaul._write.target import SaveTarget
from tensorhaul._write.tensor_source import TensorSource

Item = TensorSource | Alias


def run(
    describe: Callable[[], Contents],
    target: Any,
    options: SaveOptions,
    *,
    prefers_folder: bool = False,
    afterwards: Callable[[], None] | None = None,
) -> "Future[None] | None":
    """Save what `describe` gives. It may raise, and then does so on every rank.

    With `prefers_folder`, a new target without a suffix is a folder. `afterwards` is a last step,
    once the checkpoint is in place.
    """
    if isinstance(options.group, Rank):
        raise TypeError("a save's ranks exchange data, so its group is a process group, not a Rank")
    ranks = ranks_of(options.group)
    with contextlib.ExitStack() as cleanup:
        with ranks.together():
            turn = cleanup.enter_context(background.turn()) if options.background else None
            pending.warn_of_failure()
            contents = describe()
        if options.group is None:
            ranks = ranks_of(own_group(contents))
        has_group = isinstance(ranks, Coordinator)

        with ranks.together():
            pairs = pairs_of(contents.tensors)
            where = _target(target, options, prefers_folder or has_group)
            if options.metadata is None:
                options = msgspec.structs.replace(options, metadata=contents.metadata)
            session = SaveSession(where, options, contents.facts, has_group)
            # Another kind of mapping may make its tensors on demand.
            is_at_hand = isinstance(contents.tensors, dict | list | tuple)
            if is_at_hand:
                items = session.inputs.take_all(pairs)
            elif turn is None and not has_group:
                _save_each(session, pairs)
                return None
            else:  # each is copied before the next is made
                buffers = Buffers(pins=False) if turn is None or has_group else turn.buffers
                items = [
                    _copied(session, [session.inputs.take(*pair)], buffers, {})[0] for pair in pairs
                ]

        write: Callable[[], None]
        needs_copies = not (contents.is_unchanging and all(map(_is_free_threaded, items)))
        if isinstance(ranks, Coordinator):
            from tensorhaul._distributed.saving import GroupSave

            shared = GroupSave(ranks, session, items, options.background)
            if turn is not None:
                shared.snapshot(turn.buffers, needs_copies)
            write = functools.partial(shared.write, afterwards)
        else:
            if turn is not None:
                plan = session.planner.plan(items)
                plan.index_maker()  # what would not load is refused at once
                if is_at_hand and needs_copies:
                    offsets = plan.offsets({item.name: item.nbytes for item in items})
                    items = _copied(session, items, turn.buffers, offsets)
                session.inputs.report()
            write = functools.partial(_save_all, session, items, afterwards)
        if turn is not None:
            return turn.start(where, write)
        write()
        return None


def own_group(contents: Contents) -> object:
    tensors = contents.tensors.values() if isinstance(contents.tensors, dict) else ()
    groups = ((found := frameworks.of(tensor)) and found.own_group(tensor) for tensor in tensors)
    return next(filter(None, groups), None)


def _target(target: Any, options: SaveOptions, prefers_folder: bool) -> SaveTarget:
    if (path := opening.as_path(target)) is not None:  # a save under way may make it a folder
        pending.wait_to_save(path)
    where = SaveTarget(target, options, prefers_folder)
    pending.wait_to_save(where.folder)
    return where


def _copied(
    session: SaveSession, items: list[Item], buffers: Buffers, offsets: dict[str, int]
) -> list[Item]:
    tensors = [item for item in items if not isinstance(item, Alias) and item.parts is None]
    copies = {copy.name: copy for copy in buffers.copy(tensors, offsets)}
    session.confirm(tensors)
    return [copies.get(item.name, item) for item in items]


def _is_free_threaded(item: Item) -> bool:
    return isinstance(item, Alias) or (item.expression is not None and item.expression().any_thread)


def _save_all(
    session: SaveSession, items: list[Item], afterwards: Callable[[], None] | None
) -> None:
    with contextlib.closing(session):
        session.save_all(items)
    if afterwards is not None:
        afterwards()


def _save_each(session: SaveSession, pairs: Iterable[tuple[str, Any]]) -> None:
    with contextlib.closing(session):
        session.start()
        for name, tensor in pairs:
            session.add(session.inputs.take(name, tensor))
            del tensor
        session.commit()
