"""The vocabulary of addresses, and the symbol for each token in the address grammar.

In addition to the symbols in `WORD_SYMBOLS` and `SHAPE_SYMBOLS`:

    W w  another word, capitalized or lowercase      n  a line break
    E e  a word with a street suffix                 |  a cell boundary
    I C  one uppercase letter, and two or three      >  a quote or bullet marker
    9    a number followed by a longer one           .  the period of an abbreviation
    x    anything else                               , : # & -  themselves
"""

from functools import cache
from string import ascii_lowercase, ascii_uppercase

import numpy as np
from numpy.typing import NDArray

from reshelve.pii import ascii_folding
from reshelve.pii.ascii_folding import AsciiCodes
from reshelve.pii.text_buffer import Offsets

Keys = NDArray[np.uint64]

STREET = """street st road rd lane ln crescent cres terrace tce parkway pkwy highway hwy esplanade
    mews marg salai turnpike causeway"""
#: In French, these precede the street name.
AVENUE = "avenue ave av boulevard blvd bd"
#: These also end names that are not streets.
LIKELY_STREET = """drive dr court ct place pl way close circle cir square sq gardens grove parade
    trail plaza alley quay wharf row rise broadway freeway expressway pike nagar"""
_POSSIBLE_STREET = """park hill hills green view walk gate loop path pass ridge heights point run
    crossing circuit vale meadow meadows commons cove creek bend landing end fields chase croft mall
    market yard estate colony layout enclave cross bypass center centre"""
BEFORE_NAME = """rue chemin impasse quai allee viale piazza piazzale corso vicolo strada calle
    carrer carrera avenida avda paseo camino rua travessa praca estrada alameda ul ulica aleja jalan
    rambla ronda calzada pasaje calcada rodovia faubourg lungomare contrada bulevar bulevardul
    osiedle"""
AFTER_NAME = """strasse strase str gasse weg platz damm ufer straat laan plein vej vei veien gata
    gatan vagen gade katu utca ut ter korut ulice cesta namesti caddesi sokak tanav utja rakpart rkp
    krt trg nabrezi iela gatve maantee mnt puiestee"""
STREET_SUFFIXES = """strasse strase str gasse weg platz allee damm ufer graben markt straat laan
    plein gracht kade singel dijk dreef vej gade straede vaenget vei veien vegen gata gatan vagen
    torget stigen katu ntie kuja polku vegur straeti braut baan steeg chaussee steig pfad stien
    svingen bakken"""
RESIDENTIAL_UNITS = "apt apartment flat suite ste"
_UNIT = "unit floor flr fl level room rm building bldg block sector plot lot shop phase"
_ABBREVIATIONS = """st rd ln cres tce pkwy hwy ave av blvd bd dr ct pl cir sq avda ul str apt ste fl
    flr rm bldg no nr co mt ft jr p.o n.w n.e s.w s.e d.c n.y"""

_REGION_CODES = """al ak az ar ca co de dc d.c fl ga id il ia ks ky la md ma mi mn ms mo mt nv nh nj
    nm ny n.y nc nd oh pa pr ri sc sd tn tx ut vt va wa wv wi wy ab bc mb nb nl ns nt nu pe qc sk yt
    nsw vic qld tas sa"""
#: For a multi-word name, only the last word is listed.
_COUNTRIES_AND_STATES = """usa u.s.a uk u.k america states kingdom england scotland wales
    ireland canada australia
    zealand india germany deutschland france spain espana italy italia portugal netherlands
    nederland belgium luxembourg switzerland schweiz suisse austria osterreich denmark danmark
    norway norge sweden sverige finland iceland greenland poland polska republic czechia slovakia
    slovenia hungary croatia serbia romania bulgaria greece cyprus malta estonia latvia lithuania
    ukraine russia turkey israel egypt morocco tunisia nigeria kenya ghana africa brazil brasil
    argentina chile uruguay colombia peru mexico japan china korea singapore malaysia indonesia
    philippines thailand vietnam pakistan emirates uae alabama alaska arizona arkansas california
    colorado connecticut delaware florida georgia hawaii idaho illinois indiana iowa kansas kentucky
    louisiana maine maryland massachusetts michigan minnesota mississippi missouri montana nebraska
    nevada hampshire jersey york carolina dakota ohio oklahoma oregon pennsylvania tennessee texas
    utah vermont virginia washington wisconsin wyoming ontario quebec alberta columbia manitoba
    saskatchewan scotia brunswick victoria queensland tasmania pradesh maharashtra karnataka kerala
    nadu gujarat bengal rajasthan punjab haryana telangana delhi"""
_NON_NAME_WORDS = """an are was were be been has have had will would can could not but if then than
    that this these those it its he she they we you his her their our your my who which when where
    what with by for from into about after before since until per each all any also please thanks
    thank regards dear phone tel telephone mobile mob cell fax email e-mail web website call contact
    attn mr mrs ms date dob born hard disk disc flash usb optical supreme million billion percent
    minute minutes hour hours day days week weeks month months year years mile miles km m ft feet
    foot metre metres meter meters pm kb gb tb bytes other more different major inc ltd llc journal
    brigade renegade auntie google onedrive data chi slam"""
_OTHER_NUMBER_LABELS = """section chapter page pages figure fig table step item version volume vol
    article part appendix line exhibit issue clause rule lesson channel grade windows top copyright
    january february march april may june july august september october november december jan feb
    mar apr jun jul aug sep sept oct nov dec monday tuesday wednesday thursday friday saturday
    sunday"""
_ADDRESS_CUES = """address addresses addr adresse live lives lived living reside resides resided
    residing resident located situated domiciled premises"""

#: The symbols for the lowercase, capitalized and uppercase word. `_` keeps the symbol from an
#: earlier entry.
WORD_SYMBOLS = (
    ("xxx", _NON_NAME_WORDS),
    ("zZZ", _OTHER_NUMBER_LABELS),
    ("jJJ", "de del della delle dei di da do dos das du des la le les el van von der den upon nad"),
    ("aaa", _ADDRESS_CUES),
    ("m__", "send sent ship shipped deliver delivered mail mailed"),
    ("@@@", "at on"),
    ("~~~", "to"),
    ("iii", "in"),
    ("===", "is as"),
    ("&&&", "and or"),
    ("ooo", "of"),
    ("hhh", "the"),
    ("ccc", "corner"),
    ("sSS", STREET),
    ("bAA", AVENUE),
    ("tTT", LIKELY_STREET),
    ("vVV", _POSSIBLE_STREET),
    ("pPP", BEFORE_NAME),
    ("xPP", "via"),
    ("fFF", AFTER_NAME),
    ("f__", "u"),
    ("uUU", RESIDENTIAL_UNITS),
    ("lLL", _UNIT),
    ("###", "no nr"),
    ("dDD", "north south east west nw ne sw se n.w n.e s.w s.e"),
    ("gGG", _COUNTRIES_AND_STATES),
    ("OOO", "po p.o gpo private locked"),
    ("BBB", "box bag"),
    ("XXX", "postfach postbus postboks apartado pobox"),
    ("KKK", "psc cmr uss usns usnv uscgc"),
    ("MMM", "apo fpo dpo"),
    ("_11", "one"),
    ("xWx", "am"),
    ("_qq", "dublin praha prague"),
    ("r_R", _REGION_CODES),
    ("jJR", "de la"),
    ("__Q", "in on or me ok hi act"),
    ("__Y", "ct ne"),
    ("_NY", "co"),
)

#: `9` is any digit and `a` any letter.
SHAPE_SYMBOLS = (
    ("1", "9 9a 9-9 9/9 9-a 9/a"),
    ("2", "99"),
    ("3", "999"),
    ("4", "9999"),
    ("5", "99999 999999 99999-9999 99-999 9999-999 99999-999 a-9999 a-99999 aa-9999 9999aa"),
    ("6", "a9 a99 aa9 aa99 a9a aa9a"),
    ("7", "9aa 9a9 a9a9 a99a a999 aaa9 a9aa"),
    ("8", "a9a9a9 a99aa a999aa aa99aa aa999aa aa9a9aa"),
    ("0", "99aa 999aa"),
    ("+", "99a 999a 9999a a-9 a-99 a-999 9-99 99-9 99-99 999-999"),
    ("+", "9/99 9/999 9/9999 99/9 99/99 99/999 999/9 999/99 999/999 99/a 99-a 999/a 999-a"),
)

_SYMBOLS_BY_CHARACTER = (
    dict.fromkeys(ascii_lowercase, "w")
    | dict.fromkeys(ascii_uppercase, "W")
    | dict.fromkeys(">*?" + ascii_folding.OTHER_CHARACTER, ">")
    | dict.fromkeys("\t |;", "|")
    | {"\n": "n", "\0": "\0", ",": ",", ":": ":", "#": "#", "&": "&", "-": "-"}
)
_SYMBOLS_BY_FIRST_CODE = np.array(
    [ord(_SYMBOLS_BY_CHARACTER.get(chr(code), "x")) for code in range(128)], np.uint8
)
_PREFIX_MASKS = np.array([256**length - 1 for length in range(9)], np.uint64)
_PADDING = np.zeros(8, np.uint8)


def _compute_keys(codes: AsciiCodes, starts: Offsets, lengths: Offsets) -> Keys:
    """Return a key per token from its first eight bytes and length, which rarely collide."""
    padded_codes = np.append(codes, _PADDING)
    eight_byte_windows: Keys = np.ndarray(len(codes), "<u8", padded_codes, strides=(1,))
    prefixes: Keys = eight_byte_windows[starts] & _PREFIX_MASKS.take(lengths, mode="clip")
    return prefixes + lengths.view(np.uint64)


class _Lexicon:
    """A vectorized lookup table from token keys to symbols."""

    def __init__(self, symbols_by_word: dict[str, str]) -> None:
        lengths = np.array([len(word) for word in symbols_by_word])
        codes = np.frombuffer("".join(symbols_by_word).encode(), np.uint8)
        keys = _compute_keys(codes, lengths.cumsum() - lengths, lengths)
        order = keys.argsort()
        self._keys = keys[order]
        self._symbols = np.array(
            [list(row.encode()) for row in symbols_by_word.values()], np.uint8
        )[order]
        self._hash_filter = np.zeros(1 << 16, bool)
        self._hash_filter[self._hash_keys(keys)] = True

    @staticmethod
    def _hash_keys(keys: Keys) -> Offsets:
        return (keys * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(48)).view(np.int64)

    def look_up_keys(self, keys: Keys) -> tuple[Offsets, AsciiCodes]:
        """Return the indices of the `keys` that are in the lexicon, and their symbols."""
        rows = np.flatnonzero(self._hash_filter.take(self._hash_keys(keys)))
        indices = self._keys[:-1].searchsorted(keys[rows])
        is_known = self._keys[indices] == keys[rows]
        return rows[is_known], self._symbols[indices[is_known]]


@cache
def _build_lexicons() -> tuple[_Lexicon, _Lexicon, _Lexicon]:
    """Build the lexicons of words, number shapes and street suffixes."""
    symbols_by_word: dict[str, str] = {}
    for new_symbols, word_list in WORD_SYMBOLS:
        for word in word_list.split():
            old_symbols = symbols_by_word.get(word, "wWW")
            symbols_by_word[word] = "".join(
                old_symbol if new_symbol == "_" else new_symbol
                for old_symbol, new_symbol in zip(old_symbols, new_symbols, strict=True)
            )
    abbreviations = _ABBREVIATIONS.split()
    symbols_by_word = dict.fromkeys(abbreviations, "wWW") | symbols_by_word
    return (
        _Lexicon(
            {word: row + ".x"[word not in abbreviations] for word, row in symbols_by_word.items()}
        ),
        _Lexicon(
            {shape: symbol for symbol, word_list in SHAPE_SYMBOLS for shape in word_list.split()}
        ),
        _Lexicon(dict.fromkeys(STREET_SUFFIXES.split(), "E")),
    )


def _tokenize(codes: AsciiCodes) -> tuple[Offsets, Offsets]:
    """Return the start and end offsets of the words and punctuation marks in `codes`.

    `B-47`, `3.5` and `a@b.org` are one token each, as is a run of three or more spaces.
    """
    is_digit, is_space, inner_codes = ascii_folding.is_digit(codes), codes == ord(" "), codes[1:-1]
    in_word = is_digit | ascii_folding.is_letter(codes)
    is_connector = np.logical_or.reduce([inner_codes == mark for mark in b"-/'@_"])
    is_connector |= (inner_codes == ord(".")) & (is_digit[:-2] == is_digit[2:])
    is_connector |= (inner_codes == ord(":")) & is_digit[:-2] & is_digit[2:]
    is_connector &= ~((inner_codes == ord("-")) & ascii_folding.is_lower(codes[:-2]) & is_digit[2:])
    in_word[1:-1] |= is_connector & in_word[:-2] & in_word[2:]
    in_token, continues_word = ~is_space, in_word[1:] & in_word[:-1]
    in_token[1:-2] |= in_word[:-3] & is_space[2:-1] & is_space[3:]
    starts = np.flatnonzero(in_token & ~np.append(False, continues_word))
    return starts, np.flatnonzero(in_token & ~np.append(continues_word, False)) + 1


def encode_tokens(codes: AsciiCodes) -> tuple[AsciiCodes, Offsets, Offsets]:
    """Return the symbol of each token in `codes`, and the tokens' start and end offsets."""
    codes = np.append(codes, _PADDING)
    starts, ends = _tokenize(codes)
    lengths, first_codes = ends - starts, codes.take(starts)
    word_lexicon, shape_lexicon, suffix_lexicon = _build_lexicons()
    is_digit, lowercase_codes = ascii_folding.is_digit(codes), codes | np.uint8(32)

    symbols = _SYMBOLS_BY_FIRST_CODE.take(first_codes)
    is_capitalized = symbols == ord("W")
    is_uppercase = is_capitalized & ~ascii_folding.is_lower(codes.take(ends - 1))
    symbols[is_uppercase & (lengths < 4)] = ord("C")
    symbols[is_uppercase & (lengths == 1)] = ord("I")

    is_number = ascii_folding.is_digit(first_codes)
    suffix_candidates = np.flatnonzero(
        (lengths[:-2] > 5) & ~is_number[:-2] & (is_number[1:-1] | is_number[2:])
    )
    for suffix_length in range(3, 8):
        suffix_lengths = np.full(len(suffix_candidates), suffix_length)
        rows = suffix_candidates[
            suffix_lexicon.look_up_keys(
                _compute_keys(
                    lowercase_codes, ends[suffix_candidates] - suffix_length, suffix_lengths
                )
            )[0]
        ]
        symbols[rows] = np.where(is_capitalized[rows], ord("E"), ord("e"))

    rows, entries = word_lexicon.look_up_keys(_compute_keys(lowercase_codes, starts, lengths))
    symbols[rows] = entries[
        np.arange(len(rows)), is_capitalized[rows].view(np.uint8) + is_uppercase[rows]
    ]
    is_abbreviation = (lengths == 1) | (lengths == 2) & is_number
    is_abbreviation[rows[entries[:, 3] == ord(".")]] = True
    symbols[1:][is_abbreviation[:-1] & (first_codes[1:] == ord("."))] = ord(".")

    non_word_indices = np.flatnonzero(
        np.logical_or.reduceat(is_digit | (codes == ord("@")), starts)
    )
    symbols[non_word_indices] = ord("x")
    shape_codes = np.where(
        is_digit, np.uint8(57), np.where(ascii_folding.is_letter(codes), np.uint8(97), codes)
    )
    rows, entries = shape_lexicon.look_up_keys(
        _compute_keys(shape_codes, starts[non_word_indices], lengths[non_word_indices])
    )
    symbols[non_word_indices[rows]] = entries[:, 0]
    # Such a number is more likely part of a telephone number than a postcode.
    is_long_number = (symbols == ord("4")) | (symbols == ord("5"))
    symbols[:-1][is_long_number[:-1] & is_number[1:] & (lengths[1:] > 2)] = ord("9")
    symbols[(first_codes == ord(",")) & (codes.take(ends, mode="clip") > ord(" "))] = ord("|")
    return symbols, starts, ends
