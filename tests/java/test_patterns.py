import pickle
import random
import time
from contextlib import suppress

import polars as pl
import pytest

from reshelve.errors import Refused
from reshelve.java.regex import fallback
from reshelve.java.regex.pattern import Pattern

TEXT = pl.col("text")
TEXTS = [
    *("", " ", "a", "ab", "aab", "abab", "AB", "a b  c", "a\tb\x0bc", "a-b]c^d&e", "1.5$ {x} #"),
    *("12_report.pdf", "x.PDF", "x.pdf\n", "x.pdf\r\n", "x.pdf\n\n", "x.pdf\u2028", "a\rb\x85c\n"),
    *("id 123456789, 1234567890", "draft_1 draft édraft draft\u0301 \u0301draft ²draft draft‿"),
    *("Émile éMILE", "ß ẞ ßa ẞa", "Kk\u212a sSſ iIİı σςΣ ǅ ÿŸ µΜ", "٣3 \xa0\u3000", "a\\b\x01"),
]
COMMON_PATTERNS = [
    r"[^a-zA-Z0-9]",
    r"\s+",
    r"\s*",
    r"\.pdf$",
    r"^(\d+)_(.*)$",
    r"\bdraft\b",
    r"(?i)\.pdf$",
]
EDGE_CASE_PATTERNS = r"""
    (?<!\d)\d{9}(?!\d) \d \D \w+ \W \S+ \h \H+ \v \V+ \R \R\n \R+\n (?:\R)?\n (?:\R){2} . .* .*? .+
    (?s).+ (?d).+ ^ $ \Z \z \A (?m)^ (?m)$ (?md)^ (?md)$ (?d)$ (?m)^.*$ \b \B (?U)\b (?U)\w+ (?U)\d
    (?U)\s (?i)émile (?iu)émile (?iU)É (?iU-u)É (?iu)ß (?iu)ßa (?iu)[ß] (?iu)k (?iu)[k] (?iu)[a-z]
    (?i)[a-z] (?i)[^k] (?iu)i (?iu)İ (?iu)[ı] (?iu)σ (?iu)[ÿµ] (?iu)ǆ a(?i)b|A (a(?i)b)a (?i:a)b
    \Q1.5$\E \Qa-b] [\Qa-c\E] \Qab\E+ a\Q\E+ \x61 \x{61} \u0061 \0141 \01 \0400 \cA \cI \e \t \-
    \N{SPACE} []a] [^]a] [a-] [-a] [a\-c] [\w-a] [a-c-e] [a[1-3]] [^a[b]] [a-z&&[^b]] [a-z&&b-d&&c]
    [^a-z&&[^b]] [[a][b]&&[b][c]] [a&b] [a^] [\v-\r] [a-[b]] [a&&b] ] } a{2} a{1,} a{0,1}? (a){0}b
    a*+a a++b (?>a|ab)b (a)\1 (a)\11 (?i)(k)\1 (?<n>a)\k<n> (a)?b\1 (a)|b (?:(a)|b)+ (a|ab)(b?)
    a?a|a?b a*?b|a*?a (?<=a|ab)b (?<=a{1,3})b (?=(a+))a (?<=(a))b |a a| a?? (a*)* (a|)+b (|a)+
    (a*){2} (?x)a#b (\w+\s*)*$ (?:a|b)*? \b* ^* ()
"""
PATTERNS_WITH_SPACES = [
    "(?x) a b # comment\n a",
    r"(?x)a\ b",
    "(?x)[a b]+",
    "(?x)a + ?",
    "(?x: a ) b",
    "",
]
CLASS_NAMES = """
    Lower Upper ASCII Alpha Digit Alnum Punct Graph Print Blank Cntrl XDigit Space L Lu Ll Lt LC M
    Mn N Nd P Pd S Sc Z Zs C Cc Cf Cn LD L1 all IsL IsLu gc=Nd IsLatin IsGreek sc=Cyrillic IsHan
    InGreek InBasicLatin InCombiningDiacriticalMarks blk=Arabic IsAlphabetic IsLetter IsLowercase
    IsUppercase IsTitlecase IsPunctuation IsControl IsWhite_Space IsDigit IsHex_Digit IsAssigned
    IsIdeographic IsAlpha IsAlnum IsPunct IsWord IsASCII javaLowerCase javaUpperCase javaLetter
    javaWhitespace javaLetterOrDigit javaDigit javaSpaceChar javaISOControl javaDefined
"""


def build_frame(texts):
    return pl.DataFrame({"text": texts}, schema={"text": pl.String})


def compare_with_java(java, cases, must_accept=True):
    """Run `cases` of (regex, replacement, texts). Return the mismatches and the compared count."""
    mismatches, compared_count = [], 0
    java_results = java(("regex", *case) for case in cases)
    for (text, replacement, texts), expected in zip(cases, java_results, strict=True):
        try:
            pattern = Pattern(text)
            expressions = {0: pattern.contains(TEXT), 1: pattern.matches(TEXT)}
            expressions[2] = pattern.replace_all(TEXT, replacement)
        except Refused as error:
            if must_accept and expected is not None:
                mismatches.append((text, str(error)))
            continue
        if expected is None:
            mismatches.append((text, replacement, "Java rejects it"))
            continue
        compared_count += 1
        for group in range(pattern.group_count + 1):
            with suppress(Refused):
                expressions[3 + group] = pattern.extract(TEXT, group)
        rows = (
            build_frame(texts)
            .select(expr.alias(str(key)) for key, expr in expressions.items())
            .rows()
        )
        for value, row, (*match_results, groups) in zip(texts, rows, expected, strict=True):
            if list(row) != (
                expected_row := [[*match_results, *groups][key] for key in expressions]
            ):
                mismatches.append((text, replacement, value, row, expected_row))
                break
    return mismatches, compared_count


def test_selected_patterns_match_java(java):
    patterns = COMMON_PATTERNS + EDGE_CASE_PATTERNS.split() + PATTERNS_WITH_SPACES
    cases = [(text, replacement, TEXTS) for text in patterns for replacement in ("", "<$0>")]
    cases.append(("(?=a)" + "ab" * 70 + "(?<=(?:ab){3}" + "ab" * 40 + ")", "x", ["ab" * 150]))
    supplementary_patterns = (
        r"\uD83D\uDE00",
        r"[\x{1F600}-\x{1F64F}]",
        "😀+",
        ".",
        "[^a]",
        r"\p{L}",
        r"\w\b",
    )
    cases += [(text, "<$0>", ["a😀😀b", "𝐀", "a𝐀"]) for text in supplementary_patterns]
    assert compare_with_java(java, cases)[0] == []


def test_replacement_syntax_matches_java(java):
    replacements = r"$1_ $10 $11 $011 $0$0 ${n}x \$1 \\ \n $1$2 $3 $ $x ${m} ${1} ${n a\ é $$"
    patterns = ("(?<n>a)(x)?", "(?<n>a)(x)?(?!c)", "(?<n>a)" + "()" * 8 + "(b)", "(?<n>a*)")
    cases = [
        (text, replacement, ["abab"]) for text in patterns for replacement in replacements.split()
    ]
    cases += [("a", replacement, ["abab"]) for replacement in replacements.split()]
    assert compare_with_java(java, cases)[0] == []


def test_named_classes_match_java(java):
    # The properties of these code points changed after Unicode 13.
    changed_code_points = {
        0x295,
        0x10FC,
        0x1734,
        0xAB69,
        *range(0x363, 0x370),
        *range(0x1DD3, 0x1DE7),
    }
    code_points = [
        *range(0x500),
        *range(0x2000, 0x2070),
        *range(0x500, 0xD800, 97),
        0x1D400,
        0x1FAE0,
    ]
    text = "".join(
        chr(code_point) for code_point in code_points if code_point not in changed_code_points
    )
    patterns = [rf"\p{{{name}}}+" for name in CLASS_NAMES.split()]
    patterns += ["(?U)" + pattern for pattern in patterns[:13]]
    patterns += [
        "(?i)" + pattern
        for pattern in patterns
        if any(fragment in pattern for fragment in ("Lo", "Up", "Lu"))
    ]
    assert compare_with_java(java, [(pattern, "", [text]) for pattern in patterns])[0] == []


ATOMS = [
    *"aaabbbcA1 é.",
    r"\d",
    r"\w",
    r"\s",
    r"\W",
    "[ab]",
    "[^a]",
    r"\n",
    r"\r",
    r"\R",
    "[a-c&&[^b]]",
]
ANCHORS = ["^", "$", "^", "$", r"\A", r"\z", r"\Z"]
GROUP_OPENERS = ["(", "(", "(", "(", "(?:", "(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"]
QUANTIFIERS = ["*", "+", "?", "*", "+", "?", "{2}", "{1,2}", "{0,2}", "{2,}"]


def generate_pattern(rng, depth=0):
    def generate_term():
        kind = rng.random()
        if kind < 0.08:
            return rng.choice(ANCHORS if kind > 0.002 else [r"\b", r"\B"])
        if kind < 0.1:
            return rng.choice([r"\1", r"\1", r"\2"])
        if kind < 0.4 and depth < 2:
            atom = rng.choice(GROUP_OPENERS) + generate_pattern(rng, depth + 1) + ")"
        else:
            atom = rng.choice(ATOMS)
        if rng.random() < 0.6:
            return atom
        return atom + rng.choice(QUANTIFIERS) + rng.choice(["", "", "", "", "?", "?", "+"])

    def generate_sequence():
        return "".join(generate_term() for _ in range(rng.choice([0, 1, 1, 1, 2, 2, 2, 3, 3])))

    return "|".join(generate_sequence() for _ in range(rng.choice([1, 1, 1, 2])))


def generate_cases(seed, count):
    rng = random.Random(seed)
    letters = [*"aaaaabbbbcAB1 éÉ\n\r\u0301", "\r\n"]
    return [
        (
            rng.choice(["", "", "", "", "(?m)", "(?s)", "(?i)", "(?iu)", "(?md)"])
            + generate_pattern(rng),
            rng.choice(["", "<$0>", "<$0>"]),
            ["".join(rng.choices(letters, k=rng.randrange(9))) for _ in range(16)],
        )
        for _ in range(count)
    ]


def test_generated_patterns_match_java_or_are_rejected(java):
    mismatches, compared_count = compare_with_java(java, generate_cases(1, 1500), must_accept=False)
    assert mismatches == []
    assert compared_count > 1000


def generate_random_syntax_cases(seed, count):
    rng = random.Random(seed)
    tokens = [*r"ab1[[]]()^-&|*?{},# \\", "&&", r"\Q", r"\E", "(?x)", "(?i)", r"\d", "{1}", r"\v"]
    texts = ["ab1", "AB", "a-b&[]^", "{1}, #\\", "a\x0b\n", ""]
    return [
        ("".join(rng.choices(tokens, k=rng.randint(1, 8))), "<$0>", texts) for _ in range(count)
    ] + [("[" + "".join(rng.choices(tokens, k=5)) + "]", "", texts) for _ in range(count // 3)]


def test_random_syntax_matches_java_or_is_rejected(java):
    mismatches, compared_count = compare_with_java(
        java, generate_random_syntax_cases(2, 1500), must_accept=False
    )
    assert mismatches == []
    assert compared_count > 300


@pytest.mark.parametrize("text", COMMON_PATTERNS)
def test_common_patterns_do_not_use_the_fallback_engine(text, monkeypatch):
    monkeypatch.delattr(fallback.FallbackMatcher, "evaluate_values")
    pattern = Pattern(text)
    assert pattern.is_fast
    build_frame(["12_Bericht für Émile.pdf", "my draft", "", None]).select(
        a=pattern.contains(TEXT),
        b=pattern.matches(TEXT),
        c=pattern.extract(TEXT),
        d=pattern.replace_all(TEXT, ""),
    )


@pytest.mark.parametrize("text", ["a", "a$", "a(?!b)"])
@pytest.mark.parametrize("engine", ["in-memory", "streaming"])
def test_null_and_empty_inputs_propagate(text, engine):
    pattern = pickle.loads(pickle.dumps(Pattern(text)))
    expressions = {"a": pattern.matches(TEXT), "b": pattern.replace_all(TEXT, "x")}
    expressions["c"] = pattern.extract(pl.lit("a"))
    for texts in ([], [None]):
        result = build_frame(texts).lazy().with_columns(**expressions).collect(engine=engine)
        assert result.rows() == [(None, None, None, "a")] * len(texts)
        assert result.dtypes[1:] == [pl.Boolean, pl.String, pl.String]


def test_a_group_is_extracted_by_name():
    pattern = Pattern(r"(?<year>\d{4})-(\d\d)")
    assert pattern.group_count == 2
    assert build_frame(["on 2024-05"]).select(pattern.extract(TEXT, "year")).item() == "2024"
    with pytest.raises(Refused, match='did you mean "year"'):
        pattern.extract(TEXT, "yaer")
    for number in (3, -1):
        with pytest.raises(Refused, match="use 0 to 2"):
            pattern.extract(TEXT, number)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("*.pdf", r"position 1: quantifier \* has no operand"),
        ("a(b", r"position 2: unclosed \("),
        (r"\Q((\E[a", r"position 7: unclosed \["),
        (r"C:\users", r"position 3: \\u requires 4"),
        ("(?P<n>a)", "position 1: unsupported group syntax"),
        (r"a\G", r"position 2: \\G is not supported"),
        (r"\p{Latin}", 'the class "Latin"'),
        (r"(a\1)", "invalid back-reference"),
        (r"(?<=a+)b", "requires a maximum length"),
        (r"[\uD800-\uDBFF]", "unpaired surrogate"),
        ("a\udc80", "position 2: unpaired surrogate"),
        pytest.param("(" * 5000 + ")" * 5000, "nesting depth exceeds", id="deep groups"),
        pytest.param("[" * 5000 + "a" + "]" * 5000, "nesting depth exceeds", id="deep classes"),
        pytest.param("a" * 1_000_000, "length exceeds", id="long"),
        pytest.param(r"\p{L}" * 3000, "too many large character classes", id="many classes"),
        ("a{99999999999999999999}", "repetition count exceeds"),
        ("((a{1000}){1000}){1000}", "too large"),
    ],
)
def test_pattern_error_reports_cause_and_position(text, message):
    with pytest.raises(Refused, match=message):
        Pattern(text)


def test_reading_an_unreliable_group_is_rejected():
    pattern = Pattern("(?=(a))b|c")
    with pytest.raises(Refused, match="group 1 is unreliable"):
        pattern.extract(TEXT, 1)
    with pytest.raises(Refused, match="position 2: group 1 is unreliable"):
        pattern.replace_all(TEXT, "x$1")


@pytest.mark.parametrize(
    "text",
    [
        r"\p{L}{1,5000}",
        "(?:a{1,1000}){1,1000}",
        "(" * 39 + "a" + "|b)+" * 10 + "|c)" * 29,
        "(?:" * 10 + "a" + "|b){1,100000}" * 10,
        "|".join(f"a{n}" for n in range(3000)) + "|a",
    ],
    ids=range(5),
)
def test_accepted_large_pattern_evaluates(text):
    assert build_frame(["a", "-"]).select(Pattern(text).contains(TEXT))["text"].to_list() == [
        True,
        False,
    ]


def test_catastrophic_backtracking_returns_null_and_reports_timeout(monkeypatch):
    monkeypatch.setattr(
        fallback, "TIMEOUT_SCHEDULE_SECONDS", ((0, 0.2), *fallback.TIMEOUT_SCHEDULE_SECONDS[1:])
    )
    pattern = Pattern(r"^(a|aa)+\1(?!x)$")
    texts = ["aa", "b", None, *(f"{'a' * 80}!{n}" for n in range(300))]
    start_time = time.monotonic()
    expressions = {
        "timed_out": pattern.detect_timeouts(TEXT),
        "replaced": pattern.replace_all(TEXT, "x"),
    }
    rows = build_frame(texts * 2).select(**expressions).rows()
    assert rows == ([(False, "x"), (False, "b"), (False, None)] + [(True, None)] * 300) * 2
    assert time.monotonic() - start_time < 50


def test_long_literal_run_does_not_hang():
    pattern = Pattern("(?=a)" + "a" * 19_000)
    result = build_frame(["a" * 19_000, "b" * 19_000]).select(pattern.contains(TEXT))
    assert result["text"].to_list() == [True, False]


def test_skipped_empty_match_uses_fallback_only_for_replacement():
    pattern = Pattern(".*")
    result = build_frame(["ab"]).select(
        pattern.replace_all(TEXT, "x"), timed_out=pattern.detect_timeouts(TEXT)
    )
    assert pattern.is_fast
    assert result.rows() == [("xx", False)]


def test_each_distinct_value_is_matched_once(monkeypatch):
    evaluated_values = []
    monkeypatch.setattr(
        fallback.FallbackMatcher,
        "_build_evaluator",
        lambda *_: lambda value: evaluated_values.append(value),
    )
    pattern = Pattern("a(?!b)")
    build_frame(["a", "b", "a"] * 100).select(
        a=pattern.extract(TEXT), b=pattern.detect_timeouts(TEXT)
    )
    assert sorted(evaluated_values) == ["a", "b"]


def test_polars_only_pattern_cannot_time_out():
    assert Pattern(r"\s+").detect_timeouts(TEXT) is None
    assert not Pattern("(?=a)").is_fast
