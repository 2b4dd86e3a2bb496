"""Reads and saves that the ranks of a process group share."""

from tensorhaul._common.text.messages import quote
from tensorhaul._frameworks import registry as frameworks
from tensorhaul._read.executor import Ranks
from tensorhaul._read.partition import Rank


def ranks_of(group: object) -> Ranks:
    """What a `group=` names. The rest of this package is imported only for a process group."""
    if group is None or isinstance(group, Rank):
        return Ranks(group)
    found = frameworks.process_group(group)
    if found is None:
        raise TypeError(
            "group is a tensorhaul.Rank, or a torch or Paddle process group that this "
            f'process is in, or "jax", not {quote(group)}'
        )
    from tensorhaul._distributed.executor import ProcessGroup

    return ProcessGroup(found)
