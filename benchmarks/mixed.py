"""A seeded share of readable documents: real ones, and any number made from their text."""

import random
import shutil
import sys
from datetime import UTC, datetime
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

from make_share import OFFER, build_csv, build_docx, build_eml, build_pdf, build_xlsx, build_zip

_SENT = datetime(2020, 1, 1, tzinfo=UTC)


def _build_rows(lines):
    return [[index, line[:60], len(line) * 7] for index, line in enumerate(lines)]


#: Each format's weight, and the function that builds it from paragraphs.
_FORMATS = {
    "pdf": (6, build_pdf),
    "docx": (6, build_docx),
    "txt": (2, lambda lines: "\n".join(lines).encode()),
    "xlsx": (2, lambda lines: build_xlsx(_build_rows(lines))),
    "csv": (1, lambda lines: build_csv(_build_rows(lines)).encode()),
    "eml": (
        2,
        lambda t: build_eml(
            "a@example.com", "Notes", _SENT, t[0], {"notes.docx": build_docx(t[1:])}
        ),
    ),
    "zip": (1, lambda t: build_zip({"a.pdf": build_pdf(t[::2]), "b.docx": build_docx(t[1::2])})),
    "tmp": (1, lambda lines: lines[0].encode()),
}


def make_mixed_share(
    root: Path, file_count: int, data: Path, seed: int, *, real: bool = True
) -> None:
    """`data` has `documents`, and their text in `tika-text`. A fifth of the files are copies."""
    rng = random.Random(seed)
    texts = (path.read_text("utf-8") for path in sorted(data.glob("tika-text/*/*")))
    lines = (" ".join(line.split()) for text in texts for line in text.splitlines())
    prose = [line[:1_000] for line in lines if len(line) > 60 and line.isascii()]
    prose = [line for line in prose if line.isprintable()]
    created_paths = []
    if real:
        shutil.copytree(data / "documents", root / "Public", copy_function=shutil.copyfile)
    for index in range(file_count):
        directory = root / f"Team {index // 1_000}" / f"Project {index // 40}"
        directory.mkdir(parents=True, exist_ok=True)
        if created_paths and rng.random() < 0.2:
            original = rng.choice(created_paths)
            shutil.copyfile(original, directory / f"Copy {index}{original.suffix}")
            continue
        (kind,) = rng.choices(list(_FORMATS), [weight for weight, _ in _FORMATS.values()])
        paragraphs = rng.choices(prose, k=2 + int(rng.lognormvariate(2.7, 1)))
        paragraphs += OFFER.splitlines() * (rng.random() < 0.1)
        created_paths.append(directory / f"Report {index}.{kind}")
        created_paths[-1].write_bytes(_FORMATS[kind][1](paragraphs))
