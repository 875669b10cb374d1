"""Paths in S3, Google Cloud Storage and Azure Blob Storage, each with the settings that its client needs.

A path is pickled without its client, so each process builds its own from its environment, and no key travels.
"""

import json
import os
from collections.abc import Mapping
from typing import Any

from upath import UPath
from upath.implementations.cloud import AzurePath, GCSPath, S3Path
from upath.registry import register_implementation

from nrl_api.errors import UserError

# Other processes write to the store too, so no listing may be remembered.
_NO_CACHE = {"use_listings_cache": False}


class _S3Path(S3Path):
    @classmethod
    def _fs_factory(cls, urlpath: str, protocol: str, storage_options: Mapping[str, Any]) -> Any:
        from s3fs import S3FileSystem

        config = {}
        if os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT_URL_S3"):
            # Many stores other than Amazon's refuse the checksum headers that botocore sends by default.
            for setting in ("request_checksum_calculation", "response_checksum_validation"):
                config[setting] = os.environ.get(f"AWS_{setting.upper()}", "when_required")
        # Cloudflare's R2 refuses an upload whose parts differ in size.
        return S3FileSystem(**{"fixed_upload_size": True, "config_kwargs": config, **_NO_CACHE, **storage_options})


class _GcsPath(GCSPath):
    @classmethod
    def _fs_factory(cls, urlpath: str, protocol: str, storage_options: Mapping[str, Any]) -> Any:
        os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
        # The package's default class asks a second API, by gRPC, for the kind of each bucket.
        from gcsfs.core import GCSFileSystem

        return GCSFileSystem(**{"token": _google_token(), "access": "read_write", **_NO_CACHE, **storage_options})


class _AzurePath(AzurePath):
    @classmethod
    def _fs_factory(cls, urlpath: str, protocol: str, storage_options: Mapping[str, Any]) -> Any:
        from adlfs import AzureBlobFileSystem

        has_account = os.environ.get("AZURE_STORAGE_ACCOUNT_NAME") or os.environ.get("AZURE_STORAGE_CONNECTION_STRING")
        if not (has_account or storage_options):
            raise UserError(
                f"{urlpath} needs the name of its storage account; set AZURE_STORAGE_ACCOUNT_NAME "
                "in the storage's Secret or in the profile's env"
            )
        try:
            return AzureBlobFileSystem(**{"anon": False, **_NO_CACHE, **storage_options})
        except ValueError as error:
            raise UserError(f"{urlpath}: the AZURE_STORAGE_ variables are not valid: {error}") from None


PATH_CLASSES: dict[str, type[UPath]] = {"s3": _S3Path, "gs": _GcsPath, "az": _AzurePath}
# UPath takes only registered classes. A user's code in this process gets them too, with any options that it gives.
for _scheme, _path_class in PATH_CLASSES.items():
    register_implementation(_scheme, _path_class, clobber=True)


def _google_token() -> str | dict[str, Any]:
    """Returns the credentials for gcsfs, which left to itself would go on without any when it finds none."""
    if key_text := os.environ.get("GOOGLE_CREDENTIALS"):
        from google.oauth2 import service_account

        try:
            key: dict[str, Any] = json.loads(key_text)
            service_account.Credentials.from_service_account_info(key)
        except (ValueError, AttributeError):
            raise UserError(
                "GOOGLE_CREDENTIALS is no service account's key; give it the text of the key's JSON file"
            ) from None
        return key
    return "anon" if os.environ.get("STORAGE_EMULATOR_HOST") else "google_default"
