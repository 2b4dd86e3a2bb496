"""What obstore leaves out on S3, through botocore: profiles, regions and unfinished uploads."""

import contextlib
import datetime
import errno
import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import botocore.config
import botocore.exceptions
import botocore.session

from tensorhaul._common.text.messages import printable
from tensorhaul._storage.remote.faults import BrokenError, OptionError, StatusError
from tensorhaul._storage.remote.replies import Refusal

_ERRORS = botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError
# With one of these, obstore finds the credentials.
_OF_OBSTORE = (
    *("metadata_endpoint", "imdsv1_fallback", "web_identity_token_file"),
    *("container_credentials_relative_uri", "container_credentials_full_uri"),
)
_KEYS = ("access_key_id", "secret_access_key", "session_token")
# obstore asks again five minutes before the end. botocore renews keys with ten to go.
_LEASE = datetime.timedelta(minutes=8)


@contextlib.contextmanager
def _as_faults() -> Iterator[None]:
    """Give a request's failure the form that `faults.translating` takes."""
    try:
        yield
    except botocore.exceptions.ClientError as error:
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        code = error.response.get("Error", {}).get("Code") or ""
        raise StatusError(Refusal(status, code)) from None
    except (botocore.exceptions.ConnectionError, botocore.exceptions.HTTPClientError):
        raise BrokenError from None


class Bucket:
    """The options come first, then the environment, and then the profile."""

    def __init__(
        self, base: str, options: Mapping[str, Any], connection: Mapping[str, Any]
    ) -> None:
        self._base = base
        self._name = base.partition("://")[2]
        self.store = dict(options)
        self.connection = dict(connection)
        self._session = botocore.session.Session(profile=self.store.pop("profile", None))
        skips_signature = str(self._given("skip_signature")).lower()
        self._is_anonymous = skips_signature in ("true", "1", "yes", "on")
        with self._explaining():
            self._read_profile()
            if not self._is_anonymous:
                self._find_credentials()

    def _given(self, key: str, *variables: str) -> Any:
        values = (os.environ.get(f"AWS_{name}") for name in (*variables, key.upper()))
        return self.store.get(key, next(filter(None, values), None))

    def _read_profile(self) -> None:
        profile = self._session.get_scoped_config()
        setting = self._session.get_config_variable
        services = self._session.full_config.get("services", {}).get(profile.get("services"), {})
        endpoint = self._given("endpoint", "ENDPOINT_URL_S3", "ENDPOINT_URL") or (
            services.get("s3", {}).get("endpoint_url", profile.get("endpoint_url"))
        )
        if endpoint:
            self.store["endpoint"] = endpoint
        if "AWS_ENDPOINT_URL_S3" in os.environ and endpoint:  # or obstore would prefer that
            self.store["aws_endpoint_url_s3"] = endpoint
        if region := self._given("region") or self.store.get("default_region") or setting("region"):
            self.store["region"] = region
        if bundle := setting("ca_bundle"):
            self.connection.setdefault("root_certificate", Path(bundle).expanduser().read_bytes())

    def _find_credentials(self) -> None:
        if self.store.keys() & {"credential_provider", *_OF_OBSTORE}:
            return
        if "access_key_id" in self.store:
            if "secret_access_key" not in self.store:
                raise OptionError(f"{self._base}: access_key_id needs a secret_access_key too")
            self._session.set_credentials(*(self.store.pop(key, None) for key in _KEYS))
        elif "AWS_METADATA_ENDPOINT" in os.environ and self._session.profile is None:
            return
        if (credentials := self._session.get_credentials()) is None:
            raise botocore.exceptions.NoCredentialsError

        def provide() -> dict[str, Any]:
            keys = credentials.get_frozen_credentials()
            names = "access_key_id", "secret_access_key", "token", "expires_at"
            end = datetime.datetime.now(datetime.UTC) + _LEASE
            return dict(
                zip(names, (keys.access_key, keys.secret_key, keys.token, end), strict=True)
            )

        provide()  # a lapsed sign-in shows here, in its own words
        if credentials.method != "env":  # as a provider, so that the environment's do not mix in
            self.store["credential_provider"] = provide

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except botocore.exceptions.NoCredentialsError:
            cause = (
                "No AWS credentials were found; set them in the environment, a profile or the "
                "storage options, or for a public bucket set AWS_SKIP_SIGNATURE=true"
            )
            raise PermissionError(errno.EACCES, cause, self._base) from None
        except _ERRORS as error:
            cause = (
                f"The AWS settings cannot be used ({printable(str(error).strip()[:300])}); "
                "correct the profile, or sign in again with `aws sso login`"
            )
            raise PermissionError(errno.EACCES, cause, self._base) from None

    @functools.cached_property
    def _client(self) -> Any:
        proxy = self.connection.get("proxy_url")
        keys = {}
        config = botocore.config.Config(
            connect_timeout=5,
            read_timeout=15,
            retries={"total_max_attempts": 1},
            proxies=proxy and dict.fromkeys(("http", "https"), proxy),
            signature_version=botocore.UNSIGNED if self._is_anonymous else None,
        )
        provider = self.store.get("credential_provider")
        if provider is not None and getattr(provider, "__module__", None) != __name__:
            own = provider()
            own["session_token"] = own.get("token")
            keys = {f"aws_{key}": own[key] for key in _KEYS}
        region = self.store.get("region", "us-east-1")
        endpoint = self.store.get("endpoint")
        return self._session.create_client(
            "s3", region, endpoint_url=endpoint, config=config, **keys
        )

    def relocate(self) -> bool:
        """Ask where the bucket is. False if that is nothing new."""
        try:
            reply = self._client.head_bucket(Bucket=self._name)
        except (*_ERRORS, ValueError) as error:  # a refusal tells it too
            reply = getattr(error, "response", None) or {}
        region = reply.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("x-amz-bucket-region")
        if region in (None, self.store.get("region", "us-east-1")):
            return False
        self.store["region"] = region
        return True

    def paths(self, prefix: str, folders: bool) -> list[str]:
        pages = self._client.get_paginator("list_objects_v2")
        found = pages.paginate(Bucket=self._name, Prefix=prefix, Delimiter="/")
        with self._explaining(), _as_faults():
            paths = found.search("CommonPrefixes[].Prefix" if folders else "Contents[].Key")
            return [path.removesuffix("/") for path in paths if path and path.isprintable()]

    def unfinished_uploads(self, prefix: str) -> list[tuple[str, str]]:
        """Their paths and identifiers, as far as the store and the permissions allow."""
        with contextlib.suppress(*_ERRORS, ValueError):  # botocore refuses some hosts' names
            pages = self._client.get_paginator("list_multipart_uploads")
            found = pages.paginate(Bucket=self._name, Prefix=prefix).search("Uploads[]")
            return [(upload["Key"], upload["UploadId"]) for upload in found if upload]
        return []

    def abort_upload(self, path: str, identifier: str) -> None:
        with contextlib.suppress(*_ERRORS):
            self._client.abort_multipart_upload(Bucket=self._name, Key=path, UploadId=identifier)
