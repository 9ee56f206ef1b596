import random

import pytest

from fixtures import labelled_texts, presidio_baseline
from fixtures.support import require_public_data, skip_missing
from reshelve.pii import chunks, registry
from reshelve.pii.detectors import names
from reshelve.pii.scan_task import FindingAggregator
from reshelve.pii.scanner import Scanner

pytestmark = pytest.mark.quick

DEFAULT_SCANNER = Scanner(registry.get_default_kinds(["us", "uk"]))
VISA, SERIES_2, CARD_19_DIGITS = (
    presidio_baseline.append_luhn_digit(prefix)
    for prefix in ("412345678901234", "222300004841001", "412345678901234567")
)
IBAN = "DE89 3704 0044 0532 0130 00"


def find_values(text, scanner=DEFAULT_SCANNER):
    return scanner.find_spans([text], include_values=True)["kind", "value"].rows()


def group_digits(number, separator=" "):
    return separator.join(number[offset : offset + 4] for offset in range(0, len(number), 4))


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("CreditCard", f"Charge ⟦{SERIES_2}⟧."),
        ("CreditCard", f"Charge ⟦{CARD_19_DIGITS}⟧."),
        ("CreditCard", f"Charge ⟦{group_digits(CARD_19_DIGITS)}⟧."),
        ("CreditCard", f"⟦{group_digits(VISA)}⟧ 123"),
        ("CreditCard", f"⟦{group_digits(VISA)}⟧ 2027"),
        ("CreditCard", f"⟦{group_digits(VISA, '‑')}⟧ 12/27"),
        ("CreditCard", f"refund_⟦{VISA}⟧.pdf"),
        ("CreditCard", f"refund_⟦{group_digits(VISA, '_')}⟧.pdf"),
        ("CreditCard", f"visa⟦{VISA}⟧.pdf"),
        ("CreditCard", f"2024-⟦{VISA}⟧-2.pdf"),
        ("CreditCard", f"卡号⟦{VISA.translate({48 + n: 0xFF10 + n for n in range(10)})}⟧です"),
        ("IbanCode", "Pay ⟦" + IBAN.replace(" ", "\xa0") + "⟧ now"),
        ("IbanCode", "Pay ⟦" + IBAN.replace(" ", "\u202f") + "⟧ now"),
        ("IbanCode", "to ⟦be68 5390 0754 7034⟧ when they have time"),
        ("EmailAddress", "Ask <⟦zoë.o'neil+hr@büro.example.co.uk⟧>."),
        ("EmailAddress", "a|b|⟦pat@example.org⟧|c"),
        ("PhoneNumber", "on ⟦+44 (0)20 7946 0958⟧."),
        ("PhoneNumber", "(⟦+49 30 901820⟧)"),
        ("PhoneNumber", "Pat ⟦(212) 555-0187 ext. 12⟧"),
        ("PhoneNumber", "Pat ⟦0412 775 903⟧"),
        ("PhoneNumber", "HomePhone: ⟦55501234⟧"),
        ("PhoneNumber", "⟦555 0123⟧ (mobile)"),
        ("UsSsn", "Pat, ⟦536-22-8174⟧"),
        ("UsSsn", "SOCIAL_SECURITY_NO=⟦536228174⟧"),
        ("UkNino", "has ⟦JT 48 27 61 B⟧."),
        ("UkNhs", "NHS number ⟦943 476 5919⟧"),
        ("UsDriverLicense", "driver’s licence ⟦D1234567⟧"),
        ("Passport", "Passport no. ⟦C01X00T47⟧"),
        ("IpAddress", "from ⟦203.0.113.77⟧."),
        ("IpAddress", "from ⟦2001:db8:85a3::8a2e:370:7334⟧."),
        ("Link", "(see ⟦https://example.org/a_(b)?c=1&d=2#e⟧)."),
        ("BirthDate", "D.O.B.: ⟦3.4.1980⟧, hired 5.6.2010"),
        ("BirthDate", "She was born in Leeds on the ⟦3rd of May, 1980⟧."),
        ("AccountNumber", "his account with Northern Mutual, number ⟦7788-9933⟧, is"),
        ("Salary", "earns ⟦€52.300⟧ and pays rent of €900 a month"),
        ("Salary", "She gets ⟦£14.20⟧ an hour."),
        ("HealthCondition", "He was diagnosed with ⟦Ehlers-Danlos syndrome⟧ last May."),
        ("HealthCondition", "Pat has ⟦type 2 diabetes⟧."),
        ("HealthCondition", "Pat is ⟦pregnant⟧."),
        ("HealthCondition", "Mrs. Ode, ⟦asthma⟧"),
        ("EmailAddress", "⟦pat@example.org⟧.pdf"),
        ("EmailAddress", "⟦pat@example.co.uk⟧_cv-2.docx"),
        ("EmailAddress", "References: ⟦pat@example.org⟧"),
        ("UsSsn", "W2-2023-⟦536-22-8174⟧-2024.pdf"),
        ("UsSsn", "SSN⟦536-22-8174⟧"),
        ("UsSsn", "SS# ⟦536228174⟧"),
        ("UsSsn", "S.S.N. ⟦536 - 22 - 8174⟧"),
        ("UsSsn", '{"note": "Pat\\n⟦536-22-8174⟧"}'),
        ("StreetAddress", "⟦123_Main_Street⟧_lease.pdf"),
        ("CreditCard", f"2024 ⟦{group_digits(VISA)}⟧"),
        ("CreditCard", f"⟦{VISA}⟧.0"),
        ("CreditCard", f"card ⟦{group_digits(VISA, '.')}⟧"),
        ("CreditCard", "card ⟦4111 1111\n1111 1111⟧"),
        ("IbanCode", "IBAN ⟦DE89 3704 0044\n0532 0130 00⟧\nBIC"),
        ("PhoneNumber", "M: ⟦07700900123⟧"),
        ("PhoneNumber", "⟦(212)5550187⟧"),
        ("PhoneNumber", "⟦+1 212 555 0187⟧ 10am"),
        ("BirthDate", "DOB ⟦04031980⟧"),
        ("AccountNumber", "MRN: ⟦00482761⟧"),
        ("Salary", "<Salary>⟦52000⟧</Salary>"),
        ("Salary", "Salary:              ⟦52.000,00⟧"),
    ],
)
def test_value_is_detected_with_exact_bounds(kind, text):
    value = text.partition("⟦")[2].partition("⟧")[0]
    assert find_values(text.replace("⟦", "").replace("⟧", "")) == [(kind, value)]


@pytest.mark.parametrize(
    "text",
    [
        "ts=1700000000004",
        "card 4111 1111 1111 1112",
        "part B52",
        f"0.{VISA} and {VISA}.25 and a{VISA}f",
        "Signed on 12/05/2019, due 2020-01-31 10:30:00.",
        "Call between 2019-2021, or on 12.05.2019.",
        "Apache License v2, document 123456789, is 123456 a lot?",
        "100 20 3000 9434765919 1 000 000",
        "Version 12.10.14.100 or 1.2.3.4 on 127.0.0.1; std::vector, 1.3.6.1.4.1.311",
        "Part 302-11-9987, lot 221-908-4471",
        "image001.png@01D2.4F5A logo@2x.png\nMessage-ID: <1.2@mail.example.org>",
        "They account for 1234567 of them. Net income was $5 million; the fee is $20 per month.",
        "Registered in England No. 01234567. Invoice no. 203-555-1234; message id 123456789",
        'Chrome/91.0.44.124 AssemblyVersion("10.0.19.41")',
        "1,000 1,010 110 98 87 76 65 53",
        "12-536-22-8174 and 536-22-8174-20231 and AB536-22-8174",
        "The risk of diabetes rises. A stroke of luck ended the Great Depression.",
    ],
)
def test_non_personal_text_has_no_findings(text):
    assert find_values(text) == []


@pytest.mark.parametrize("delimiter", [",", ";", "\t", "|"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_header_is_context_for_its_column_only(delimiter, line_end):
    name = "Ode, Pat" if delimiter == "\t" else f'"Ode{delimiter} Pat"'
    rows = [["Name", "SSN", "Order", "DateOfBirth", "Hired", "Salary"]]
    rows += [
        [name, f"5362281{n}", f"5362282{n}", "1980-01-02", "2010-01-02", "52000"]
        for n in range(10, 60)
    ]
    rows += [[], ["Pat", "536228374"]]
    spans = find_values(line_end.join(map(delimiter.join, rows)))
    assert set(spans) == {
        *(("UsSsn", f"5362281{n}") for n in range(10, 60)),
        ("BirthDate", "1980-01-02"),
        ("Salary", "52000"),
    }
    assert len(spans) == 150


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("PhoneNumber", "Id,Phone 2,Floor\n1,⟦2125550187⟧,2"),
        ("PhoneNumber", "Id,Phone 1 - Value,Floor\n1,⟦2125550187⟧,2"),
        ("Salary", "Id,Salary per annum 2024 (GBP),Floor\n1,⟦52000⟧,2"),
        ("BirthDate", "Id,Please enter your date of birth (DD/MM/YYYY)\n1,⟦03/04/1980⟧"),
        ("UsSsn", "Id,SSN\n1,⟦536228174⟧.0"),
        ("UsSsn", 'Id,Notes,More,SSN\n1,"a, ""b""\n\nc","d\ne",⟦536228174⟧'),
        ("UsSsn", 'Id,Size,SSN\n1,"a,",\n"2",5,⟦536228174⟧'),
        ("UsSsn", "Id   Name      SSN         Order\n1    Pat Ode   ⟦536228174⟧   536228175"),
    ],
)
def test_values_are_detected_in_exported_table_formats(kind, text):
    test_value_is_detected_with_exact_bounds(kind, text)


def test_countries_threshold_and_allow_list_filter_findings():
    text = "Tax file number 123 456 782; Steuer-ID 86095742719; RRN 900101-1234568; 여권 M123A4567"
    assert find_values(text) == []
    country_scanner = Scanner(registry.get_default_kinds(["au", "de", "kr"]))
    assert [kind for kind, _ in find_values(text, country_scanner)] == [
        "AuTfn",
        "DeTaxId",
        "KrRrn",
        "KrPassport",
    ]
    assert find_values("536228174", Scanner(["UsSsn"], threshold=0.05)) == [("UsSsn", "536228174")]
    assert find_values("536-22-8174", Scanner(["UsSsn"], threshold=0.6)) == []
    allow_list_scanner = Scanner(DEFAULT_SCANNER.kinds, allow=["*@EXAMPLE.org", "212.555.0187"])
    text = "a@example.org b@example.org.uk (212) 555-0187"
    assert find_values(text, allow_list_scanner) == [("EmailAddress", "b@example.org.uk")]


def count_findings(text, chunk_bytes=chunks.CHUNK_BYTES):
    data = text.encode()
    byte_chunks = (
        data[offset : offset + chunk_bytes] for offset in range(0, len(data), chunk_bytes)
    )
    (result,) = FindingAggregator(DEFAULT_SCANNER)([(byte_chunks, None, False)])
    return {
        kind: count
        for kind, count in zip(DEFAULT_SCANNER.all_kinds, result[2:], strict=True)
        if count
    }


def test_counts_are_independent_of_chunk_size():
    prose = "\n\n".join(text for text, _ in labelled_texts.load_annotated_texts("tuning.txt"))
    text = prose + "\n\n" + "\n".join(presidio_baseline.generate_people_csv(150))
    expected_counts = count_findings(text)
    assert expected_counts["BirthDate"] > 150
    for chunk_bytes in random.Random(1).sample(range(2_200, 6_000), 8):
        assert count_findings(text, chunk_bytes) == expected_counts


def test_findings_are_independent_of_text_order():
    rng = random.Random(2)
    texts = [text for text, _ in labelled_texts.load_annotated_texts("tuning.txt")]
    texts = [text[rng.randrange(len(text)) :][: rng.randrange(200)] for text in texts * 4]

    def scan_in_order(order):
        spans = DEFAULT_SCANNER.find_spans([texts[index] for index in order])[
            "text_index", "start", "end", "kind"
        ].rows()
        return sorted((order[text_index], *span) for text_index, *span in spans)

    expected = scan_in_order(range(len(texts)))
    assert len(expected) > 100
    for _ in range(5):
        assert scan_in_order(rng.sample(range(len(texts)), len(texts))) == expected


def test_every_detector_accepts_arbitrary_text():
    rng = random.Random(3)
    words = [word for detector in registry.get_detectors() for word in detector.context.words]
    words += [*'\n\t,;|"@.-:+()é中😀', "12", "1980", "5362281", VISA, "AB", "\n\n"] * 30
    texts = ["", *("".join(rng.choices(words, k=rng.randrange(30))) for _ in range(2_000))]
    spans = Scanner(
        [detector.kind for detector in registry.get_detectors()], threshold=0.01
    ).find_spans(texts, include_values=True)
    assert spans.height > 100
    assert (spans["value"].str.len_chars() == spans["end"] - spans["start"]).all()


def test_structured_entities_and_addresses_meet_accuracy_on_public_dataset():
    texts = labelled_texts.load_public_texts(require_public_data("pii") / "presidio-synth.jsonl")
    spans = labelled_texts.find_spans(texts, DEFAULT_SCANNER)
    scores = labelled_texts.compute_scores(texts, spans)
    assert (
        sum(map(scores.__getitem__, labelled_texts.STRUCTURED.values()), labelled_texts.Score()).f1
        >= 0.95
    )
    assert labelled_texts.compute_coverage(texts, spans, "StreetAddress") >= 0.8


@pytest.mark.parametrize("name", ["presidio-synth.jsonl", "uner-ewt-dev.jsonl"])
def test_person_names_meet_f1_threshold_on_public_datasets(name):
    if names.get_model_error(names.DEFAULT_MODEL):
        skip_missing(f"the model {names.DEFAULT_MODEL}")
    texts = labelled_texts.load_public_texts(require_public_data("pii") / name)
    spans = labelled_texts.find_spans(
        texts, Scanner([*DEFAULT_SCANNER.kinds, *registry.NAMED_ENTITY_CODES])
    )
    assert labelled_texts.compute_scores(texts, spans)["Person"].f1 >= 0.83


def test_each_code_meets_f1_threshold_on_held_out_text():
    texts = labelled_texts.load_annotated_texts("held_out.txt")
    scores = labelled_texts.compute_scores(
        texts, labelled_texts.find_spans(texts, DEFAULT_SCANNER, as_codes=True)
    )
    codes = {detector.code for detector in registry.get_detectors()} - {None}
    assert {code for code in codes if scores[code].f1 < 0.8} == set()
