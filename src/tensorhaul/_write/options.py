"""The choices of one save."""

from collections.abc import Mapping

import msgspec

from tensorhaul._common.runtime.progress import ProgressOption


class SaveOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The public functions' keywords, as they were given."""

    metadata: Mapping[str, str] | None = None
    dtype: object = None
    max_shard_size: object = None
    dedupe: bool | None = False  # None: where the format can
    checksums: bool = False
    overwrite: bool = True
    durable: bool | None = None
    format: str | None = None
    progress: ProgressOption = False
    group: object = None
    background: bool = False
    verify: bool = False  # whether sources are compared with their checksums, even with no new ones
    records: Mapping[str, str] = {}  # more metadata keys of ours, for every file
    has_checked_patterns: bool = False  # as a conversion has, against all the parts of its model
