"""Tell the documents in a folder from the notes that come with them, such as a README."""

import re
from collections.abc import Callable

from infra import InputError

_NOTE = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog|authors|data(set)?[_-]?card|checksums?|(md5|sha\d+)sums?)"
    r"(\.(md|txt|rst|cff|bib))?|.*\.(md5|sha\d+)|_success|dataset_infos?\.json",
    re.IGNORECASE,
)


def notes_among(urls: list[str], place: str, holds_records: Callable[[str], bool]) -> set[str]:
    """Return the files that are no documents, among those of the folder or glob `place`.

    Beside records, any other plain text may be a document or a note, so it is refused. Among plain text, a README is
    a note only if all the documents end in `.txt` and it does not.
    """
    notes = {url for url in urls if is_named_like_a_note(url)}
    others = [url for url in urls if url not in notes]
    texts = [url for url in others if not holds_records(url)]
    if 0 < len(texts) < len(others):
        raise InputError(
            f"a folder or glob must hold either records or plain text, and {place} has {texts[0]} beside records; "
            "choose the records with a glob, as in 'data/*.jsonl', or give a list with a glob for each kind"
        )
    if not others or not all(map(_ends_in_txt, texts)):
        return set()
    return {url for url in notes if not (texts and _ends_in_txt(url))}


def is_named_like_a_note(url: str) -> bool:
    return _NOTE.fullmatch(url.rpartition("/")[2]) is not None


def _ends_in_txt(url: str) -> bool:
    return re.search(r"\.txt(\.\w+)?$", url, re.IGNORECASE) is not None
