"""Write the summary that the executor prints when a step is done, and that the report shows."""

from collections.abc import Iterable

from infra.folder_names import SUMMARY_FILE
from infra.storage import store_for


def write_summary(folder: str, lines: Iterable[str]) -> None:
    text = "".join(f"{line}\n" for line in lines)
    store_for(folder).write(f"{folder}/{SUMMARY_FILE}", text.encode(errors="backslashreplace"))
