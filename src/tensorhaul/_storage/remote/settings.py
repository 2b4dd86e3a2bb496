"""From `storage_options` and the environment to what obstore's stores take."""

import contextlib
import dataclasses
import datetime
import os
from collections.abc import Mapping
from typing import Any

_PREFIXES = {"s3": "aws_", "gs": "google_", "az": "azure_"}
_OF_CONNECTIONS = (
    *("allow_http", "allow_invalid_certificates", "root_certificate", "randomize_addresses"),
    *("timeout", "connect_timeout", "read_timeout", "pool_idle_timeout", "pool_max_idle_per_host"),
    *("proxy_url", "proxy_ca_certificate", "proxy_excludes", "http1_only", "http2_only"),
    *("http2_keep_alive_interval", "http2_keep_alive_timeout", "http2_keep_alive_while_idle"),
    *("default_content_type", "default_headers", "user_agent"),
)
# As boto3, s3fs and obstore also spell them.
_S3_SYNONYMS = {
    **dict.fromkeys(("endpoint_url", "endpoint_url_s3"), "endpoint"),
    "region_name": "region",
    "profile_name": "profile",
    "anon": "skip_signature",
    "key": "access_key_id",
    "secret": "secret_access_key",
    "token": "session_token",
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """A client's options. Two are equal if they would make equal clients."""

    identity: str = dataclasses.field(repr=False)
    store: dict[str, Any] = dataclasses.field(compare=False, repr=False)
    connection: dict[str, Any] = dataclasses.field(compare=False, repr=False)


def settings_for(base: str, options: Mapping[str, Any]) -> Settings:
    """Sort the options into those of the store and those of its connections.

    A server without a cloud's protocol takes only the options of connections.
    """
    scheme = base.partition(":")[0]
    store = {}
    # obstore forgets the environment's connection settings once it is given any.
    connection = _connection_variables(scheme)
    nested = {**options.get("config", {}), **options.get("client_options", {})}
    for given, value in {**nested, **options}.items():
        key = given.lower().removeprefix("aws_")
        if value is None or key in ("config", "client_options"):
            continue
        if key in _OF_CONNECTIONS:
            connection[key] = _as_duration(value) if key.endswith("timeout") else value
        elif scheme == "s3":
            store[_S3_SYNONYMS.get(key, key)] = value.strip() if isinstance(value, str) else value
        elif scheme == "gs" and key == "endpoint":
            store["base_url"] = value
        elif scheme in _PREFIXES:
            store[key] = value
    identity = repr((store, connection, _surroundings()))
    return Settings(identity=identity, store=store, connection=connection)


def _connection_variables(scheme: str) -> dict[str, Any]:
    """The options of connections that the environment sets for a cloud."""
    if scheme not in _PREFIXES:
        return {}
    variables = {key: (_PREFIXES[scheme] + key).upper() for key in _OF_CONNECTIONS}
    return {key: os.environ[name] for key, name in variables.items() if name in os.environ}


def _as_duration(value: Any) -> Any:
    with contextlib.suppress(TypeError, ValueError):
        return datetime.timedelta(seconds=float(value))
    return value


def _surroundings() -> list[object]:
    """What a client reads once. A long run has to notice keys that were renewed."""
    found: list[Any] = sorted(
        item
        for item in os.environ.items()
        if item[0].startswith(("AWS_", "AZURE_", "GOOGLE_")) or item[0].lower().endswith("_proxy")
    )
    for variable, name in ("SHARED_CREDENTIALS", "credentials"), ("CONFIG", "config"):
        with contextlib.suppress(OSError):
            path = os.environ.get(f"AWS_{variable}_FILE", f"~/.aws/{name}")
            found.append(os.stat(os.path.expanduser(path)).st_mtime_ns)
    return found
