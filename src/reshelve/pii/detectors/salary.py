"""Detects monetary amounts that their sentence identifies as a person's pay."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from reshelve.pii.context_words import ContextWords
from reshelve.pii.detector import Detector, ScanInput
from reshelve.pii.detectors.patterns import (
    WEAK_SCORE,
    PatternDetector,
    ValueFormat,
    build_mismatch_predicate,
)
from reshelve.pii.text_buffer import BooleanMask, get_span_bounds

_CURRENCY = "USD|EUR|GBP|AUD|CAD|NZD|CHF|INR|JPY|SGD|ZAR|SEK|NOK|DKK|PLN|HKD|AED"
_NUMBER = r"[0-9]+(?:(?:,[0-9]{2})*(?:[,.' ][0-9]{3})+)?(?:[.,][0-9]{1,2})?\b"
_SCALE = r"(?i:k|thousand|lakhs?|lpa|m|mm|mn|million|bn?|billion|crores?)\b"
_AMOUNT = rf"(?:[0-9]+(?:\.[0-9]+)? ?{_SCALE}|{_NUMBER})"
_MONEY = (
    rf"(?:(?:\b[A-Z]{{1,3}})?\$|\b(?:{_CURRENCY}|Rs\.?)) ?{_AMOUNT}"
    rf"|\b{_AMOUNT} ?(?:\$|(?:{_CURRENCY}|(?i:dollars|euros?|pounds|rupees|francs|kr|grand))\b)"
    r"|\b[0-9]{2,3}[kK]\b|\b[0-9.]+ (?i:lakhs?|lpa)\b"
)
#: Exceeds the combined length of the currency and the scale word.
_DIGIT_MARGIN_CHARACTERS = 20
_AMOUNT_WITHOUT_CURRENCY = (
    r"(?:[0-9]{1,3}(?:[,.][0-9]{3})+|[0-9]{4,7})(?:\.[0-9]{1,2}|,00\b)?|[0-9]+\.[0-9]{2}"
)
#: Corporate amounts, years and US 401(k) plans.
_NON_SALARY_AMOUNT = (
    r"(?i:[0-9 ](?:mm|mn|million|bn?|billion)\b|[0-9]{2} ?m\b|^(?:(?:19|20)[0-9]{2}|401k)$)"
)
_SALARY_MAGNITUDE = (
    r"^[^0-9]*[1-9][0-9]{1,2}(?:[,.' ]?[0-9]{3}(?:[^0-9,]|$)| ?[kK]|,[0-9]{2},)|lakh"
)

_HEADER_WORDS = (
    *("salary", "wage", "remuneration", "stipend", "bonus", "pension", "severance", "ctc"),
    *("earnings", "hourly rate", "pay rate", "rate of pay", "gehalt", "salaire", "salario"),
    *(
        f"{qualifier} pay"
        for qualifier in ("gross", "net", "base", "basic", "annual", "monthly", "weekly")
    ),
    *(f"{qualifier} income" for qualifier in ("annual", "monthly", "household", "taxable")),
)
_PAY_TERMS = (
    r"(?i:\b(?:salar[a-z]*|wages?|remuneration|stipend|bonus|pension|severance|redundancy|ctc|ote"
    r"|earn(?:s|ed|ing)?|t[ao][a-z]+[ -]home|br[a-z]+ home|pay ?che[a-z]+|payslip|overtime|gehalt"
    r"|(?:gross|net|base|basic|annual|monthly|weekly|holiday|sick|final|his|her|my|your|of) pay"
    r"|(?:his|her|my|your|annual|monthly|household|taxable) (?:income|earnings|compensation|rate)"
    r"|(?:hourly|day|daily|pay) rate|total comp[a-z]*|pay ?(?:rise|raise)|honorarium|annuity)\b)"
)
_WEAK_PAY_TERMS = (
    r"(?i:\b(?:mak(?:es?|ing)|made|income|base|comp|compensation|package|raise|grosse[sd]|nets"
    r"|clears|draws?|gets|receive[sd]?|allowance|commission|(?:is|was|be) paid|(?:is|be|was) on"
    r"|(?:pays?|paid|offered) (?:him|her|me|you)|position|role|job|post)\b)"
)
_PERSON = r"\b(?:[Ss]?[Hh]e|[Hh]i[sm]|[Hh]er|I|[Mm][ey]|Mr|Mrs|Ms|who|whose)\b"
_PERIOD = (
    r"(?i:(?: gross| net)?(?: ?/ ?| (?:a|an|per|each|every) )"
    r"(?:year|yr|annum|month|mo|fortnight|week|wk|hour|hr|day)\b"
    r"| ?(?:p\.a\.|pa\b|annually|yearly|monthly|weekly|fortnightly|hourly))"
)
_NON_PAY_TERMS = (
    r"(?i:\b(?:budget|funds?|scheme|bills?|costs?|rent[sa-z]*|fees?|price[sd]?|spen[dt]s?|sav(?:es?|ings?)"
    r"|charge[sd]?|premium|shares?|net income|operating|revenue|sales|profit|turnover|invoice[sd]?"
    r"|donat[a-z]+|loan|lease|mortgage|bought|sold|owe[sd]?|worth|quoted?|order|grant|limit|fined?"
    r"|refund[a-z]*|allocat[a-z]+|reserves?|subscription|plan|deal|contract|value[sd]?"
    r"|(?:he|she|i|you|and) (?:pays?|paid))\b)"
)
#: A period inside a number or an abbreviation does not end a sentence.
_SENTENCE = r"(?:[^.!?\x00]|\.[^ \n\x00])"


@dataclass(frozen=True, kw_only=True)
class _SalaryDetector(Detector):
    def find_spans(self, scan: ScanInput) -> pl.DataFrame:
        amounts = (
            scan.buffer.select_digit_regions(_DIGIT_MARGIN_CHARACTERS)
            .find_matches(_MONEY)
            .filter(~pl.col("value").str.contains(_NON_SALARY_AMOUNT))
        )
        starts, ends = get_span_bounds(amounts)
        preceding_text, following_text = (
            scan.buffer.get_preceding_excerpts(starts, 100),
            scan.buffer.get_excerpts(ends, ends + 60),
        )

        def is_preceded_by(words: str, max_distance: int = 100) -> BooleanMask:
            return scan.buffer.get_preceding_excerpts(starts, max_distance).match_suffix(
                f"{words}{_SENTENCE}*"
            )

        def is_followed_by(words: str, max_distance: int) -> BooleanMask:
            return following_text.match_prefix(rf"[^.!?;0-9\n\x00]{{0,{max_distance}}}{words}")

        has_pay_term = is_preceded_by(_PAY_TERMS, 80) | is_followed_by(_PAY_TERMS, 22)
        has_pay_term &= ~is_preceded_by(_NON_PAY_TERMS, 22) | is_preceded_by(_PAY_TERMS, 22)
        is_periodic = following_text.match_prefix(_PERIOD)
        has_salary_magnitude = amounts["value"].str.contains(_SALARY_MAGNITUDE).to_numpy()
        has_salary_magnitude = has_salary_magnitude & (
            is_periodic | ~preceding_text.match_suffix(r"(?:\bfor|[^s\x00] paid) [A-Z]?")
        )
        is_attributed = (
            is_preceded_by(_WEAK_PAY_TERMS, 50)
            | is_preceded_by(_PERSON)
            | is_followed_by(_PERSON, 30)
        )
        is_likely = ((is_periodic | has_salary_magnitude) & is_attributed) | (
            is_periodic & has_salary_magnitude
        )
        is_likely &= ~is_preceded_by(_NON_PAY_TERMS, 52) & ~is_followed_by(_NON_PAY_TERMS, 20)
        in_column = scan.context_index.has_context(self.context, starts, ends)
        return amounts.filter(has_pay_term | is_likely | in_column).select(
            "start", "end", score=0.6
        )


def build_detectors() -> Iterator[Detector]:
    words = "of|is|was|amount|gross|net|per|annum|year|month|hour"
    label_gap = rf"(?i:[ \t:=(\x22$)_>|*]+|{words}|{_CURRENCY}){{0,8}}"
    context = ContextWords(_HEADER_WORDS, label_gap)
    yield _SalaryDetector(kind="Salary", code="FINANCE", context=context)
    yield PatternDetector(
        kind="Salary",
        code="FINANCE",
        context=context,
        formats=(ValueFormat(_AMOUNT_WITHOUT_CURRENCY, WEAK_SCORE),),
        is_plausible=build_mismatch_predicate(_NON_SALARY_AMOUNT),
    )
