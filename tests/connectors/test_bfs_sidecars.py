"""Tests reading and writing both sidecar formats, with Java as the reference implementation."""

import random
import time

import polars as pl
import pytest

from fixtures.support import (
    BFS,
    SUFFIX,
    XML_HEADER,
    build_assign_stage,
    build_sidecar_xml,
    get_column_by_path,
    load_with_java,
)
from reshelve.errors import DocumentError
from reshelve_connectors.bfs import sidecar_reader, sidecar_writer
from reshelve_connectors.bfs.sidecar_reader import ENTRY_DELIMITER

SPECIAL_CHARACTERS = (
    "&<>\"'=:#!\\ \t\n\r,|;]-?\0\x0b\x0c\x1f\x7f\x85\xa0é\u2028\ufeff\ufffd\ufffe🎉𠮷"
)


def generate_text(rng):
    def generate_character():
        if rng.random() < 0.6:
            return rng.choice(SPECIAL_CHARACTERS + "abu0")
        return chr(rng.choice([rng.randrange(0xD800), rng.randrange(0x10000, 0x110000)]))

    return "".join(generate_character() for _ in range(rng.randrange(9)))


def parse_entries(raw, parse=sidecar_reader.parse_xml):
    keys, values, quirks = parse(raw)
    pairs = (
        []
        if keys is None
        else zip(keys.split(ENTRY_DELIMITER), values.split(ENTRY_DELIMITER), strict=True)
    )
    return dict(pairs), quirks


@pytest.mark.parametrize(
    ("render", "parse", "sidecar_format"),
    [
        (sidecar_writer.render_xml, sidecar_reader.parse_xml, "x"),
        (sidecar_writer.render_properties, sidecar_reader.parse_properties, "p"),
    ],
)
def test_random_entries_round_trip_through_java_and_parser(render, parse, sidecar_format):
    rng, written, expected = random.Random(1), [], []
    for _ in range(40):
        keys = list({generate_text(rng): None for _ in range(5)})
        rows = [[generate_text(rng) for _ in keys] for _ in range(20)]
        frame = pl.DataFrame(rows, [f"c{n}" for n in range(len(keys))], orient="row")
        written += render(
            frame, {key: pl.col(f"c{n}") for n, key in enumerate(keys)}, set()
        ).to_list()
        expected += [dict(zip(keys, row, strict=True)) for row in rows]
    assert load_with_java(written, sidecar_format) == expected
    assert [parse_entries(raw, parse) for raw in written] == [(entries, 0) for entries in expected]


@pytest.mark.parametrize("sidecar_format", ["xml", "properties"])
@pytest.mark.parametrize("seed", range(3))
def test_random_entries_and_lists_round_trip_through_two_jobs(share, sidecar_format, seed):
    rng = random.Random(seed)
    keys = list({generate_text(rng).replace("\0", ""): None for _ in range(8)})
    expected = {
        f"d{n}": {k: [generate_text(rng) for _ in range(rng.randrange(1, 4))] for k in keys}
        for n in range(10)
    }
    frame = pl.DataFrame(
        {f"c{n}": ["§§".join(row[k]) for row in expected.values()] for n, k in enumerate(keys)}
    )
    values = {key: pl.col(f"c{n}") for n, key in enumerate(keys)} | {"separator": pl.lit("§§")}
    for name, text in zip(expected, sidecar_writer.render_xml(frame, values, set()), strict=True):
        share.put({name: "x", name + SUFFIX: text})
    multi_valued_source = {**BFS, "multi_valued": True}
    run = share.run(
        source=multi_valued_source,
        output={"profile": "3sixty", "format": sidecar_format, "separator": "¶¶"},
    )
    assert run.ok
    suffix = SUFFIX if sidecar_format == "xml" else ".metadata.properties"
    for name, loaded in zip(
        expected,
        load_with_java([share.out / (n + suffix) for n in expected], sidecar_format[0]),
        strict=True,
    ):
        assert {key: loaded[key].split("¶¶") for key in keys} == expected[name]
    share.tag(source={**multi_valued_source, "path": share.out})
    for name, fields in share.sql("SELECT name, map_entries(fields) FROM latest"):
        assert {e["key"]: e["value"] for e in fields if e["key"] in keys} == expected[name]


def build_xml(content, header=XML_HEADER):
    return f"{header}<properties>{content}</properties>".encode()


ENTRY = '<entry key="a">é</entry>'
XML_SAMPLES = [
    build_xml(ENTRY),
    build_xml(""),
    (XML_HEADER + "<properties/>").encode(),
    build_xml(ENTRY, ""),
    build_xml(ENTRY, XML_HEADER.split("\n", 1)[1]),
    build_xml(ENTRY, "\n" + XML_HEADER),
    build_xml(ENTRY, "\ufeff" + XML_HEADER),
    build_xml(ENTRY, XML_HEADER.replace("http:", "https:")),
    build_xml(ENTRY, XML_HEADER.replace('"', "'").replace("?>", " standalone='no'?>")),
    build_xml(ENTRY, XML_HEADER.replace("SYSTEM", 'PUBLIC "x"')),
    build_xml(ENTRY, XML_HEADER + "<!-- <entry key='no'>1</entry> --><?pi x?>"),
    build_xml(f"<comment>a &amp; b</comment><!-- {ENTRY} -->{ENTRY}<!-- <x> -->"),
    build_xml(f"<!-- {ENTRY} -->"),
    build_xml("<entry key='a' >1</entry ><entry\nkey = 'b'/><entry key='c'>/></entry>"),
    build_xml('<entry key="a"><![CDATA[<b>&amp;]]]]><![CDATA[>]]>x<!-- y -->z</entry>'),
    build_xml(f"<entry key='b'><![CDATA[{ENTRY}]]></entry>"),
    build_xml('<entry key="a\tb\n c&#10;">\r\n \r&#13;&#x41;&quot;&apos;</entry>'),
    build_xml('<entry key="a" lang="en">1</entry><entry n="1" key="b">2</entry>'),
    build_xml('<entry key="a">1</entry><entry key="a">2</entry>'),
    build_xml('<entry key="a">🎉</entry>'),
    build_xml('<entry key="a">&#x1F389;</entry>'),
    build_xml('<entry key="a">&#xd83c;&#xdf89;</entry>'),
    build_xml('<entry key="a">\x01&#0;</entry>'),
    build_xml('<entry key="a">R&D</entry>'),
    build_xml('<entry key="a">1 < 2</entry>'),
    build_xml('<entry key="a"><b>x</b></entry>'),
    build_xml(f"<comment>R&D</comment>{ENTRY}"),
    build_xml(f"<comment>&#x1F600;</comment>{ENTRY}"),
    build_xml(f"<!------ a ------>{ENTRY}"),
    build_xml(ENTRY, "<!-- first -->" + XML_HEADER),
    build_xml(ENTRY, XML_HEADER.replace("1.0", "1.1")),
    build_xml(ENTRY, XML_HEADER.replace('version="1.0" ', "")),
    build_xml(ENTRY, XML_HEADER.replace("UTF-8", "utf-8-sig")),
    build_xml("<entry>1</entry>"),
    build_xml("<other/>"),
    build_xml("stray" + ENTRY),
    build_xml(ENTRY)[:-5],
    build_xml(ENTRY) + b"\n<!-- end -->\n",
    (XML_HEADER + ENTRY + "<properties></properties>").encode(),
    b"",
    build_xml(ENTRY).decode().replace("UTF-8", "ISO-8859-1").encode("latin-1"),
    build_xml(ENTRY).decode().replace("UTF-8", "windows-1252").encode("cp1252"),
    build_xml(ENTRY).decode().encode("latin-1"),
    build_xml(ENTRY).decode().encode("utf-16"),
    build_xml(ENTRY).decode().replace("UTF-8", "UTF-16").encode("utf-16"),
    build_xml(ENTRY).decode().replace("UTF-8", "utf-16").encode(),
    build_xml(ENTRY, "\ufeff" + XML_HEADER.replace("UTF-8", "ISO-8859-1")),
    build_xml(ENTRY).replace(b"\n", b"\r\n"),
]


def test_xml_parser_accepts_and_rejects_the_same_input_as_java():
    mismatches = []
    for raw, java_entries in zip(XML_SAMPLES, load_with_java(XML_SAMPLES), strict=True):
        try:
            entries, quirks = parse_entries(raw)
        except DocumentError:
            entries, quirks = None, 0
        if (None if quirks else entries) != java_entries:
            mismatches.append((raw, entries, quirks, java_entries))
    assert not mismatches, "\n".join(map(str, mismatches))


@pytest.mark.parametrize(
    "raw",
    [
        b"cm\\:title=caf\\u00e9\n",
        "cm\\:title = café\r\n".encode("latin-1"),
        "# note\n\ncm\\:title: ca\\\n   fé".encode(),
        "cm\\:title=café\n".encode("utf-8-sig"),
        "cm\\:title=café\n".encode("utf-16"),
    ],
)
def test_properties_parser_handles_each_encoding_and_syntax(raw):
    assert parse_entries(raw, sidecar_reader.parse_properties) == ({"cm:title": "café"}, 0)


def test_entities_are_never_resolved_or_expanded(share, tmp_path):
    (tmp_path / "secret").write_text("classified")
    nested = "".join(f'<!ENTITY e{n} "{f"&e{n - 1};" * 10}">' for n in range(1, 12))
    headers = {
        "outside": f'<!DOCTYPE properties [<!ENTITY e11 SYSTEM "file://{tmp_path}/secret">]>',
        "nested": f'<!DOCTYPE properties [<!ENTITY e0 "x">{nested}]>',
        "dtd": f'<!DOCTYPE properties SYSTEM "file://{tmp_path}/secret">',
    }
    for name, header in headers.items():
        share.put(
            {name: "x", name + SUFFIX: build_xml('<entry key="cm:title">&e11;</entry>', header)}
        )
    run = share.run(source=BFS)
    assert all("entit" in reason for reason in get_column_by_path(run, "reason").values())
    assert not share.out.exists()


def test_oversized_sidecar_fails_without_being_read(share):
    share.put(
        {"a": "x", "a" + SUFFIX: "", "b": "y", "b" + SUFFIX: build_sidecar_xml(cm_title="t" * 999)}
    )
    with (share.source / ("a" + SUFFIX)).open("wb") as sidecar_file:
        sidecar_file.truncate(10**12)
    run = share.run(source=BFS)
    assert "larger than 8,000,000 bytes" in get_column_by_path(run, "reason")["a"]
    assert share.delivered() == {"b": b"y"}


@pytest.mark.parametrize(
    "fragment",
    [
        "<!--",
        "<![CDATA[",
        "<?a",
        "<entry ",
        '<entry key="',
        "<entry a='b' ",
        "&#",
        " ",
        "<!DOCTYPE ",
    ],
)
def test_unclosed_construct_parses_in_linear_time(fragment):
    def measure_parse_seconds(repeat_count):
        start_time = time.process_time()
        with pytest.raises(DocumentError):
            sidecar_reader.parse_xml(
                (XML_HEADER + "<properties>" + fragment * repeat_count).encode()
            )
        return time.process_time() - start_time

    assert measure_parse_seconds(200_000) < 100 * max(measure_parse_seconds(20_000), 0.002)


def test_key_that_java_cannot_load_fails_document(share):
    run = share.put({"a": "x"}).run(
        build_assign_stage(**{"k\uffff": "v"}), output={"include_unmapped": True}
    )
    assert "U+FFFF" in get_column_by_path(run, "reason")["a"]
