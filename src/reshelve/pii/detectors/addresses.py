"""Detects street and postal addresses.

The text around an anchor word is encoded as one symbol per word, number or punctuation mark, so
`45 Queen Street, Melbourne` becomes `2WS,W`. A grammar over symbols compiles quickly regardless
of the vocabulary size. `address_words` defines the symbols.
"""

import numpy as np
import polars as pl

from reshelve.pii import ascii_folding
from reshelve.pii.ascii_folding import AsciiCodes
from reshelve.pii.detectors import address_words
from reshelve.pii.text_buffer import Offsets, TextBuffer, get_span_bounds


def _build_alternation(*alternatives: str) -> str:
    return f"(?:{'|'.join(alternatives)})"


def _build_word_alternation(*word_lists: str) -> str:
    return _build_alternation(
        *sorted({word for word_list in word_lists for word in word_list.split()})
    )


_STREET_TYPES = _build_word_alternation(
    address_words.STREET,
    address_words.AVENUE,
    address_words.LIKELY_STREET,
    address_words.BEFORE_NAME,
    "via box sector",
)
_NUMBER_PREFIX = _build_alternation(
    _build_word_alternation(address_words.STREET_SUFFIXES),
    r"\b" + _build_word_alternation(address_words.AFTER_NAME, address_words.RESIDENTIAL_UNITS, "u"),
)
#: Matches lowercased text, which halves the size of the automaton.
_ANCHOR = _build_alternation(
    rf"\b{_STREET_TYPES}\b",
    f"{_NUMBER_PREFIX}[., ]{{1,3}}[0-9]",
    r"\b(?:post(?:fach|bus|boks)|apartado|corner of|add?ress)",
    r"\b(?:live[sd]?|living|reside[sd]?|residing|located|situated|premises) (?:at|on) ",
    r"\b(?:[a-z]{2} {1,2}[0-9]{5}|(?:nsw|vic|qld|tas|act|[sw]a|nt) [0-9]{4})\b",
    r"\b[a-z]{1,2}[0-9][0-9a-z]? (?:[0-9][a-z][a-z0-9]|[a-z][0-9][a-z0-9]{2})\b",
    r"[0-9][,\n] ?[0-9]{5} [a-z]|[a-z][ \n]{1,5}[0-9]{5,6}\b",
    r"\b(?:sen[dt]|ship|deliver|mail)(?:p?ed)?(?: [a-z]{2,6}){0,2} to ",
)
#: The maximum distances in characters from an anchor to its number, and to the start and end of its
#: address.
_MAX_NUMBER_DISTANCE, _WINDOW_CHARACTERS_BEFORE, _WINDOW_CHARACTERS_AFTER = 32, 90, 130
#: Exceeds the length of an anchor plus the distance to its number.
_DIGIT_MARGIN_CHARACTERS = 48

_NUMBER = "[1-59+]"
_HOUSE = f"{_NUMBER}?#?{_NUMBER}"
_NAME = "[AC-GIJNPR-TVWYq]"
_NAMES = r"(?:[AC-GIJNPR-TVWYq07j]\.?){1,4}"
_NAMES_OR_MONTHS = r"(?:[A-GIJN-PR-TVWYZq07j]\.?){1,4}"
_FOREIGN_NAMES = rf"(?:{_NAME}[.jJ]*){{0,2}}{_NAME}"
_LOWER_NAMES = "[wdgv07]{1,3}"
_LINE = r"(?:\|?n>*)"
_BREAK = rf"(?:,?{_LINE},?|,)"
_COMMA = rf"(?:\.?{_BREAK})"
_GAP = rf"\.?{_BREAK}?"
_UNIT_NUMBER = "[.#-]*[0-79+I]"
_UNIT = _build_alternation(f"[UuLl#]{_UNIT_NUMBER}", "[07][Ll]")
_BUILDING = f"(?:(?:{_UNIT}{_GAP}){{1,2}}(?:{_NAME}{{1,3}}{_BREAK})?|[UL])?"

_BOX = _build_alternation(r"(?:O\.?|I\.?I\.?)B", "X") + f"[.#]*{_NUMBER}"
_MILITARY_ADDRESS = (
    _build_alternation(f"[KLl]{_NUMBER},?B{_NUMBER}", "K[A-Zw]{1,2}") + f"{_GAP}M[A-Za-z][59]"
)
_NUMBER_LAST = _build_alternation(
    "E", rf"(?:{_NAME}\.?){{1,2}}[Ff]", f"[PpA][.jJ]*{_FOREIGN_NAMES}"
) + _build_alternation("[.#]*[1-49+]", ",[1-3+]")
_NUMBER_FIRST = _build_alternation(
    f"(?:D?J?[PpAb][.jJ]*|[Tt][jJ]+|Aoh?){_FOREIGN_NAMES}",
    rf"{_NAMES_OR_MONTHS}[SA](?:\.?[DY])?",
    "[pP][jJ]*w{1,2}W?",
)
#: A single initial is excluded because of legal citations such as "74 S. Ct."
_NAME_AND_TYPE = rf"(?:{_NAME}\.?){{0,3}}[DGVW07]\.?TD?"
_CORNER = f"h?co[A-Z0-9.jp]{{0,4}}[0-4SA][A-Z.]{{0,3}}&j?{_NAME}{{1,3}}"
_CERTAIN_STREET = _build_alternation(
    _MILITARY_ADDRESS,
    f"(?:{_HOUSE})?{_build_alternation(_BOX, _NUMBER_LAST)}",
    f"{_HOUSE},?{_NUMBER_FIRST}",
    f"{_NUMBER}?[23+]{_NAME_AND_TYPE}",
    _CORNER,
)
#: These must follow a preposition or a cell boundary.
_LIKELY_STREET = _HOUSE + _build_alternation(
    _NAME_AND_TYPE, f"{_NAMES}[Ysb]", f"{_LOWER_NAMES}[sb]"
)
#: These must follow a cue, or precede a unit number or a postcode.
_POSSIBLE_STREET = _HOUSE + _build_alternation(
    f"{_LOWER_NAMES}[sbt]d?", f",?h?{_NAMES}[1-4Tsbt]?", f",{_UNIT}"
)
#: As above, but with nothing in between, or "Visit 10 Mill Road" would match.
_POSSIBLE_NUMBER_LAST = f"{_NUMBER}?(?:{_FOREIGN_NAMES}|e)[1-4+]"
_ORDINAL = f"[07]{_NAME}{{0,2}}[SATV]"
_UNNUMBERED_STREET = _build_alternation(_ORDINAL, f"{_NAME}{{1,2}}[SAT]")

_LOCALITY_WORD = "[AC-GJNPR-TVWYq]"
_TOWN = rf"(?:[SN]\.)?{_LOCALITY_WORD}(?:j?{_LOCALITY_WORD}){{0,3}}"
_TOWNS = f"{_TOWN}I?(?:{_BREAK}{_TOWN}){{0,3}}"
_LOWER_TOWNS = f"[wvdgj]{{1,3}}(?:{_BREAK}[wvdg]{{1,2}})?"
#: Before a postcode, any one word or small number may be a region.
_ANY_REGION = f"{_BREAK}[wr2@#=i]{_BREAK}?"
_POSTCODE = "(?:-?[458]|6n?7|66|-33)"
_FULL_CODE = "(?:6n?7|8)"
#: These confirm the preceding text as an address.
_CERTAIN_LOCALITY = _build_alternation(
    rf"{_TOWNS}(?:{_GAP}|\|)(?:[RYQ]{_GAP}[459]|(?:[RYQ],?)?{_FULL_CODE})",
    f"{_TOWNS}(?:{_GAP}G,?|,?-)5",
    f"[RYQ][459]|{_FULL_CODE}",
    f"{_LOWER_TOWNS}{_GAP}(?:r[45]|g5|67)",
    f"-?(?:5|4C){_TOWN}",
)
#: The following cells belong to the address only if they end with a postcode.
_CELLS = (
    rf"\.?(?:\|{_TOWN}){{1,2}}\|"
    + _build_alternation(r"[RYQ]\|?[459]", rf"(?:[RYQ]\|?)?{_FULL_CODE}", r"[45]\|[WD]?G")
    + r"(?:\|[WD]?G)?"
)
_LOCALITIES = _build_alternation(
    f"[1-3]?{_GAP}{_CERTAIN_LOCALITY}",
    f"{_COMMA}?{_TOWNS}"
    + _build_alternation(
        f"{_ANY_REGION}G?5", f"{_COMMA}?(?:{_POSTCODE}|G(?:{_GAP}{_POSTCODE})?|[RY])"
    ),
    f"{_COMMA}?(?:(?:4|32){_TOWN}|5)",
    f"{_COMMA}?(?:{_TOWN}{_BREAK})?q[12]",
    _CELLS,
    rf"\.?(?:,{_TOWN}){{1,2}}",
    f"{_COMMA}{_LOWER_TOWNS}(?:{_BREAK}w?g|{_ANY_REGION}5)",
)

#: "lives at", "address is", "Address line 1:"
_CUE = rf"a(?:(?:[wxWho~,]{{0,4}}[=:~]:?|[zZ][12]:|@)\|?{_LINE}?|{_LINE})"
#: "send it to"
_DELIVERY_CUE = "m[wxh]{0,2}~"
_PREFIX = _build_alternation(_CUE, _DELIVERY_CUE, "[@~i|]")
_STREET = _build_alternation(
    f"{_PREFIX}?{_BUILDING}{_CERTAIN_STREET}",
    f"{_PREFIX}{_BUILDING}{_LIKELY_STREET}",
    _CUE
    + _BUILDING
    + _build_alternation(_ORDINAL, _POSSIBLE_STREET, f"{_POSSIBLE_NUMBER_LAST}(?:W{{1,2}}[SAT])?"),
    f"{_DELIVERY_CUE}{_HOUSE}{_NAMES}(?:V|[1-3])",
    f"{_NUMBER}(?:[we][wej]{{0,3}}[1-3]|{_LOWER_NAMES}[sbt]w{{0,2}}){_GAP}u{_UNIT_NUMBER}",
    f"(?:{_POSSIBLE_STREET}|{_POSSIBLE_NUMBER_LAST})W{{0,2}}{_GAP}[Uu]{_UNIT_NUMBER}",
)
_UNITS = f"(?:(?:{_NAME}{{1,2}})?{_GAP}{_UNIT}){{0,3}}"
_CONFIRMED_BY_LOCALITY = _BUILDING + _build_alternation(
    f"(?:{_POSSIBLE_STREET}{_UNITS}{_GAP}|(?:{_POSSIBLE_NUMBER_LAST}|{_UNNUMBERED_STREET}){_COMMA}){_CERTAIN_LOCALITY}",
    f"(?:{_HOUSE},?{_NAMES}[TV1-3]|{_UNNUMBERED_STREET}){_COMMA}{_TOWNS}{_BREAK}?5",
    _POSSIBLE_STREET + _CELLS,
)
_COUNTRY = f"(?:{_COMMA}?[WD]?G)?"
#: Matched only to consume the number, so that "Chapter 12 Wall Street" has no house number.
_OTHER_NUMBER = f"[zZ]{_NUMBER}"
_ADDRESS = _build_alternation(
    _build_alternation(f"{_STREET}{_UNITS}{_LOCALITIES}?", _CONFIRMED_BY_LOCALITY) + _COUNTRY,
    _OTHER_NUMBER,
)


def find_addresses(buffer: TextBuffer) -> pl.DataFrame:
    """Return the `start` and `end` of each address in `buffer`."""
    starts, ends = _find_windows(buffer)
    symbols, token_starts, token_ends = address_words.encode_tokens(
        ascii_folding.replace_underscores(buffer.select_regions(starts, ends).codes)
    )
    matches = TextBuffer(symbols).find_matches(_ADDRESS)
    address_symbols = matches["value"].str.replace(
        f"^{_build_alternation(_PREFIX, _OTHER_NUMBER)}", ""
    )
    matches = matches.with_columns(start=matches["end"] - address_symbols.str.len_bytes()).filter(
        address_symbols != ""
    )
    first_offsets, symbol_ends = get_span_bounds(matches)
    first_offsets, last_offsets = (
        token_starts[first_offsets],
        token_ends[symbol_ends - 1 - (symbols[symbol_ends - 1] == ord("."))],
    )
    lengths = ends - starts + 1
    window_offsets = lengths.cumsum() - lengths
    shift = (starts - window_offsets)[window_offsets.searchsorted(first_offsets, "right") - 1]
    return pl.DataFrame({"start": first_offsets + shift, "end": last_offsets + shift})


def _normalize_for_anchors(codes: AsciiCodes) -> AsciiCodes:
    """Lowercase `codes`, and replace underscores with spaces."""
    return ascii_folding.replace_underscores(
        codes | ascii_folding.is_letter(codes).view(np.uint8) * np.uint8(32)
    )


def _find_windows(buffer: TextBuffer) -> tuple[Offsets, Offsets]:
    """Return the disjoint regions of `buffer` that may contain an address, each within one text."""
    starts, ends = get_span_bounds(
        buffer.select_digit_regions(_DIGIT_MARGIN_CHARACTERS)
        .map_codes(_normalize_for_anchors)
        .find_matches(_ANCHOR)
    )
    text_indices = buffer.text_ends.searchsorted(starts)
    text_starts, text_ends = buffer.text_ends[text_indices - 1] + 1, buffer.text_ends[text_indices]
    digits = np.append(buffer.digit_offsets, len(buffer.codes))
    number_offsets = digits[
        digits.searchsorted(np.maximum(starts - _MAX_NUMBER_DISTANCE, text_starts))
    ]
    has_number = number_offsets < np.minimum(ends + _MAX_NUMBER_DISTANCE, text_ends)
    starts = np.maximum(starts - _WINDOW_CHARACTERS_BEFORE, text_starts)[has_number]
    ends = np.minimum(ends + _WINDOW_CHARACTERS_AFTER, text_ends)[has_number]
    is_disjoint = starts[1:] > ends[:-1]
    return starts[np.append(True, is_disjoint)[: len(starts)]], ends[
        np.append(is_disjoint, True)[: len(ends)]
    ]
