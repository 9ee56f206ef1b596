"""Rules that correct a model's named-entity predictions, and detect names from context."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache

import regex

from reshelve.pii.detectors.name_words import WordCategory, WordClassifier

PERSON, LOCATION, ORGANIZATION = "Person", "Location", "Organization"
#: Start, end and kind. The kind is empty for a predicted date, product or other entity.
Span = tuple[int, int, str]


def _build_word_alternation(word_list: str) -> str:
    return rf"(?:{'|'.join(word_list.split())})\b"


TITLE = _build_word_alternation(
    "Mr Mrs Ms Miss Mx Dr Drs Prof Professor Sir Dame Rev President Senator Judge Sheikh"
)
PARTICLE = _build_word_alternation("van von der den de del della di da dos du la le bin ibn al el")
LEGAL_SUFFIX = _build_word_alternation(
    "Inc Ltd LLC LLP PLC plc Pty GmbH AG Corp Corporation Limited Co"
)
INSTITUTION_WORD = _build_word_alternation(
    "Club Bank University College School Institute Hospital Society Association Foundation Council "
    "Ministry Department Agency Commission Company Group Partners Holdings Church Union Orchestra "
    "Committee Court Trust Authority Offices"
)
#: Businesses are often named after their owner.
BUSINESS_WORD = _build_word_alternation(
    "Restaurant Cafe Café Bar Grill Pizza Pizzeria Deli Diner Bakery Kitchen Pub Hotel Inn Motel "
    "Salon Spa Studio Shop Store Market Pharmacy Clinic Dental Auto Motors Garage Transport "
    "Plumbing Construction Realty Insurance Consulting Associates Services Sons Brothers"
)
LOCATION_SUFFIX = _build_word_alternation(
    "Beach Bay Harbour Harbor Island Islands River Creek Lake Valley Falls Park Street St Road Rd "
    "Avenue Ave Boulevard Blvd Square Bridge Airport Station Stadium County Str Apt"
)
LOCATION_PREFIX = _build_word_alternation("Lake Mount Cape Port Fort Rue Rua Calle Avenida Piazza")
WORD = regex.compile(r"(?<![\w\p{M}])\p{LC}[\p{LC}\p{M}]*+(?:['’]\p{Lu}[\p{LC}\p{M}]++)?(?!\w)")
CAPITALIZED_WORD = r"\p{Lu}(?:['’]\p{Lu})?[\p{LC}\p{M}]++(?:-\p{Lu}[\p{LC}\p{M}]++)?(?!\w)"
NAME = (
    rf"\b(?<!\bP\.)(?!P\.S)(?:\p{{Lu}}\. ?){{0,3}}{CAPITALIZED_WORD}"
    rf"(?: (?:\p{{Lu}}\.? |{PARTICLE}[ -]){{0,2}}{CAPITALIZED_WORD}){{0,3}}"
)
NAME_SEQUENCE = regex.compile(NAME)
LOWERCASE_WORD = regex.compile(r"(?<!\S)\p{Ll}{3,}+(?=[,.!?]?(?!\S))")
KEYWORD_NAME = regex.compile(
    rf"\b(?:(?P<Organization>(?:{CAPITALIZED_WORD} (?:& )?){{0,3}}{CAPITALIZED_WORD}"
    rf",? {LEGAL_SUFFIX}(?: {LEGAL_SUFFIX})?"
    rf"|(?:{CAPITALIZED_WORD} ){{0,4}}{INSTITUTION_WORD} of (?:the )?"
    rf"{CAPITALIZED_WORD}(?: {CAPITALIZED_WORD}){{0,2}}"
    rf"|(?:{CAPITALIZED_WORD}(?: ?['’]s)? (?:& )?){{1,4}}"
    rf"(?:{INSTITUTION_WORD}(?! \p{{Lu}})|{BUSINESS_WORD}))"
    rf"|(?P<Location>(?:{CAPITALIZED_WORD} ){{1,3}}{LOCATION_SUFFIX}(?! \p{{Lu}})"
    rf"|{LOCATION_PREFIX}(?: {CAPITALIZED_WORD}){{1,3}}))"
)
ENTITY_KEYWORD = regex.compile(
    rf"\b(?:{LEGAL_SUFFIX}|{INSTITUTION_WORD}|{BUSINESS_WORD}|{LOCATION_SUFFIX}|{LOCATION_PREFIX})"
)
LEADING_STOP_WORD = _build_word_alternation(
    "the a an i'm dear hi hello thanks and for from to at by with in our your this"
)
LEADING = regex.compile(rf"(?:\W+|P\.S\.|(?i:{LEADING_STOP_WORD}|{TITLE}\.?) )*")
TRAILING = regex.compile(r"(?r)(?:[^\w.]|(?<!\.\p{L})\.|['’][sS]\b| (?:and|of|the|for))*$")
NAME_SEPARATOR = regex.compile(r"[^\w\p{M} .,&\'’-]+| - |(?<=\b\p{Ll}{3,})-(?=\p{Lu})")
LOCATION_SEPARATOR = regex.compile(rf"{NAME_SEPARATOR.pattern}|, ")
CODE_LIKE = regex.compile(
    r"\d|\p{Ll}{2}\.\p{L}|\p{Lu}{3}\p{Ll}{2}|\p{Ll}\p{Lu}{2}|\b\p{Ll}{3,}\p{Lu}"
)
CODE_CONTINUATION = regex.compile(r"[\w(=]|\.\p{Ll}")
AFTER_LOCATION_CUE = regex.compile(
    r"(?<=\b(?:in|near|(?:lives?|lived|located|arrived) (?:at|on)|\d+,?) )"
)
INITIAL = regex.compile(r"\w \p{Lu}\.? ")
CAPITALIZED_RANGE = regex.compile(r"\S*\p{Lu}(?:.*\p{Lu})?\S*")
AFTER_IN_OR_NEAR = regex.compile(r"(?<=\b(?:in|near) )\w++(?! ?['’])")
AFTER_CONJUNCTION = regex.compile(r"(?<=\b(\p{Lu}\p{Ll}+),? (?:and|or) )")
POSTCODE_SUFFIX = regex.compile(r",? \p{Lu}{2,3},? \d{4,5}\b")
MID_SENTENCE = regex.compile(r"(?<=\p{Ll} )")
AFTER_STORM_WORD = regex.compile(r"(?<=\b(?:Hurricane|Cyclone|Typhoon|Storm) )")
AFTER_EMPLOYER_CUE = regex.compile(r"(?<=\bwork(?:s|ed|ing)? (?:for|at) )")
PERSON_VERB = regex.compile(
    r" (?:said|says|told|wrote|lives|who|asked|replied|explained|himself|herself)\b"
    r"|(?<=\b(?:says|said) .{1,30})[.,]?$"
)

NAME_LABEL = (
    r"(?:(?:first|last|full|given|family|middle|maiden|customer|employee|patient|contact) ?name"
    r"|surname|forename)"
)
#: The text after one of these cues is a name, even if it is also a common word.
STRONG_PERSON_CUE = regex.compile(
    rf"(?:\b(?:Mr|Mrs|Ms|Mx|Dr|Prof)\.? "
    rf"|(?i:\b(?:my|his|her|maiden) name is |\b{NAME_LABEL}: *\t?))"
    rf"(?!{TITLE})({NAME}|\p{{Ll}}{{2,}}\b)"
)
WEAK_PERSON_CUE = regex.compile(
    r"(?i:\b(?:dear|hi|hello|president|senator|calls? me|named(?: him| her)?|(?:is|was) called"
    r"|ask|tell|I am|I'm|(?:signed|posted|written|prepared) by:?) +"
    r"|^[> ]*(?:name|author|from|to|cc|attn|contact):[ \t]*\"?"
    r"|\b(?:regards|sincerely|faithfully|thanks|thank you|cheers|wishes)"
    r"(?:, |[,.!]? *(?:\r?\n *){1,3}(?=.{2,40}$)))"
    rf"(?:{TITLE}\.? )?({NAME})|({NAME})(?=[\"']? ?<[^\s<>@]{{1,64}}@)"
    rf"|^({CAPITALIZED_WORD})(?=,(?:\r?$| (?i:you|please|thanks|what|can|could)\b))",
    regex.M,
)
SURNAME_FIRST = regex.compile(
    rf"(?<=(?:^|[\t\";:]) ?)({CAPITALIZED_WORD}), ({CAPITALIZED_WORD})"
    rf"(?: \p{{Lu}}\b\.?)?(?= ?(?:$|[\r\t\";<(]))",
    regex.M,
)
HEADER = regex.compile(rf"(?i)({NAME_LABEL})|name|author|employee|patient|contact|owner|manager")
#: The characters on each side of a span that are used to detect its language.
LANGUAGE_WINDOW_CHARACTERS = 300
#: A span with more words is a heading or a list.
MAX_NAME_WORDS = 10
NAME_CATEGORIES = {WordCategory.PERSONAL, WordCategory.UNKNOWN, WordCategory.AMBIGUOUS}


def _classify_words(name: str, classifier: WordClassifier) -> list[WordCategory]:
    """Return the category of each word in `name`, excluding initials and particles."""
    words = WORD.findall(name)
    return [
        classifier.classify_word(word)
        for word in words
        if len(word) > 1 and not regex.fullmatch(PARTICLE, word)
    ]


def _trim_span(text: str, start: int, end: int) -> tuple[int, int]:
    """Return `start` and `end` without leading and trailing punctuation, titles and stop words."""
    leading_match = LEADING.match(text, start, end)
    start = leading_match.end() if leading_match else start
    trailing_match = TRAILING.match(text, start, end)
    return start, trailing_match.start() if trailing_match else end


def _trim_person_name(
    text: str, start: int, end: int, classifier: WordClassifier, max_protected_words: int
) -> tuple[int, int]:
    """Return `start` and `end` without the leading and trailing words that are not in the name.

    A common word is kept next to an initial, or at the end of at most `max_protected_words` words.
    """
    word_matches = list(WORD.finditer(text, start, end))
    is_lowercase, is_uppercase = text[start:end].islower(), text[start:end].isupper()
    for edge_index, inner_index in (0, 1), (-1, -2):
        while word_matches:
            word = word_matches[edge_index][0]
            if is_lowercase or not word.islower() or regex.fullmatch(PARTICLE, word):
                is_acronym = (
                    edge_index and len(word_matches) > 2 and word.isupper() and not is_uppercase
                )
                is_common = is_acronym or classifier.classify_word(word) in (
                    WordCategory.COMMON,
                    WordCategory.JARGON,
                )
                is_next_to_initial = (
                    len(word_matches) > 2 and len(word_matches[inner_index][0]) == 1
                )
                is_protected = not is_lowercase and (
                    is_next_to_initial or (edge_index and len(word_matches) <= max_protected_words)
                )
                if len(word) == 1 or is_protected or not is_common:
                    break
            word_matches.pop(edge_index)
    return (word_matches[0].start(), word_matches[-1].end()) if word_matches else (start, start)


def _is_conjoined_with_location(segment: str, start: int, classifier: WordClassifier) -> bool:
    conjunction = AFTER_CONJUNCTION.match(segment, start)
    return bool(conjunction and classifier.classify_word(conjunction[1]) is WordCategory.LOCATION)


def _correct_kind(segment: str, start: int, end: int, kind: str, classifier: WordClassifier) -> str:
    """Return the corrected `kind` of a prediction in `segment`, or "" for a false positive."""
    name = segment[start:end]
    categories = _classify_words(name, classifier)
    if regex.fullmatch(r"U\.?[SKN]\.?|E\.?U\.?", name):
        return kind if kind != PERSON else ""
    if (
        not 0 < len(categories) <= MAX_NAME_WORDS
        or CODE_LIKE.search(name)
        or CODE_CONTINUATION.match(segment, end)
    ):
        return ""
    category_set = set(categories)
    if name.islower() and not category_set & {
        WordCategory.PERSONAL,
        WordCategory.LOCATION,
        WordCategory.BRAND,
    }:
        is_full_name = (
            len(categories) > 1
            and WordCategory.UNKNOWN in category_set
            and category_set <= NAME_CATEGORIES
        )
        return kind if kind == PERSON and is_full_name else ""
    if category_set <= {WordCategory.COMMON, WordCategory.JARGON, WordCategory.AMBIGUOUS}:
        if kind == PERSON:
            return (
                kind
                if categories[0] is WordCategory.AMBIGUOUS
                and WordCategory.JARGON not in category_set
                else ""
            )
        # Headings and labels are capitalized regardless of their content.
        surrounding_text = segment[max(start - 30, 0) : start] + " " + segment[end : end + 30]
        is_prose = (
            len(regex.findall(r"\b\p{Ll}{2,}", surrounding_text)) > 1
            and WordCategory.JARGON not in category_set
        )
        is_plausible_name = len(categories) > 1 or (kind == LOCATION and start > 0)
        return kind if is_plausible_name and is_prose and not name.isupper() else ""
    if name == segment and len(categories) == 1 and category_set == {WordCategory.UNKNOWN}:
        return kind if kind == LOCATION and name.istitle() else ""
    if kind != PERSON and ENTITY_KEYWORD.search(name):
        return kind
    is_full_name = len(categories) > 1 and (
        WordCategory.PERSONAL in category_set or bool(INITIAL.search(name))
    )
    if kind == PERSON:
        if AFTER_STORM_WORD.match(segment, start):
            return ""
        if not is_full_name and AFTER_EMPLOYER_CUE.match(segment, start):
            return ORGANIZATION
        if POSTCODE_SUFFIX.match(segment, end) or name.startswith(("St ", "St.")):
            return LOCATION
        if WordCategory.PERSONAL not in category_set and AFTER_LOCATION_CUE.match(segment, start):
            return LOCATION
        if len(categories) == 1 and (
            AFTER_IN_OR_NEAR.match(segment, start)
            or _is_conjoined_with_location(segment, start, classifier)
        ):
            return LOCATION
        if category_set in ({WordCategory.BRAND}, {WordCategory.LOCATION}):
            return ORGANIZATION if WordCategory.BRAND in category_set else LOCATION
        return (
            ""
            if name.isupper() and (len(name) < 4 or WordCategory.PERSONAL not in category_set)
            else kind
        )
    if category_set <= NAME_CATEGORIES and not regex.search(r"&|,| and ", name):
        has_non_person_cue = AFTER_LOCATION_CUE.match(segment, start) or AFTER_EMPLOYER_CUE.match(
            segment, start
        )
        if not has_non_person_cue and (
            is_full_name
            or category_set == {WordCategory.PERSONAL}
            or PERSON_VERB.match(segment, end)
        ):
            return PERSON
    return kind if len(name) > 2 or (kind == LOCATION and name.isupper()) else ""


def find_names_in_segment(
    segment: str, predictions: list[Span], classifier: WordClassifier
) -> list[Span]:
    """Return the names in `segment`, a line or cell, given the model's `predictions`."""
    spans: list[Span] = []
    for predicted_start, predicted_end, kind in predictions:
        separators = (LOCATION_SEPARATOR if kind == LOCATION else NAME_SEPARATOR).finditer(
            segment, predicted_start, predicted_end
        )
        boundaries = [
            predicted_start,
            *(offset for separator in separators for offset in separator.span()),
            predicted_end,
        ]
        for start, end in zip(boundaries[::2], boundaries[1::2], strict=True):
            start, end = _trim_span(segment, start, end)
            if not classifier.has_ranked_vectors:
                if kind and end - start > 1 and not CODE_LIKE.search(segment, start, end):
                    spans.append((start, end, kind))
                continue
            if kind == PERSON:
                start, end = _trim_person_name(segment, start, end, classifier, 2)
            elif capitalized_match := CAPITALIZED_RANGE.search(segment, start, end):
                start, end = capitalized_match.span()
            if kind and (corrected_kind := _correct_kind(segment, start, end, kind, classifier)):
                spans.append((start, end, corrected_kind))
    if not classifier.has_ranked_vectors:
        return spans
    return _resolve_overlaps(
        len(segment),
        [
            *_find_keyword_names(segment, classifier),
            *spans,
            *_find_vocabulary_names(segment, classifier),
        ],
    )


def _find_keyword_names(segment: str, classifier: WordClassifier) -> Iterator[Span]:
    """Yield the names in `segment` that include a type keyword, such as "Club" or "Beach"."""
    for match in KEYWORD_NAME.finditer(segment) if ENTITY_KEYWORD.search(segment) else ():
        start, end = _trim_span(segment, *match.span())
        categories = _classify_words(segment[start:end], classifier)
        # The first word of a sentence is always capitalized.
        if (
            start == 0
            and len(categories) > 2
            and categories[0] is WordCategory.COMMON is not categories[1]
        ):
            start = segment.index(" ") + 1
        if len(categories) > 1 and (
            set(categories) != {WordCategory.COMMON} or regex.search(LEGAL_SUFFIX, match[0])
        ):
            yield start, end, match.lastgroup or ""


def _find_vocabulary_names(segment: str, classifier: WordClassifier) -> Iterator[Span]:
    """Yield the words in `segment` that are names in any context."""
    for word in LOWERCASE_WORD.finditer(segment):
        if classifier.classify_word(
            word[0]
        ) is WordCategory.PERSONAL and not AFTER_LOCATION_CUE.match(segment, word.start()):
            yield *word.span(), PERSON
    for sequence in NAME_SEQUENCE.finditer(segment):
        start, end = _trim_person_name(
            segment, *_trim_span(segment, *sequence.span()), classifier, 1
        )
        categories = _classify_words(segment[start:end], classifier)
        if CODE_CONTINUATION.match(segment, end) or end - start < 3:
            continue
        sequence_categories = set(_classify_words(segment[start : sequence.end()], classifier))
        if WordCategory.LOCATION in sequence_categories and sequence_categories <= {
            WordCategory.LOCATION,
            WordCategory.UNKNOWN,
        }:
            yield start, end, LOCATION
        elif sequence_categories == {WordCategory.BRAND}:
            yield start, end, ORGANIZATION
        elif set(categories) <= NAME_CATEGORIES and not AFTER_LOCATION_CUE.match(segment, start):
            initial_match = INITIAL.search(segment, start, end)
            if (
                WordCategory.PERSONAL in categories
                or initial_match
                or PERSON_VERB.match(segment, end)
            ):
                yield start, end, _correct_kind(segment, start, end, PERSON, classifier)


def _resolve_overlaps(text_length: int, spans: Iterable[Span]) -> list[Span]:
    """Return `spans` sorted and without overlaps, preferring the longest and then the first."""
    occupied_mask, retained_spans = bytearray(text_length), []
    for start, end, kind in sorted(spans, key=lambda span: span[0] - span[1]):
        if kind and start < end and occupied_mask.find(1, start, end) < 0:
            occupied_mask[start:end] = b"\1" * (end - start)
            retained_spans.append((start, end, kind))
    return sorted(retained_spans)


def _find_cued_names(text: str, classifier: WordClassifier) -> Iterator[Span]:
    """Yield the person names in `text` that a title, greeting, label or their format indicates."""
    for match in STRONG_PERSON_CUE.finditer(text):
        start, end = _trim_person_name(text, *match.span(1), classifier, 2)
        if start < end:
            yield start, end, PERSON
        elif match[1].istitle() and " " not in match[1] and not text.startswith(":", match.end()):
            yield *match.span(1), PERSON
    for match in WEAK_PERSON_CUE.finditer(text):
        start, end = _trim_span(text, *match.span(match.lastindex or 1))
        categories = _classify_words(text[start:end], classifier)
        if (
            categories
            and set(categories) <= NAME_CATEGORIES
            and not CODE_CONTINUATION.match(text, end)
        ):
            yield start, end, PERSON
    for match in SURNAME_FIRST.finditer(text):
        categories = _classify_words(match[0], classifier)
        if (
            categories
            and set(categories) <= NAME_CATEGORIES
            and categories[-1] is WordCategory.PERSONAL
        ):
            yield *match.span(), PERSON


def _find_column_names(text: str, classifier: WordClassifier) -> Iterator[Span]:
    """Yield the cells in `text` below a header such as "Surname"."""
    is_person_by_column: dict[int, bool] = {}
    separator = ""
    for line in regex.finditer(r"[^\r\n]+", text):
        if not separator or separator not in line[0]:
            is_person_by_column, separator = (
                {},
                next((candidate for candidate in "\t|;," if candidate in line[0]), ""),
            )
        if not separator or not (is_person_by_column or HEADER.search(line[0])):
            continue
        cells = regex.finditer(rf'(?<=^|[{separator}]) *(?:"([^"]*)"|([^{separator}]*))', line[0])
        for column_index, cell in enumerate(cells):
            value = cell[cell.lastindex or 0].rstrip()
            if header_match := HEADER.fullmatch(value):
                is_person_by_column[column_index] = bool(header_match[1])
            elif column_index in is_person_by_column and regex.fullmatch(
                rf"{NAME}(?:, {NAME})?", value
            ):
                category_set = set(_classify_words(value, classifier))
                # A "Name" column can also list products or files.
                if is_person_by_column[column_index] or (
                    category_set <= NAME_CATEGORIES and category_set != {WordCategory.UNKNOWN}
                ):
                    start = line.start() + cell.start(cell.lastindex or 0)
                    yield start, start + len(value), PERSON


def _find_repeated_mentions(
    text: str, spans: list[Span], classifier: WordClassifier
) -> Iterator[Span]:
    """Yield further mentions of the names in `spans`, and of the parts of people's full names."""
    mention_counts = Counter((text[start:end], kind) for start, end, kind in spans)
    kind_by_name = dict(pair for pair, _ in reversed(mention_counts.most_common()))
    for name in [name for name, kind in kind_by_name.items() if kind == PERSON and " " in name]:
        kind_by_name |= {
            word: PERSON
            for word in WORD.findall(name)
            if word[-1].islower() and classifier.classify_word(word) in NAME_CATEGORIES
        }
    for sequence in NAME_SEQUENCE.finditer(text) if kind_by_name else ():
        for start, end in sequence.span(), _trim_person_name(text, *sequence.span(), classifier, 1):
            name = text[start:end]
            is_common_word = classifier.classify_word(name) in (
                WordCategory.COMMON,
                WordCategory.AMBIGUOUS,
            )
            if name in kind_by_name and (not is_common_word or MID_SENTENCE.match(text, start)):
                yield start, end, kind_by_name[name]


def _is_unambiguous_name(text: str, span: Span, classifier: WordClassifier) -> bool:
    """Return whether the words of `span` identify it as a name without any context."""
    name = text[span[0] : span[1]]
    required_category = {
        PERSON: WordCategory.PERSONAL,
        LOCATION: WordCategory.LOCATION,
        ORGANIZATION: WordCategory.BRAND,
    }[span[2]]
    return bool(
        NAME_SEQUENCE.fullmatch(name)
        and (required_category in _classify_words(name, classifier) or ENTITY_KEYWORD.search(name))
    )


def find_names_in_text(text: str, spans: list[Span], classifier: WordClassifier) -> list[Span]:
    """Return all names in `text` in order, given the `spans` found in its segments."""
    if classifier.has_ranked_vectors:
        is_foreign_window = cache(
            lambda window_index: classifier.is_foreign_language(
                text[
                    max(window_index - 1, 0) * LANGUAGE_WINDOW_CHARACTERS : (window_index + 2)
                    * LANGUAGE_WINDOW_CHARACTERS
                ]
            )
        )
        spans = [
            span
            for span in spans
            if _is_unambiguous_name(text, span, classifier)
            or not is_foreign_window(span[0] // LANGUAGE_WINDOW_CHARACTERS)
        ]
        spans = _resolve_overlaps(
            len(text),
            [*_find_column_names(text, classifier), *_find_cued_names(text, classifier), *spans],
        )
        spans = [*_find_repeated_mentions(text, spans, classifier), *spans]
    return _resolve_overlaps(len(text), spans)
