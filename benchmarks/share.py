"""A seeded file share: log-normal sizes, a fifth of the files duplicates, nested directories."""

import math
import os
import random
from pathlib import Path

_WORDS = (
    "annual", "budget", "claim", "contract", "draft", "final", "invoice", "letter", "minutes",
    "notes", "offer", "plan", "policy", "report", "résumé", "review", "scan", "summary",
)  # fmt: skip
_EXTENSIONS = ("pdf", "pdf", "docx", "docx", "xlsx", "msg", "txt", "jpg", "pptx", "doc", "tmp")
_SECONDS_PER_YEAR = 365 * 86_400
_NEWEST_TIMESTAMP = 1_767_225_600
_FILES_PER_DIRECTORY = 40
_MAX_FILE_BYTES = 64_000_000


def make_share(root: Path, file_count: int, median_size: int, seed: int) -> None:
    rng = random.Random(seed)
    directories = [(root, 0)]
    root.mkdir(parents=True)
    while len(directories) < max(file_count // _FILES_PER_DIRECTORY, 2):
        parent, depth = rng.choice(directories)
        if depth < 9:
            directory = parent / f"{rng.choice(_WORDS).title()} {len(directories)}"
            directory.mkdir()
            directories.append((directory, depth + 1))
    weights = [rng.lognormvariate(0, 1) for _ in directories]
    noise = memoryview(rng.randbytes(_MAX_FILE_BYTES + 1_000_000))
    contents: list[tuple[int, int]] = []
    for index, (directory, _) in enumerate(rng.choices(directories, weights, k=file_count)):
        if contents and rng.random() < 0.2:
            serial, size = rng.choice(contents)
        else:
            size = min(int(rng.lognormvariate(math.log(median_size), 1.4)), _MAX_FILE_BYTES)
            contents.append((serial := index, size))
        name = f"{rng.choice(_WORDS)} {rng.choice(_WORDS)} {index}.{rng.choice(_EXTENSIONS)}"
        path = os.path.join(directory, name)
        start = serial * 7919 % 1_000_000
        with open(path, "wb") as file:
            file.write((serial.to_bytes(8, "little") + noise[start : start + size])[:size])
        date = _NEWEST_TIMESTAMP - rng.randrange(20 * _SECONDS_PER_YEAR)
        os.utime(path, (date, date))
