"""What a save stores."""

from collections.abc import Mapping
from typing import Any

import msgspec

from tensorhaul._write.facts import Facts


class Contents(msgspec.Struct, frozen=True):
    """Tensors, and all that is known of them."""

    tensors: Any  # a mapping, or pairs
    facts: Facts
    metadata: Mapping[str, str] | None = None  # the source's own, unless the caller gives other
    is_unchanging: bool = False  # nobody can change or close them, so they need no snapshot
