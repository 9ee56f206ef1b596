"""Time the PII scan beside Presidio's patterns-only mode, each on one core; then score it.

    python benchmarks/pii.py TEXTS [LABELLED]

TEXTS is a directory of .txt files of prose. Presidio is slower on long texts, so it is given short
ones, and only a sample. LABELLED is a directory of .jsonl files with spans.
"""

import argparse
import io
import os
import sys
import time
from functools import partial
from pathlib import Path

os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from fixtures import labelled_texts, presidio_baseline
from reshelve.pii import registry
from reshelve.pii.chunks import CHUNK_BYTES
from reshelve.pii.scan_task import FindingAggregator
from reshelve.pii.scanner import Scanner

DEFAULT_KINDS = registry.get_default_kinds(["us", "uk"])
SHORT_LENGTH, SAMPLE_LENGTH, TOTAL_LENGTH, PASS_COUNT = 3_000, 200_000, 16_000_000, 3


def measure_throughput(function, texts: list[str], passes: int = 1) -> float:
    def time_pass() -> float:
        start_time = time.perf_counter()
        function(texts)
        return time.perf_counter() - start_time

    return sum(len(text.encode()) for text in texts) / min(time_pass() for _ in range(passes)) / 1e6


def scan_texts(texts: list[str]) -> None:
    files = (io.BytesIO(text.encode()) for text in texts)
    FindingAggregator(Scanner(DEFAULT_KINDS))(
        [(iter(partial(f.read, CHUNK_BYTES), b""), None, False) for f in files]
    )


def split_text(text: str, size: int) -> list[str]:
    file, parts = io.StringIO(text), []
    while part := file.read(size) + file.readline(size):
        parts.append(part)
    return parts


def report_speed(directory: Path, mail: str) -> None:
    prose = "\n".join(path.read_text("utf-8") for path in sorted(directory.rglob("*.txt")))
    plain = prose.encode("ascii", "ignore").decode().replace("\0", " ")
    accented = plain.translate(str.maketrans("'qzj", "’qžĵ")).replace("en ", "én ")
    rows = "\n".join(presidio_baseline.generate_people_csv(TOTAL_LENGTH // 130))
    peer = presidio_baseline.build_analyzer()
    print("| Text | reshelve, MB/s | Presidio, MB/s | Times | Target |\n|---|---|---|---|---|")
    for name, text, size, target in (
        ("Documents, ASCII", plain, SHORT_LENGTH, 100),
        ("Documents, not ASCII", accented, SHORT_LENGTH, 100),
        *[("Web text and e-mail", mail, SHORT_LENGTH, 100)] * bool(mail),
        ("Dense CSV", rows, TOTAL_LENGTH, 50),
    ):
        all_texts = split_text(text, size) * max(TOTAL_LENGTH // len(text), 1)
        sample = split_text(text, SHORT_LENGTH if size == SHORT_LENGTH else 500)[
            :: max(len(text) // SAMPLE_LENGTH, 1)
        ]
        measurements = [
            (
                measure_throughput(scan_texts, all_texts),
                measure_throughput(lambda texts: [peer.analyze(t, "en") for t in texts], sample),
            )
            for _ in range(PASS_COUNT)
        ]
        own_rate, peer_rate = map(max, zip(*measurements, strict=True))
        print(
            f"| {name} | {own_rate:.1f} | {peer_rate:.3f} | {own_rate / peer_rate:.0f}x | "
            f"{target}x |"
        )
    scanner = Scanner([*DEFAULT_KINDS, *registry.NAMED_ENTITY_CODES])
    scanner.find_spans(["Load the model."])
    print(
        f"With names: "
        f"{measure_throughput(scanner.find_spans, split_text(plain, SHORT_LENGTH)[::10]):.3f} MB/s"
    )


def report_accuracy(directory: Path) -> None:
    scanner = Scanner([*DEFAULT_KINDS, *registry.NAMED_ENTITY_CODES])
    sets = {
        path.name: labelled_texts.load_public_texts(path)
        for path in sorted(directory.glob("*.jsonl"))
    }
    for name, texts in {
        **sets,
        "held_out.txt": labelled_texts.load_annotated_texts("held_out.txt"),
    }.items():
        predictions = labelled_texts.find_spans(texts, scanner, as_codes=name not in sets)
        loose, exact = (
            labelled_texts.compute_scores(texts, predictions, strictly)
            for strictly in (False, True)
        )
        for scores in (loose, exact):
            scores["structured"] = sum(
                map(scores.__getitem__, labelled_texts.STRUCTURED.values()), labelled_texts.Score()
            )
        print(f"\n{name}\n| | Spans | Precision | Recall | F1 | F1, exact |")
        for label, s in sorted(loose.items(), key=lambda pair: str(pair[0])):
            if label and (count := s.found + len(s.missed)):
                cells = (f"{x:.2f}" for x in (s.precision, s.recall, s.f1, exact[label].f1))
                print(f"| {label} | {count} | {' | '.join(cells)} |")
        if loose["StreetAddress"].found:
            print(
                f"Address characters: "
                f"{labelled_texts.compute_coverage(texts, predictions, 'StreetAddress'):.1%}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path)
    parser.add_argument("labelled", type=Path, nargs="?")
    arguments = parser.parse_args()
    sets = sorted(arguments.labelled.glob("uner*.jsonl")) if arguments.labelled else []
    report_speed(
        arguments.texts,
        "\n\n".join(text for path in sets for text, _ in labelled_texts.load_public_texts(path)),
    )
    if arguments.labelled:
        report_accuracy(arguments.labelled)
