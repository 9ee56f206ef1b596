"""Classifies a word out of context, using the word vectors of an English model."""

from enum import Enum, auto
from functools import lru_cache
from typing import Any

import numpy as np
import regex


class WordCategory(Enum):
    COMMON = auto()
    AMBIGUOUS = auto()
    PERSONAL = auto()
    LOCATION = auto()
    BRAND = auto()
    JARGON = auto()
    UNKNOWN = auto()


#: A word gets the category whose examples have the centroid most similar to its vector.
CATEGORY_EXAMPLES = [
    (
        WordCategory.PERSONAL,
        "Maria Sarah David Ahmed Priya Carlos Olga Hiroshi Ingrid Emily Kevin Steve",
    ),
    (
        WordCategory.PERSONAL,
        "Smith Johnson Garcia Nguyen Kowalski Schmidt Rossi Patel Tanaka Larsen Cohen",
    ),
    (
        WordCategory.LOCATION,
        "Leeds Texas Germany Brisbane Ohio Toronto Kenya Mumbai Lyon Brazil Springfield",
    ),
    (WordCategory.LOCATION, "Sweden Italy Korea Russia Egypt Holland Canada China Iraq Europe"),
    (WordCategory.BRAND, "Microsoft Siemens Boeing Nestle Reuters Citigroup Toyota Oracle Walmart"),
    (WordCategory.BRAND, "Google Yahoo Facebook Amazon Mozilla Netflix PayPal"),
    (WordCategory.JARGON, "PDF XML HTML JPEG ASCII API URL Unicode JavaScript SQL"),
    (WordCategory.JARGON, "Arial Helvetica Verdana Calibri Tahoma"),
    (WordCategory.JARGON, "Lorem ipsum dolor amet consectetur adipiscing elit"),
    (
        WordCategory.COMMON,
        "Swedish Italian Korean Brazilian Arabic Dutch Canadian Russian Iraqis Americans",
    ),
    (WordCategory.COMMON, "January March July October December Monday Wednesday Friday Sunday"),
]
MIN_SIMILARITY = 0.35
#: Many locations are named after people, so a location's similarity must be higher by this margin.
LOCATION_SIMILARITY_MARGIN = 0.1
FREQUENT_RANK_LIMIT = 15_000
#: Beyond this frequency rank, the relative rank of a word's case variants is not meaningful.
RARE_RANK_THRESHOLD = 120_000
#: Names that occur more often as common words.
AMBIGUOUS_NAMES = regex.compile(
    r"april|art|bush|ed|max|august|ball|banks|bell|berry|bill|bird|bishop|black|bob|brook|brown|chase|cliff|"
    r"cook|cross|crystal|daisy|dawn|day|don|drew|faith|field|fields|fox|gene|grace|grant|gray|"
    r"green|grey|hall|hill|holly|hope|hunt|hunter|iris|ivy|joy|june|king|knight|lamb|lane|long|"
    r"love|mark|may|mike|miles|mills|page|pat|pearl|penny|porter|price|reed|rice|rich|rob|rose|"
    r"ruby|sandy|sharp|snow|stone|sue|summer|swift|violet|walker|ward|waters|wells|west|white|"
    r"will|wolf|wood|woods|young"
)
#: Words that are usually capitalized but are not names.
CAPITALIZED_NON_NAMES = regex.compile(
    r"hi|hey|hello|oh|ok|wow|thanks?|dear|sir|madam|mrs?|ms|drs?|prof|god|christmas|easter|re|fw"
)
SURNAME = regex.compile(
    r"^(?:O['’]|Mc)\p{Lu}|...(?:[eo]v|eva|i[ćč]|sson|nsen|d[oó]ttir|[sc]k[iyý]|ov[aá]|wska|[aäio]nen|[qk]vist|enko|escu|dze)$"
)


class WordClassifier:
    """Classifies words by their frequency rank and vector in the spaCy `vocab`."""

    def __init__(self, vocab: Any) -> None:
        self._vocab = vocab
        keys = np.fromiter(vocab.vectors.key2row, np.uint64)
        self._ranks = np.argsort(keys)
        self._keys = keys[self._ranks]
        #: Whether the vectors are ordered by frequency, as in spaCy's English models. Otherwise
        #: words cannot be classified.
        self.has_ranked_vectors = (
            vocab.lang == "en"
            and self._get_rank("the") < 10 < self._get_rank("The") < RARE_RANK_THRESHOLD
        )
        self.classify_word = lru_cache(100_000)(self._classify_uncached)
        self._is_frequent = lru_cache(100_000)(
            lambda word: self._get_rank(word) < FREQUENT_RANK_LIMIT
        )
        if self.has_ranked_vectors:
            mean_vectors = [
                np.mean([self._get_unit_vector(spelling) for spelling in words.split()], 0)
                for _, words in CATEGORY_EXAMPLES
            ]
            self._centroids = np.array([mean / np.linalg.norm(mean) for mean in mean_vectors])

    def _get_rank(self, word: str) -> float:
        """Return the frequency rank of `word`, or infinity if it has no vector."""
        key = np.uint64(self._vocab.strings[word])
        index = self._keys.searchsorted(key)
        return (
            int(self._ranks[index])
            if index < len(self._keys) and self._keys[index] == key
            else np.inf
        )

    def _get_unit_vector(self, word: str) -> Any:
        vector = self._vocab.vectors[self._vocab.strings[word]]
        return vector / (np.linalg.norm(vector) or 1)

    def _classify_uncached(self, word: str) -> WordCategory:
        if not self.has_ranked_vectors:
            return WordCategory.UNKNOWN
        lowercase_word = word.lower()
        if AMBIGUOUS_NAMES.fullmatch(lowercase_word):
            return WordCategory.AMBIGUOUS
        rank, top_spelling = min(
            (self._get_rank(spelling), spelling)
            for spelling in (lowercase_word, word.title(), word.upper(), word)
        )
        if len(word) == 1 or CAPITALIZED_NON_NAMES.fullmatch(lowercase_word):
            return WordCategory.COMMON
        category = WordCategory.UNKNOWN
        if (
            rank < np.inf
            and (similarities := self._centroids @ self._get_unit_vector(top_spelling)).max()
            >= MIN_SIMILARITY
        ):
            category = CATEGORY_EXAMPLES[similarities.argmax()][0]
            if (
                category is WordCategory.LOCATION
                and similarities.max() - similarities[:2].max() < LOCATION_SIMILARITY_MARGIN
            ):
                category = WordCategory.UNKNOWN
        is_often_capitalized = self._get_rank(word.title()) < 2.5 * rank
        if top_spelling == lowercase_word and rank < RARE_RANK_THRESHOLD:
            if category is WordCategory.PERSONAL and is_often_capitalized and rank > 2000:
                return WordCategory.AMBIGUOUS
            return (
                category
                if category is WordCategory.JARGON
                or (category is WordCategory.BRAND and is_often_capitalized)
                else WordCategory.COMMON
            )
        if top_spelling.isupper() and (
            category is WordCategory.PERSONAL or (word.istitle() and rank > FREQUENT_RANK_LIMIT)
        ):
            category = WordCategory.UNKNOWN
        is_surname = (
            category is WordCategory.UNKNOWN and rank > FREQUENT_RANK_LIMIT and SURNAME.search(word)
        )
        return WordCategory.PERSONAL if is_surname else category

    def is_foreign_language(self, text: str) -> bool:
        """Return whether `text` is not English, in which case the model labels any word a name."""
        lowercase_words = regex.findall(r"(?<!\S)\p{Ll}{2,}(?=[,.]?(?!\S))", text)
        lowercase_words = [
            word
            for word in lowercase_words
            if self.classify_word(word) is not WordCategory.PERSONAL
        ]
        return len(lowercase_words) > 5 and sum(
            map(self._is_frequent, lowercase_words)
        ) < 0.6 * len(lowercase_words)
