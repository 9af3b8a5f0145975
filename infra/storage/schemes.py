"""The URL schemes that Stepstone knows."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from infra.storage.store import Store


@dataclass(frozen=True)
class Scheme:
    """A URL scheme. With `open_store`, its buckets can serve as a prefix. Without, it is only a source of documents."""

    name: str
    open_store: Callable[[], Store] | None = None
    client: str = ""  # The package behind the store.
    can_be_listed: bool = True
    variables: tuple[str, ...] = ()  # Those of the driver that a worker on another host needs, to reach the store.


def _open_gcs() -> Store:
    from infra.storage.gcs import GcsStore

    return GcsStore()


def _open_s3() -> Store:
    from infra.storage.s3 import S3Store

    return S3Store()


_AWS_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_EC2_METADATA_DISABLED",
)
_GCS = Scheme("gs", _open_gcs, "gcsfs")
SCHEMES = {
    "gs": _GCS,
    "gcs": _GCS,
    "s3": Scheme("s3", _open_s3, "s3fs", variables=_AWS_VARIABLES),
    "hf": Scheme("hf"),
    "http": Scheme("http", can_be_listed=False),
    "https": Scheme("https", can_be_listed=False),
}
BUCKET_SCHEMES = " or ".join(dict.fromkeys(f"{each.name}://" for each in SCHEMES.values() if each.open_store))


def is_remote(url: str) -> bool:
    return "://" in url


def scheme_of(url: str) -> Scheme | None:
    """Return the URL's scheme, or None for a local path or an unknown scheme."""
    return SCHEMES.get(url.partition("://")[0]) if is_remote(url) else None


def is_in_bucket(url: str) -> bool:
    return (scheme := scheme_of(url)) is not None and scheme.open_store is not None


def variables_for(urls: Iterable[str]) -> dict[str, str]:
    """Return the environment variables by which this process reaches the stores of these URLs."""
    schemes = {scheme for url in urls if (scheme := scheme_of(url))}
    return {name: os.environ[name] for scheme in schemes for name in scheme.variables if name in os.environ}


def is_on_hub(url: str) -> bool:
    return scheme_of(url) is SCHEMES["hf"]


def is_on_web_server(url: str) -> bool:
    return (scheme := scheme_of(url)) is not None and not scheme.can_be_listed
