"""The object stores that a URI can name, and the variables from which their clients take addresses and keys."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ObjectStore:
    """What a kind of object store needs: a client library and credentials."""

    extra: str  # The extra of nrl that installs its client.
    secret_keys: tuple[tuple[str, ...], ...]  # A Secret for it has all the keys of at least one of these sets.


BY_SCHEME = {
    "s3": ObjectStore("s3", (("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),)),
    "gs": ObjectStore("gcs", (("GOOGLE_CREDENTIALS",), ("STORAGE_EMULATOR_HOST",))),
    "az": ObjectStore(
        "azure",
        (
            ("AZURE_STORAGE_CONNECTION_STRING",),
            ("AZURE_STORAGE_ACCOUNT_NAME",),
            ("AZURE_STORAGE_ACCOUNT_KEY",),
            ("AZURE_STORAGE_SAS_TOKEN",),
        ),
    ),
}
VARIABLE_PREFIXES = ("AWS_", "GOOGLE_", "AZURE_", "STORAGE_EMULATOR_HOST")


def scheme_of(location: str) -> str | None:
    """Returns the scheme of a URI, such as `s3`, and None for a path."""
    scheme, separator, _ = location.partition("://")
    return scheme if separator else None


def store_of(uri: str) -> ObjectStore:
    return BY_SCHEME[uri.partition("://")[0]]
