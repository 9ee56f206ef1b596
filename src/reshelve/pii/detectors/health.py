"""Detects medical conditions whose context attributes them to a person."""

from dataclasses import dataclass

import polars as pl

from reshelve.pii.context_words import ContextWords
from reshelve.pii.detector import Detector, ScanInput
from reshelve.pii.text_buffer import Offsets, get_span_bounds

_CONDITIONS = """
    a_stroke addiction adhd alcoholism alzheimer anaemia anemia aneurysm angina anorexia anxiety
    apnea apnoea appendicitis arrhythmia arthritis asthma asthmatic autism autistic back_pain
    bipolar blood_pressure bronchitis bulimia burnout cancer carcinoma cardiomyopathy carpal_tunnel
    cataract celiac cerebral_palsy chlamydia cholesterol chronic_fatigue cirrhosis coeliac colitis
    concussion copd covid crohn cystic_fibrosis dementia depression dermatitis diabetes diabetic
    diverticulitis down's_syndrome down_syndrome dyslexia dyslexic eating_disorder eczema emphysema
    endometriosis epilepsy epileptic fibrillation fibromyalgia fibrosis gallstones glaucoma gout
    graves_disease haemophilia hearing_loss heart_attack heart_condition heart_disease heart_failure
    hemophilia hepatitis hernia herniated_disc herpes hiv hodgkin huntington's hypertension
    hyperthyroidism hypothyroidism ibs infertility insomnia kidney_disease kidney_failure
    kidney_stones leukaemia leukemia liver_disease long_covid lupus lyme_disease lymphoma malaria
    melanoma meningitis migraine miscarriage motor_neurone myeloma neuropathy nut_allergy obesity
    ocd osteoarthritis osteoporosis pancreatitis panic_attacks parkinson's parkinsons pcos
    peanut_allergy pneumonia pregnancy pregnant psoriasis psychosis ptsd renal_failure sarcoma
    schizophrenia sciatica sclerosis scoliosis seizure shingles sickle_cell slipped_disc
    stress_disorder syphilis tendinitis tendonitis thrombosis tinnitus tuberculosis tumor tumour
    ulcer vertigo whiplash
"""
_CONDITION_WORDS = tuple(_CONDITIONS.split())
_DIAGNOSIS_PHRASES = ("diagnosed with",)
_QUALIFIER = (
    "(?i:(?:type[ -](?:[12]|i{1,2}|one|two)|stage (?:[1-4]|i{1,3}|iv)|chronic|acute|severe|high"
    "|clinical|major|post-?natal|postpartum|gestational|rheumatoid|multiple|atrial|ulcerative|sleep"
    "|generali[sz]ed|early[ -]onset|congestive|coronary|breast|lung|prostate|skin|bowel|colon|brain"
    "|ovarian|cervical|pancreatic|thyroid|testicular|liver|lower|post-traumatic|obstructive"
    "|vascular|sickle cell|juvenile|recurrent|metastatic|terminal|social|viral|bacterial) )+"
)
_QUALIFIER_PREFIX = rf"\b{_QUALIFIER}$"
_CONDITION_SUFFIX = (
    r"(?:'s|-19)?(?: (?i:disease|disorder|syndrome|spectrum disorder)\b| [A-C]\b| type [12]\b)?"
)
_SUBJECT = "(?:he|she|i|you|who|patient|client|employee|claimant|son|daughter|wife|husband)"
_CAPITALIZED_WORD = r"(?-i:[A-Z][a-z]+)"
#: Verbs and labels that attribute the following condition to one person.
_ATTRIBUTION_WORDS = (
    r"(?i:diagnos(?:ed|is)|suffer(?:s|ed|ing)?|treat(?:ed|ment) for|history of|hx of"
    r"|tested positive|recover(?:s|ed|ing|y) from"
    r"|(?:medication|insulin|therapy|surgery|inhaler|tablets) for"
    r"|(?:admitted|hospitali[sz]ed|presented|presents|off work|signed off|sick leave"
    r"|absent|absence|referred|prescribed|disclosed|declared|remission|struggl[a-z]+"
    r"|battl[a-z]+|manages|copes)"
    r"|(?:lives|living|lived|down) with|(?:conditions?|reason|illness|history|allergies|dx) ?[:\t]"
    rf"|\b(?:his|her|my|your)\b|{_CAPITALIZED_WORD}'s"
    rf"|\b(?:{_SUBJECT}(?:'[a-z]+| is| was| am| are)"
    rf"|(?:{_SUBJECT}|{_CAPITALIZED_WORD}|and)(?: also| now| still)?"
    r" (?:has|had|developed|contracted|reports|reported|mentioned)|(?:i|you) have)\b"
    r"|year[ -]old [a-z]+ with|confirm(?:s|ed)|owing to|due to|because of|having|known|case of)"
)
_PERSON = r"\b(?:(?:Mr|Mrs|Ms)\b\.?|(?:[Ss]?[Hh]e|[Hh]i[sm]|[Hh]er|I|[Mm]y|[Pp]atient)\b)"
#: These apply only to people, so any preceding name is sufficient.
_STATES = "^(?:Pregnant|Diabetic|Asthmatic|Epileptic|Autistic|Dyslexic|Bipolar|Hiv)"
_SENTENCE = r"[^.!?\x00]"
_ATTRIBUTION_BEFORE = f"{_ATTRIBUTION_WORDS}{_SENTENCE}{{0,40}}|{_PERSON}{_SENTENCE}*"
_ATTRIBUTION_AFTER = f"{_SENTENCE}{{0,30}}{_PERSON}| (?:diagnosis|medication|flare|was diagnosed)"
_GENERAL_STATEMENT = (
    r"(?i:\b(?:people|patients|adults|children|women|men|those|millions|many|risk|rates?|cases"
    r"|awareness|research|prevent[a-z]*|great|economic|tropical|percent|study|studies))\b"
    f"{_SENTENCE}{{0,50}}"
)
_NON_CONDITION_SUFFIX = (
    "(?i: (?:research|awareness|society|council|foundation|charity|cent|trust|rate|of ))"
)
_UNLISTED_CONDITION = r"[A-Za-z][A-Za-z'-]+(?: [A-Za-z0-9][A-Za-z'-]*){0,3}"
_TRAILING_CLAUSE = (
    r" (?:in|on|at|by|and|or|but|last|after|before|since|when|which|that|this|for|during|as"
    r"|a|an|the|two|three|some|earlier|recently|following|is|was|has|so|while|aged|[0-9]{2})\b.*$"
)
_LOOKAROUND_CHARACTERS = 100


@dataclass(frozen=True, kw_only=True)
class _ConditionDetector(Detector):
    def find_spans(self, scan: ScanInput) -> pl.DataFrame:
        return pl.concat(
            [self._find_listed_conditions(scan), self._find_diagnoses(scan)]
        ).with_columns(score=0.6)

    def _find_listed_conditions(self, scan: ScanInput) -> pl.DataFrame:
        buffer = scan.buffer
        matches = scan.context_index.get_word_spans(_CONDITION_WORDS)
        if not matches.height:
            return matches["start", "end"]
        starts, ends = get_span_bounds(matches)
        starts = starts + 2 * matches["value"].str.starts_with("A ").to_numpy()
        preceding_text, following_text = (
            buffer.get_preceding_excerpts(starts, _LOOKAROUND_CHARACTERS),
            buffer.get_excerpts(ends, ends + _LOOKAROUND_CHARACTERS),
        )
        is_attributed = preceding_text.match_suffix(
            _ATTRIBUTION_BEFORE
        ) | following_text.match_prefix(_ATTRIBUTION_AFTER)
        is_state = matches["value"].str.contains(_STATES).to_numpy()
        is_attributed |= is_state & preceding_text.match_suffix(
            f"{_CAPITALIZED_WORD} (?:is|was) (?:now |also |a |an )?"
        )
        is_attributed &= ~preceding_text.match_suffix(
            _GENERAL_STATEMENT
        ) & ~following_text.match_prefix(_NON_CONDITION_SUFFIX)
        starts = starts - _get_byte_lengths(
            buffer.get_substrings(starts - _LOOKAROUND_CHARACTERS, starts).str.extract(
                _QUALIFIER_PREFIX, 0
            )
        )
        ends = ends + _get_byte_lengths(
            buffer.get_substrings(ends, ends + _LOOKAROUND_CHARACTERS).str.extract(
                f"^{_CONDITION_SUFFIX}", 0
            )
        )
        spans = pl.DataFrame({"start": starts, "end": ends})
        return spans.filter(
            is_attributed | scan.context_index.has_context(self.context, starts, ends)
        )

    def _find_diagnoses(self, scan: ScanInput) -> pl.DataFrame:
        """Return the span after each "diagnosed with", whether or not it is a listed condition."""
        _, ends = get_span_bounds(scan.context_index.get_word_spans(_DIAGNOSIS_PHRASES))
        if not len(ends):
            return pl.DataFrame({"start": ends, "end": ends})
        following_text = scan.buffer.get_substrings(ends, ends + _LOOKAROUND_CHARACTERS)
        starts = ends + _get_byte_lengths(following_text.str.extract(r"^[ \n]+(?:an? )?", 0))
        condition_names = scan.buffer.get_substrings(
            starts, ends + _LOOKAROUND_CHARACTERS
        ).str.extract(f"^{_UNLISTED_CONDITION}", 0)
        lengths = _get_byte_lengths(condition_names.str.replace(_TRAILING_CLAUSE, ""))
        is_general = scan.buffer.get_preceding_excerpts(
            starts, _LOOKAROUND_CHARACTERS
        ).match_suffix(_GENERAL_STATEMENT)
        return pl.DataFrame({"start": starts, "end": starts + lengths}).filter(
            ~is_general, lengths > 0
        )


def _get_byte_lengths(texts: pl.Series) -> Offsets:
    return texts.str.len_bytes().fill_null(0).cast(pl.Int64).to_numpy()


_HEADER_WORDS = (
    *("diagnosis", "condition", "illness", "medical", "health", "disability", "reason"),
    "allergies",
)
CONDITION_DETECTOR = _ConditionDetector(
    kind="HealthCondition",
    code="HEALTH",
    context=ContextWords(
        _HEADER_WORDS,
        r"[A-Za-z]{0,9}[ :\t\x22_][A-Za-z :]{0,14}",
        padding=r"[^\x00]*",
        extra_words=(*_CONDITION_WORDS, *_DIAGNOSIS_PHRASES),
    ),
)
