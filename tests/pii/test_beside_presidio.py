"""Differential tests against Presidio. Each difference must have a known cause."""

import random
import re
import subprocess
import sys
from collections import Counter

import pytest
import regex
from hypothesis import HealthCheck, Phase, given, settings, strategies
from presidio_analyzer import PatternRecognizer, predefined_recognizers

from fixtures import labelled_texts, presidio_baseline
from fixtures.support import require_public_data
from reshelve.pii import registry
from reshelve.pii.detector import ScanInput
from reshelve.pii.detectors import presidio
from reshelve.pii.detectors.patterns import PatternDetector
from reshelve.pii.scanner import Scanner

DEFAULT_KINDS = registry.get_default_kinds(["us", "uk"])
RECOGNIZERS = [
    member
    for name in sorted(set(predefined_recognizers.__all__) - {"UrlRecognizer", "EmailRecognizer"})
    if isinstance(member := getattr(predefined_recognizers, name), type)
    and issubclass(member, PatternRecognizer)
]


@pytest.mark.parametrize("recognizer", RECOGNIZERS, ids=lambda recognizer: recognizer.__name__)
def test_each_pattern_matches_the_same_spans_as_presidio(recognizer):
    # One pattern for India's PAN looks ahead to the end of the text. We look 40 characters ahead.
    for pattern in (
        candidate for candidate in recognizer().patterns if "(?=.*" not in candidate.regex
    ):
        value_format, values = presidio._convert_pattern(pattern), []
        # `value_format.regex` is folded to ASCII, so its samples would have "o" where Presidio
        # needs "°".
        widened = re.sub(r"\\[1-9]", "[^0-9A-Za-z]?", presidio._LOOK_AROUND.sub("", pattern.regex))
        sample_regex = f"(?i:{widened})"

        @settings(
            max_examples=12,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(
            strategies.from_regex(
                re.compile(sample_regex.replace("(?i)", ""), re.ASCII),
                fullmatch=True,
                alphabet=strategies.characters(
                    min_codepoint=32,
                    max_codepoint=126,
                    exclude_characters="_",
                    include_characters="°",
                ),
            )
        )
        def collect_sample(value):
            values.append(value)  # noqa: B023

        collect_sample()
        text = " ; ".join(
            [*values, *(value[1:] for value in values), *(value + "7" for value in values)]
        )
        detector = PatternDetector(
            kind="any", code=None, formats=(value_format,), select_regions=lambda buffer: buffer
        )
        actual_spans = detector._find_candidates(ScanInput(text, [], 0))["start", "end"].rows()
        presidio_spans = [
            match.span() for match in regex.finditer(pattern.regex, text, regex.IGNORECASE)
        ]
        assert sorted(set(actual_spans)) == presidio_spans, pattern.name


def test_isolated_loader_builds_the_same_detectors_as_a_full_import():
    def get_attributes(detector):
        return detector.kind, detector.country, detector.context, detector.formats

    expected = [
        presidio._adjust_detector(presidio._build_detector(recognizer()))
        for recognizer in RECOGNIZERS
    ]
    assert list(map(get_attributes, presidio.build_detectors())) == list(
        map(get_attributes, expected)
    )


def test_pattern_scan_imports_neither_spacy_nor_presidio():
    script = (
        "import sys; from reshelve.pii import registry, scanner\n"
        "kinds = registry.get_default_kinds(['us'])\n"
        "spans = scanner.Scanner(kinds).find_spans(['4111 1111 1111 1111'])\n"
        "print(*spans['kind'], *{'spacy', 'presidio_analyzer'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "CreditCard\n"


def find_overlapping(span, others):
    return [other for other in others if other[0] < span[1] and span[0] < other[1]]


def explain_presidio_only_span(span, text, actual_spans):
    start, end, kind = span
    value, overlaps = text[start:end], find_overlapping(span, actual_spans)
    if kind not in DEFAULT_KINDS:
        return "dates and UUIDs are opt-in kinds"
    if any(other[2] == kind for other in overlaps):
        return "the same value, with different bounds"
    if kind == "Link" and not re.search("://|www|/", value):
        return "a bare domain is no link"
    if overlaps:
        return "part of another finding"
    if re.search(r"\w$|\d[.-]$", text[:start]) or re.match(r"\w|[.-]\d", text[end:]):
        return "part of a longer word or number"
    if (kind, value) in Scanner([kind]).find_spans(
        [f"{LABELS.get(kind)} {value}"], include_values=True
    )["kind", "value"].rows():
        return "an ambiguous format with no context word"
    if kind == "PhoneNumber" and re.fullmatch(
        r"\d+\.\d+|[\d ]*(19|20)\d\d[\d ./-]*|[\d./ -]*(19|20)\d\d|\d{5}-\d{4}", value
    ):
        return "a date, a decimal or a ZIP code"
    if kind == "PhoneNumber" and (re.match(r":\d\d", text[end:]) or re.fullmatch(r"\d{6}", value)):
        return "a date with its hour, or a number too short to tell"
    if re.search(r"(?i)(part|lot|isbn|version|release|build|message-id)\W*$", text[:start]):
        return "its label excludes it"
    if kind == "IpAddress" and re.match(r"(0|127|255)\.", value):
        return "a reserved or loopback address"
    return None


def explain_reshelve_only_span(span, text, presidio_spans, analyzer):
    start, end, kind = span
    value = text[start:end]
    if any(other[2] == kind for other in find_overlapping(span, presidio_spans)):
        return "the same value, with different bounds"
    if kind in (
        "BirthDate",
        "AccountNumber",
        "Salary",
        "HealthCondition",
        "StreetAddress",
        "Passport",
    ):
        return "Presidio has no such kind"
    if kind in ("UkNino", "UkPassport", "UkDrivingLicence", "UsMbi"):
        return "Presidio disables it by default"
    if not Scanner([kind]).find_spans([value]).height:
        return "a context word"
    if kind == "CreditCard" and re.fullmatch(r"2.*|\d{12}|\d{17,}", re.sub("[ -]", "", value)):
        return "a 2-series card, or one of 12 or 19 digits"
    if kind == "PhoneNumber":
        return "a number from another region, or one that is not allotted"
    if kind in ("Link", "EmailAddress") and not analyzer.analyze(value, "en", ["URL"]):
        return "a private domain"
    if kind == "IbanCode" and not value.isupper():
        return "an IBAN in lowercase"
    return None


LABELS = {
    "CreditCard": "card",
    "IpAddress": "ip",
    "PhoneNumber": "phone",
    "UkNhs": "nhs",
    "UsItin": "itin",
    "UsSsn": "ssn",
}


def test_every_difference_has_a_known_cause():
    texts = [
        text
        for path in sorted(require_public_data("pii").glob("*.jsonl"))
        for text, _ in labelled_texts.load_public_texts(path)
    ]
    texts += [text for text, _ in labelled_texts.load_annotated_texts("tuning.txt")] + list(
        presidio_baseline.generate_people_csv(50)
    )
    corpus_paths = sorted(require_public_data("tika-text").rglob("*.txt"))
    texts += [
        path.read_text("utf-8")[:2_000].replace("\0", " ")
        for path in random.Random(0).sample(corpus_paths, 150)
    ]
    analyzer, causes, unexplained = presidio_baseline.build_analyzer(), Counter(), []
    for text, actual_spans in zip(
        texts,
        labelled_texts.find_spans([(text, ()) for text in texts], Scanner(DEFAULT_KINDS)),
        strict=True,
    ):
        results = analyzer.analyze(text, "en", score_threshold=0.4)
        presidio_spans = [
            (
                result.start,
                result.end,
                presidio.entity_to_kind(result.entity_type).replace("Url", "Link"),
            )
            for result in results
        ]
        for span in {*actual_spans, *presidio_spans}:
            if span in actual_spans:
                cause = (
                    "agreed"
                    if span in presidio_spans
                    else explain_reshelve_only_span(span, text, presidio_spans, analyzer)
                )
            else:
                cause = explain_presidio_only_span(span, text, actual_spans)
            causes[cause] += 1
            if not cause:
                excerpt = text[max(span[0] - 20, 0) : span[1] + 5]
                unexplained.append((span in actual_spans, span[2], excerpt))
    print(*causes.most_common(), sep="\n")
    assert unexplained == []
    assert causes["agreed"] > 400
