"""What a pass over records has read, kept and dropped, and the files that say so."""

import json
from collections import Counter
from dataclasses import dataclass, field

from infra.storage import store_for
from steps.data.record_parts import write_dataset_card
from steps.data.sources.step_files import COUNTS_FILE, DROPPED_FILE
from steps.formats.summary_file import write_summary

FORMAT = 1
_MOST_REASONS, _MOST_SAMPLES, _SAMPLE_CHARACTERS = 30, 10, 500
_SUMMARY_SAMPLES, _SUMMARY_CHARACTERS = 2, 90


@dataclass
class Findings:
    read: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    samples: dict[str, list[str]] = field(default_factory=dict)  # The first texts that were dropped, by reason.

    def drop(self, reason: str, text: object) -> None:
        self.dropped[reason] += 1
        if self.dropped[reason] <= _MOST_SAMPLES:
            self._sample(reason, [str(text)[:_SAMPLE_CHARACTERS]])

    def add(self, other: "Findings") -> None:
        self.read += other.read
        self.dropped += other.dropped
        for reason, texts in other.samples.items():
            self._sample(reason, texts)

    def _sample(self, reason: str, texts: list[str]) -> None:
        if reason in self.samples or len(self.samples) < _MOST_REASONS:
            self.samples[reason] = [*self.samples.get(reason, []), *texts][:_MOST_SAMPLES]


def write_findings(folder: str, findings: Findings) -> None:
    kept, dropped = findings.read - findings.dropped.total(), dict(findings.dropped.most_common())
    lines = [f"kept {kept:,} of {findings.read:,} records ({kept / findings.read:.1%})"]
    print(lines[0] if kept else f"warning: all {findings.read:,} records were dropped")
    for reason, count in findings.dropped.most_common(_MOST_REASONS):
        lines.append(f"dropped {count:,}: {reason}")
        lines += [f"    {text[:_SUMMARY_CHARACTERS]!r}" for text in findings.samples.get(reason, [])[:_SUMMARY_SAMPLES]]
    if len(dropped) > _MOST_REASONS:
        lines.append(f"{COUNTS_FILE} has {len(dropped) - _MOST_REASONS:,} more reasons")
    texts = {
        COUNTS_FILE: json.dumps({"format": FORMAT, "read": findings.read, "kept": kept, "dropped": dropped}, indent=1),
        DROPPED_FILE: json.dumps({"format": FORMAT, "samples": findings.samples}, indent=1, ensure_ascii=False),
    }
    for name, text in texts.items():
        store_for(folder).write(f"{folder}/{name}", f"{text}\n".encode(errors="backslashreplace"))
    write_dataset_card(folder)
    write_summary(folder, lines)
