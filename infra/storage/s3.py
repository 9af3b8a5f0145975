"""The store on Amazon S3, or on any server that speaks its protocol.

s3fs reads the standard `AWS_*` variables for the credentials, the region and the endpoint, and it retries.
"""

import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import fsspec.asyn

from infra.checksums import checksum_of_file
from infra.errors import InputError
from infra.storage.buckets import BucketStore, as_os_error, split_file, split_folder
from infra.storage.store import Listing

_PARALLEL_REQUESTS = 16
_LOST_THE_RACE = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")


class S3Store(BucketStore):
    def __init__(self) -> None:
        try:
            import s3fs
        except ImportError:
            raise InputError(
                "s3:// needs s3fs, which is not installed here; "
                "install Stepstone with its [s3] extra, or run `./run --with s3` in its checkout"
            ) from None
        with as_os_error("reach", "S3"):
            self._fs = s3fs.S3FileSystem(use_listings_cache=False, config_kwargs={"max_pool_connections": 64})

    def read(self, url: str) -> bytes | None:
        found = self.read_versioned(url)
        return found and found[0]

    def read_range(self, url: str, start: int, end: int) -> bytes:
        with as_os_error("read", url):
            return self._get(url, Range=f"bytes={start}-{end - 1}")[0]

    def read_versioned(self, url: str) -> tuple[bytes, object] | None:
        with as_os_error("read", url):
            try:
                return self._get(url)
            except OSError as error:
                if _code_of(error) == "NoSuchKey":
                    return None
                raise

    def write(self, url: str, data: bytes, *, durable: bool = True) -> None:
        with as_os_error("write", url):
            self._fs.pipe_file(url, data)

    def swap(self, url: str, data: bytes, version: object | None) -> bool:
        condition = {"IfNoneMatch": "*"} if version is None else {"IfMatch": version}
        with as_os_error("write", url):
            try:
                self._fs.call_s3("put_object", **_address(url), Body=data, **condition)
            except OSError as error:
                if _code_of(error) not in _LOST_THE_RACE:
                    raise
                # A write whose answer was lost is sent again, and then conflicts with its own first try.
                return self.read(url) == data
        return True

    def children(self, url: str) -> Listing:
        listing, start = Listing([], []), len(split_folder(url)[1])
        for page in self._pages(url, Delimiter="/"):
            listing.folders.extend(
                name for each in page.get("CommonPrefixes", []) if (name := each["Prefix"][start:-1])
            )
            listing.files.extend(name for item in page.get("Contents", []) if (name := item["Key"][start:]))
        return listing

    def checksums(self, url: str, files: Iterable[str]) -> dict[str, str]:
        """S3 has a CRC-32C only for objects whose writer sent one, so the files are read back."""
        present = self.sizes(url)
        names = [name for name in files if name in present]

        def checksum_of(name: str) -> str:
            with as_os_error("read", f"{url}/{name}"), self._fs.open(f"{url}/{name}", size=present[name]) as file:
                return checksum_of_file(file)

        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            return dict(zip(names, pool.map(checksum_of, names), strict=True))

    def delete(self, url: str) -> None:
        with as_os_error("delete", url):
            self._fs.call_s3("delete_object", **_address(url))

    def regions(self, url: str) -> list[str]:
        with as_os_error("find the region of", url):
            headers = self._fs.call_s3("head_bucket", Bucket=split_folder(url)[0])["ResponseMetadata"]["HTTPHeaders"]
        return [region] if (region := headers.get("x-amz-bucket-region")) else []

    def custom_server(self) -> tuple[str, str] | None:
        """Return the endpoint and region in use, wherever they were configured. None if the server is Amazon's."""
        client = self._fs.s3.meta
        is_amazon = re.search(r"//s3[\w.-]*\.amazonaws\.com(\.cn)?$", client.endpoint_url)
        return None if is_amazon else (client.endpoint_url.rstrip("/"), client.region_name or "us-east-1")

    def _get(self, url: str, **options: str) -> tuple[bytes, object]:
        """Return an object's content and its ETag, which come from one request and so belong together."""

        async def get() -> tuple[bytes, object]:
            answer = await self._fs._call_s3("get_object", **_address(url), **options)
            async with answer["Body"] as body:
                return await body.read(), answer["ETag"]

        from s3fs.core import _error_wrapper as with_retries  # A request's own retries do not cover its body.

        return fsspec.asyn.sync(self._fs.loop, with_retries, get, retries=self._fs.retries)

    def _objects(self, url: str) -> dict[str, int]:
        start = len(split_folder(url)[1])
        return {item["Key"][start:]: item["Size"] for page in self._pages(url) for item in page.get("Contents", [])}

    def _pages(self, url: str, **query: str) -> Iterator[dict[str, Any]]:
        bucket, prefix = split_folder(url)
        while True:
            with as_os_error("list", url):
                try:
                    page = self._fs.call_s3("list_objects_v2", Bucket=bucket, Prefix=prefix, **query)
                except FileNotFoundError:
                    raise OSError(f"there is no bucket {bucket!r}; correct its name, or make it") from None
            yield page
            if not page.get("IsTruncated"):
                return
            query["ContinuationToken"] = page["NextContinuationToken"]


def _address(url: str) -> dict[str, str]:
    return dict(zip(("Bucket", "Key"), split_file(url), strict=True))


def _code_of(error: OSError) -> str | None:
    """Return S3's own name for an error. s3fs raises an `OSError`, and chains the client's error to it."""
    return getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
