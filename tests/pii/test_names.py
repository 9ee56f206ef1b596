import base64
import itertools
import json
import random
import subprocess
import sys

import pytest

from fixtures import support
from reshelve.pii.detectors import names
from reshelve.pii.detectors.names import DEFAULT_MODEL, get_model_error, get_model_version

pytestmark = pytest.mark.quick


@pytest.fixture
def model():
    if get_model_error(DEFAULT_MODEL):
        support.skip_missing("the model en_core_web_lg")
    return DEFAULT_MODEL


def find_entities(text, model):
    return [(text[start:end], kind) for _, start, end, kind in names.find_names([text], model)]


def find_person_names(text, model):
    return [name for name, kind in find_entities(text, model) if kind == "Person"]


def test_missing_model_error_includes_the_install_command():
    assert "python -m spacy download xx_core_news_sm" in get_model_error("xx_core_news_sm")
    assert get_model_version("xx_core_news_sm") == ""


@pytest.mark.parametrize("metadata", [None, "{", "[]", "{}"])
def test_non_model_directory_is_rejected(tmp_path, metadata):
    if metadata:
        (tmp_path / "meta.json").write_text(metadata)
    assert "spacy download en_core_web_lg" in get_model_error(str(tmp_path))


@pytest.mark.parametrize("name", ["json", "", "no.such.module", "__main__"])
def test_non_model_package_is_rejected(name):
    assert "spacy download en_core_web_lg" in get_model_error(name)


def test_model_without_ner_component_is_rejected(tmp_path):
    metadata = {"lang": "en", "name": "tags", "version": "1.0", "pipeline": ["tagger"]}
    (tmp_path / "meta.json").write_text(json.dumps(metadata))
    (tmp_path / "config.cfg").touch()
    assert 'no "ner" component' in get_model_error(str(tmp_path))


def test_model_metadata_lookup_does_not_import_spacy(model):
    script = (
        "import sys; from reshelve.pii.detectors import names; model = names.DEFAULT_MODEL\n"
        "print(names.get_model_error(model), names.get_model_version(model),"
        " 'spacy' in sys.modules)"
    )
    output_fields = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert (output_fields[0], output_fields[1], output_fields[3]) == ("None", model, "False")


def test_non_english_model_directory_uses_its_own_labels(tmp_path):
    spacy = pytest.importorskip("spacy")
    text = "Gestern fuhr Jörg Brandt nach Kassel zur Sparkasse"
    annotations = {"entities": [(13, 24, "PER"), (30, 36, "LOC"), (41, 50, "ORG")]}
    spacy.util.fix_random_seed(0)
    nlp = spacy.blank("de")
    nlp.add_pipe("ner")
    examples = [spacy.training.Example.from_dict(nlp.make_doc(text), annotations)]
    nlp.initialize(lambda: examples)
    for _ in range(30):
        nlp.update(examples)
    nlp.to_disk(tmp_path)
    assert get_model_error(str(tmp_path)) is None
    assert find_entities(text, str(tmp_path)) == [
        ("Jörg Brandt", "Person"),
        ("Kassel", "Location"),
        ("Sparkasse", "Organization"),
    ]


def test_name_spans_are_complete_and_exclude_articles(model):
    text = (
        "Helen Okafor chairs the Lions Club of Geelong and banks with Harbour Mutual Pty Ltd. "
        "Her Italian cousins met her at Manly Beach, then flew to Russia from Avalon Airport."
    )
    assert find_entities(text, model) == [
        ("Helen Okafor", "Person"),
        ("Lions Club of Geelong", "Organization"),
        ("Harbour Mutual Pty Ltd", "Organization"),
        ("Manly Beach", "Location"),
        ("Russia", "Location"),
        ("Avalon Airport", "Location"),
    ]


def test_a_business_named_after_its_owner_is_an_organisation(model):
    assert find_entities("We ate at Luigi's Bakery.", model) == [("Luigi's Bakery", "Organization")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("We read Dr. Alan Whitfield's report.", ["Alan Whitfield"]),
        ("Laura Bennett\nAccounts\tPeter Novak\r\nSales", ["Laura Bennett", "Peter Novak"]),
        ("Please ask Mrs Plum about it.", ["Plum"]),
        ("Dear Oluwaseun,\nIt is ready.\n\nKind regards,\nMark", ["Oluwaseun", "Mark"]),
        ("Surname:\tCarpenter", ["Carpenter"]),
        ("Thandeka, please sign.", ["Thandeka"]),
        (
            'To: "Reyes, Monica" <m@example.org>; Tuan Vo <t@example.org>',
            ["Reyes, Monica", "Tuan Vo"],
        ),
        ("Offer_letter-Nina Castellano.docx", ["Nina Castellano"]),
        ("Karen Adeyemo rang.\nAdeyemo\n", ["Karen Adeyemo", "Adeyemo"]),
        ("Id\tSurname\tItem\n1\tTaylor\tDesk\n2\tMeadow\tLamp", ["Taylor", "Meadow"]),
        ('id,name\n1,"Ng, Rose"\n2,Desk Lamp', ["Ng, Rose"]),
        (
            "The minutes of the last meeting were read out to the members by Susan\nHartley.",
            ["Susan\nHartley"],
        ),
    ],
)
def test_person_names_are_detected_from_context_and_trimmed(model, text, expected):
    assert find_person_names(text, model) == expected


@pytest.mark.parametrize(
    "text",
    [
        "",
        "12 345\t6.7\n",
        "Table of Contents\nTotal Amount\tUnit Price\nEmail: X",
        "result = parseHeader(Buffer.length, MAX_SIZE);",
        "Save the PDF as XML in Arial.",
        "Pellentesque habitant morbi tristique senectus et netus et malesuada fames ac turpis.",
        "Die Kosten der Geräte steigen, weil die Nachfrage nach seltenen Metallen weiter wächst.",
        "这是一个没有名字的句子。" * 50,
        "\ud800 \x00",
    ],
    ids=range(9),
)
def test_headings_code_and_other_languages_have_no_false_positives(model, text):
    assert find_entities(text, model) == []


def test_names_are_detected_across_window_boundaries(model, monkeypatch):
    monkeypatch.setattr(names, "WINDOW_CHARACTERS", 211)
    text = "and then we spoke to Daniel Fairweather about it " * 100
    assert find_person_names(text, model) == ["Daniel Fairweather"] * 100


def test_model_input_excludes_blobs_and_duplicate_lines(model, monkeypatch):
    model_inputs, predict_entities = [], names._predict_entities
    monkeypatch.setattr(
        names,
        "_predict_entities",
        lambda nlp, segments: model_inputs.extend(segments) or predict_entities(nlp, segments),
    )
    blob = base64.encodebytes(random.Random(0).randbytes(57 * 500)).decode()
    assert (
        find_person_names(blob + "Ask Maria Lopez.\n1\t2\n" * 500, model) == ["Maria Lopez"] * 500
    )
    assert model_inputs == ["Ask Maria Lopez."]


def test_spans_are_disjoint_and_independent_of_batching(model):
    lines = (
        (support.require_public_data("pii") / "uner-ewt-dev.jsonl").read_text("utf-8").splitlines()
    )
    texts = [json.loads(line)["text"] for line in lines[:60]]
    batch_spans = list(names.find_names(texts, model))
    individual_spans = [
        (index, *span[1:])
        for index, text in enumerate(texts)
        for span in names.find_names([text], model)
    ]
    assert batch_spans == individual_spans
    assert all(
        previous[0] < current[0] or previous[2] <= current[1]
        for previous, current in itertools.pairwise(batch_spans)
    )
