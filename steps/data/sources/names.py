"""The name under which a source's file is recorded. It holds no secret, and does not depend on where the prefix is."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from executor.masking import Mask
from executor.process.attempt import running_job
from executor.secrets import has_secret_name
from infra.storage.schemes import is_on_web_server, is_remote

# The parameters with which S3, GCS, CloudFront and Azure sign a URL. They differ each time that it is signed.
_SIGNING = re.compile(
    r"x-(amz|goog)-.*|awsaccesskeyid|googleaccessid|key-pair-id|expires|signature|sig|auth|authorization|jwt", re.I
)
_SIGNING_BESIDE_A_SIGNATURE = re.compile(r"policy|s[eprtv]|s[pr]r|srt|ss|sip|sk(oid|tid|[tesv])", re.I)


def recorded_names(urls: Iterable[str]) -> Iterator[str]:
    """Yield each URL's name. URLs that differ only in their secrets may be different files, so they are numbered."""
    mask, counts = Mask({}), Counter[str]()
    for url in urls:
        name = _relative(_without_login(url) if is_on_web_server(url) else url)
        name = mask.values({"url": name})["url"] if is_remote(name) else name
        counts[name] += 1
        yield name if counts[name] == 1 else f"{name}#{counts[name]}"


def recorded_name(url: str) -> str:
    return next(recorded_names([url]))


def _without_login(url: str) -> str:
    address, _, query = re.sub(r"^(\w+://)[^/?#]*@", r"\1", url).partition("?")
    parameters = [(each.partition("=")[0], each) for each in query.split("&") if each]
    is_signed = any(name.lower() in ("sig", "signature") for name, _ in parameters)
    kept = [
        parameter
        for name, parameter in parameters
        if not _SIGNING.fullmatch(name)
        if not (is_signed and _SIGNING_BESIDE_A_SIGNATURE.fullmatch(name))
        if name.lower() == "key" or not has_secret_name(name)  # A plain `key` often names the file.
    ]
    return f"{address}?{'&'.join(kept)}" if kept else address


def _relative(url: str) -> str:
    """Return a path from the prefix or, starting with `./`, from the driver's folder. Leave any other as it is."""
    if job := running_job():
        if url.startswith(f"{job.prefix}/"):
            return url.removeprefix(f"{job.prefix}/")
        if url.startswith(folder := os.path.join(job.folder, "")):
            return f"./{url.removeprefix(folder)}"
    return url
