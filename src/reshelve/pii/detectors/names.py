"""Detects names of people, locations and organizations with a local spaCy model."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import regex

from reshelve.pii.detectors import name_rules
from reshelve.pii.detectors.name_rules import LOCATION, ORGANIZATION, PERSON, Span
from reshelve.pii.detectors.name_words import WordCategory, WordClassifier

if TYPE_CHECKING:
    from spacy.language import Language

DEFAULT_MODEL = "en_core_web_lg"
KINDS_BY_LABEL = {
    **dict.fromkeys(["PERSON", "PER"], PERSON),
    **dict.fromkeys(["GPE", "LOC", "FAC", "LOCATION"], LOCATION),
    **dict.fromkeys(["ORG", "ORGANIZATION"], ORGANIZATION),
}
#: The size of one model input, its overlap with adjacent inputs, and the size of a batch.
WINDOW_CHARACTERS, OVERLAP_CHARACTERS, BATCH_CHARACTERS = 4000, 150, 20_000

#: A line break that only wraps a line of prose.
SOFT_LINE_BREAK = regex.compile(
    r"(?<=[\p{L},])(?= ?\r?\n\p{L}(?![\w-]*[:,]\s))(?<=^[^\t\n]{55,110})"
    r"(?<=(?: \p{Ll}+\b[^\n]*?){4}) ?\r?\n",
    regex.M,
)
#: Separators that a name never spans.
SEGMENT_SEPARATOR = regex.compile(
    r"""[\p{Cc}\p{Cs}\p{Zl}\p{Zp}|<>]+ | [ ]{3,} | [^\w\s]{4,} | (?<=\D)[,;](?=[^\s"”'’]) | ","
    | (?:https?://|www\.)\S+ | (?<![\w.+-])[\w.+-]{1,64}+@[\w.-]+ | [A-Za-z0-9+/=]{40,}
    | \.(?:docx?|xlsx?|pptx?|pdf|txt|csv|msg|eml|rtf|od[tsp]|html?|jpe?g|png|tiff?|zip)\b
    """,
    regex.X,
)


def _read_model_metadata(model: str) -> dict[str, Any]:
    """Return the parsed meta.json of `model`, or an empty dict if there is no such model."""
    try:
        spec = find_spec(model) if model.isidentifier() else None
        directory = Path(spec.origin).parent if spec and spec.origin else Path(model)
        metadata = json.loads((directory / "meta.json").read_bytes())
        data_directory = directory / f"{metadata['lang']}_{metadata['name']}-{metadata['version']}"
        return (
            dict(metadata) if (directory / "config.cfg").exists() or data_directory.is_dir() else {}
        )
    except OSError, ValueError, LookupError, TypeError:
        return {}


def get_model_error(model: str) -> str | None:
    """Return an error message if `model`, a package or directory, is unusable, else None."""
    metadata, suggested_model = _read_model_metadata(model), DEFAULT_MODEL
    if "ner" in metadata.get("pipeline", ()):
        return None
    if metadata:
        error = f'the spaCy model "{model}" has no "ner" component; install an NER model'
    elif regex.fullmatch(r"[a-z]{2,3}_[a-z]+_[a-z]+_(sm|md|lg|trf)", model):
        error, suggested_model = (
            f'the spaCy model "{model}" is not installed; install the model',
            model,
        )
    else:
        error = f'"{model}" is not an installed spaCy model or a model directory; install a model'
    return (
        f"{error} with `python -m spacy download {suggested_model}` "
        f"or `conda install -c conda-forge spacy-model-{suggested_model}`"
    )


def get_model_version(model: str) -> str:
    """Return the name and version of `model`, such as `en_core_web_lg 3.8.0`, or "" if absent."""
    metadata = _read_model_metadata(model)
    return f"{metadata['lang']}_{metadata['name']} {metadata['version']}" if metadata else ""


@cache
def _load_model(model: str) -> tuple[Language, WordClassifier]:
    import spacy

    unused_components = set(_read_model_metadata(model).get("components", ())) - {
        "ner",
        "tok2vec",
        "transformer",
    }
    nlp = spacy.load(model, exclude=unused_components)
    for name, component in nlp.pipeline:
        if name != "ner" and "ner" not in getattr(component, "listening_components", ()):
            nlp.remove_pipe(name)
    return nlp, WordClassifier(nlp.vocab)


def _split_segments(text: str, classifier: WordClassifier) -> dict[str, list[int]]:
    """Map each distinct line or cell of `text` that may contain a name to its start offsets."""
    starts: dict[str, list[int]] = {}
    start = 0
    for separator in SEGMENT_SEPARATOR.finditer(text + "\n"):
        segment = text[start : separator.start()]
        starts.setdefault(segment.strip(), []).append(separator.start() - len(segment.lstrip()))
        start = separator.end()
    return {
        segment: offsets
        for segment, offsets in starts.items()
        if _may_contain_name(segment, classifier)
    }


def _may_contain_name(segment: str, classifier: WordClassifier) -> bool:
    if not classifier.has_ranked_vectors:
        return bool(regex.search(r"\p{L}{2}", segment))
    words = name_rules.WORD.findall(segment)
    has_multiple_capitalized = sum(word[0].isupper() for word in words) > 1
    return any(
        len(word) > 1
        and (
            (has_multiple_capitalized and word[0].isupper())
            or classifier.classify_word(word) is not WordCategory.COMMON
        )
        for word in words
    )


def _iter_windows(segment: str) -> Iterator[tuple[int, int, int]]:
    """Yield the start, end and leading context length of each model input for `segment`."""
    for boundary in range(0, len(segment), WINDOW_CHARACTERS):
        start = max(boundary - OVERLAP_CHARACTERS, 0)
        yield start, boundary + WINDOW_CHARACTERS + OVERLAP_CHARACTERS, boundary - start


def _predict_entities(nlp: Language, segments: list[str]) -> dict[str, list[Span]]:
    """Map each of `segments` to the entity spans that `nlp` predicts in it."""
    batches: list[list[tuple[str, int, int, int]]] = [[]]
    character_count = 0
    for segment in segments:
        for start, end, context_length in _iter_windows(segment):
            if character_count > BATCH_CHARACTERS:
                batches.append([])
                character_count = 0
            batches[-1].append((segment, start, end, context_length))
            character_count += min(end, len(segment)) - start
    predictions: dict[str, list[Span]] = {segment: [] for segment in segments}
    for batch in filter(None, batches):
        # Without a memory zone, spaCy's vocabulary grows with every new word.
        with nlp.memory_zone():
            docs = nlp.pipe(
                [segment[start:end] for segment, start, end, _ in batch], batch_size=2000
            )
            for (segment, start, _, context_length), doc in zip(batch, docs, strict=True):
                predictions[segment] += [
                    (
                        start + entity.start_char,
                        start + entity.end_char,
                        KINDS_BY_LABEL.get(entity.label_, ""),
                    )
                    for entity in doc.ents
                    if context_length <= entity.start_char < context_length + WINDOW_CHARACTERS
                ]
    return predictions


#: The model predicts these as names when they occur alone.
_FALSE_POSITIVE_LABELS = {"Bcc", "Cc", "Fw", "Fwd", "Re", "HR", "IT", "PR", "QA", "R&D"}


def _group_texts(texts: Sequence[str]) -> Iterator[range]:
    """Yield index ranges of `texts` to process together, to amortize the model's call overhead."""
    first_index = character_count = 0
    for index, text in enumerate(texts):
        character_count += len(text)
        if character_count > 5 * BATCH_CHARACTERS or index == len(texts) - 1:
            yield range(first_index, index + 1)
            first_index, character_count = index + 1, 0


def _normalize_text(text: str) -> str:
    """Replace underscores, Unicode spaces and soft line breaks with spaces, preserving offsets."""
    text = regex.sub(r"[_\p{Zs}]", " ", text)
    return SOFT_LINE_BREAK.sub(lambda line_break: " " * len(line_break[0]), text)


def find_names(texts: Sequence[str], model: str) -> Iterator[tuple[int, int, int, str]]:
    """Yield the index in `texts`, start, end and kind of each name, in order."""
    for group in _group_texts(texts):
        nlp, classifier = _load_model(model)
        normalized_texts = [_normalize_text(texts[index]) for index in group]
        segments = [_split_segments(text, classifier) for text in normalized_texts]
        predictions = _predict_entities(
            nlp,
            list(
                {segment: None for starts_by_segment in segments for segment in starts_by_segment}
            ),
        )
        names_by_segment = {
            segment: name_rules.find_names_in_segment(segment, predicted_spans, classifier)
            for segment, predicted_spans in predictions.items()
        }
        for index, text, starts_by_segment in zip(group, normalized_texts, segments, strict=True):
            spans = [
                (offset + start, offset + end, kind)
                for segment, starts in starts_by_segment.items()
                for start, end, kind in names_by_segment[segment]
                for offset in starts
            ]
            for span in name_rules.find_names_in_text(text, spans, classifier):
                if text[span[0] : span[1]] not in _FALSE_POSITIVE_LABELS:
                    yield index, *span
