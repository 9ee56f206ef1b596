"""Redact, in each document, a word drawn from its text; time that and its check on one core.

python benchmarks/redaction.py DOCUMENTS [SEED]
"""

import io
import os
import random
import re
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

from reshelve.content import ExtractionOptions
from reshelve.content.extraction import extract_document
from reshelve.redaction import RedactionError
from reshelve.redaction.document import redact_document
from reshelve.redaction.terms import Term, TermMatcher

FORMATS = "pdf docx xlsx pptx odt ods odp txt csv html eml zip jpg png".split()  # noqa: SIM905
SETTINGS = ExtractionOptions(ocr="eng")


def choose_term(data: bytes, seed: str) -> tuple[str | None, bool]:
    """Return a random word of `data`, or None if it is unreadable; and whether it needs OCR."""
    extraction = extract_document(io.BytesIO(data), (parts := []).append, ExtractionOptions())
    if extraction.needs_ocr and not "".join(parts).strip():
        extract_document(io.BytesIO(data), parts.append, SETTINGS)
    words = sorted(set(re.findall(r"\b[^\W\d_]{5,}\b", "".join(parts))))
    readable = words and not extraction.error_statuses - {"needs_ocr"}
    return random.Random(seed).choice(words) if readable else None, extraction.needs_ocr


def main(directory: Path, seed: str) -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    totals = defaultdict(Counter)
    for path in sorted(directory.rglob("*")):
        kind = path.suffix[1:].lower()
        word, needs_ocr = (
            choose_term(data := path.read_bytes(), seed) if kind in FORMATS else (None, False)
        )
        if word is None:
            continue
        start_time, delivered = time.perf_counter(), True
        try:
            _, state = redact_document(data, TermMatcher([Term(word, "CUSTOM")]), SETTINGS)
            totals["notes"].update(state.notes)
        except RedactionError as error:
            print(f"{path.name}: {error}", file=sys.stderr)
            delivered = False
        seconds = time.perf_counter() - start_time
        speed = (
            Counter(pictured=1, ocr=seconds)
            if needs_ocr
            else Counter(size=len(data), plain=seconds)
        )
        totals[kind].update(speed, files=1, delivered=int(delivered))
    print(dict(totals.pop("notes")))
    print("| Format | Files | Delivered | Files/s | MB/s | With OCR, s a file |\n|" + "---|" * 6)
    for kind, t in sorted(totals.items(), key=lambda pair: -pair[1]["files"]):
        rates = ((t["files"] - t["pictured"], "plain"), (t["size"] / 1e6, "plain"))
        cells = [f"{n / t[by]:.1f}" if t[by] else "" for n, by in rates]
        ocr_seconds = f"{t['ocr'] / t['pictured']:.1f}" if t["pictured"] else ""
        print(f"| {kind} | {t['files']} | {t['delivered']} | {' | '.join(cells)} | {ocr_seconds} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]), "".join(sys.argv[2:]))
