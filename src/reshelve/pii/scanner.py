"""Runs the selected detectors over many texts at once."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version

import numpy as np
import polars as pl

from reshelve.pii import registry
from reshelve.pii.detector import SPAN_SCHEMA, ScanInput
from reshelve.pii.detectors import names, user_patterns
from reshelve.pii.text_buffer import TEXT_TERMINATOR

#: Part of the cache key of findings. Increment it whenever a detector changes.
VERSION = 3
#: The characters in one text buffer: enough to amortize the fixed cost of each step.
BUFFER_CHARACTERS = 4_000_000
#: The `kind` of a row that reports that a user's pattern timed out on its text.
TIMEOUT_KIND = ""

_KIND_SPAN_SCHEMA = pl.Schema({**SPAN_SCHEMA, "kind": pl.String()})
_NAME_SCORE = 0.5
_FORMATTING = r"[\s().\-\u2010-\u2015]"


@dataclass(frozen=True)
class Scanner:
    kinds: Sequence[str]
    threshold: float = 0.4
    #: Values that are not reported. `*` matches any characters.
    allow: Sequence[str] = ()
    #: Additional kinds, each paired with a Java regex.
    patterns: Sequence[Sequence[str]] = ()
    #: The spaCy model for the kinds that are named entities.
    model: str = names.DEFAULT_MODEL

    @property
    def all_kinds(self) -> list[str]:
        return list(dict.fromkeys([*self.kinds, *(kind for kind, _ in self.patterns)]))

    @property
    def finds_names(self) -> bool:
        return not registry.NAMED_ENTITY_CODES.keys().isdisjoint(self.kinds)

    def compute_cache_key(self) -> str:
        """Return a hash of the options and versions that determine the findings."""
        library_versions = [
            version(name) for name in ("presidio-analyzer", "phonenumbers", "tldextract")
        ]
        model = self.finds_names and names.get_model_version(self.model)
        return hashlib.sha256(repr((self, VERSION, library_versions, model)).encode()).hexdigest()

    def find_spans(
        self,
        texts: Sequence[str],
        label: str = "",
        include_values: bool = False,
        has_paths: bool = False,
    ) -> pl.DataFrame:
        """Return the findings in `texts`, which must not contain NUL.

        The columns are `text_index` (into `texts`), `start`, `end`, `score`, `kind` and, with
        `include_values`, `value`. `label` is scanned as a prefix of each text.
        """
        lengths = (
            np.fromiter(map(len, texts), np.int64, len(texts)) + len(label) + len(TEXT_TERMINATOR)
        )
        text_offsets = lengths.cumsum() - lengths + len(label)
        span_frames = [
            self._run_detectors(label + (TEXT_TERMINATOR + label).join(texts), has_paths)
        ]
        if self.finds_names:
            rows = [
                (
                    text_offsets[text_index] + start,
                    text_offsets[text_index] + end,
                    _NAME_SCORE,
                    kind,
                )
                for text_index, start, end, kind in names.find_names(texts, self.model)
                if kind in self.kinds
            ]
            span_frames.append(pl.DataFrame(rows, _KIND_SPAN_SCHEMA, orient="row"))
        for kind, regex in self.patterns:
            matches, timed_out_indices = user_patterns.find_matches(
                regex, pl.Series(texts, dtype=pl.String)
            )
            shift = pl.Series(text_offsets[matches["text_index"].to_numpy()])
            span_frames.append(
                matches.select(pl.col("start", "end") + shift, score=1.0, kind=pl.lit(kind))
            )
            span_frames.append(
                pl.DataFrame(
                    [(text_offsets[index],) * 2 + (0, TIMEOUT_KIND) for index in timed_out_indices],
                    _KIND_SPAN_SCHEMA,
                    orient="row",
                )
            )
        spans = self._drop_nested_spans(pl.concat(span_frames))
        text_index = (text_offsets - len(label)).searchsorted(
            spans["start"].to_numpy(), "right"
        ) - 1
        spans = spans.with_columns(
            pl.col("start", "end") - pl.Series(text_offsets[text_index]), text_index=text_index
        )
        spans = spans.filter(pl.col("start") >= 0)
        if include_values or self.allow:
            bounds = zip(
                *(spans[name].to_list() for name in ("text_index", "start", "end")), strict=True
            )
            spans = spans.with_columns(
                value=pl.Series(
                    [texts[index][span_start:span_end] for index, span_start, span_end in bounds],
                    dtype=pl.String,
                )
            )
        return spans.filter(~self._is_allowed(spans["value"])) if self.allow else spans

    def _run_detectors(self, text: str, has_paths: bool) -> pl.DataFrame:
        detectors = [
            detector for detector in registry.get_detectors() if detector.kind in self.kinds
        ]
        scan = ScanInput(
            text, [detector.context for detector in detectors], self.threshold, has_paths
        )
        span_frames = [(detector.kind, detector.find_spans(scan)) for detector in detectors]
        labeled_frames = (
            spans.with_columns(kind=pl.lit(kind)) for kind, spans in span_frames if spans.height
        )
        return pl.concat([_KIND_SPAN_SCHEMA.to_frame(), *labeled_frames]).filter(
            pl.col("score") >= self.threshold
        )

    def _drop_nested_spans(self, spans: pl.DataFrame) -> pl.DataFrame:
        """Drop the `spans` that are contained in another.

        An impersonal span, such as a link, never displaces a personal one. User-defined kinds
        neither displace nor are displaced.
        """
        spans = spans.sort("start", -pl.col("end"), -pl.col("score"), maintain_order=True)
        kind, end = pl.col("kind"), pl.col("end")
        is_exempt = kind.is_in(
            [
                TIMEOUT_KIND,
                *(
                    pattern_kind
                    for pattern_kind, _ in self.patterns
                    if pattern_kind not in self.kinds
                ),
            ]
        )
        is_impersonal = kind.is_in(registry.IMPERSONAL_KINDS)

        def is_contained_in(outer_mask: pl.Expr) -> pl.Expr:
            return end <= pl.when(outer_mask).then(end).otherwise(-1).cum_max().shift(fill_value=-1)

        is_nested = is_contained_in(~is_exempt & ~is_impersonal) | (
            is_impersonal & is_contained_in(~is_exempt)
        )
        return spans.filter(is_exempt | ~is_nested)

    def _is_allowed(self, values: pl.Series) -> pl.Series:
        entries, values = (
            texts.str.to_lowercase().str.replace_all(_FORMATTING, "")
            for texts in (pl.Series(self.allow), values)
        )
        is_allowed = values.is_in(entries.implode())
        if wildcard_entries := entries.filter(entries.str.contains("*", literal=True)).to_list():
            alternatives = (
                ".*".join(map(pl.escape_regex, entry.split("*"))) for entry in wildcard_entries
            )
            is_allowed |= values.str.contains(f"^(?:{'|'.join(alternatives)})$")
        return is_allowed & (values != "")

    def mask_texts(self, texts: Sequence[str]) -> list[str]:
        """Return `texts` with each character of personal data replaced by a bullet."""
        masked_texts = [re.sub(TEXT_TERMINATOR, " ", text) for text in texts]
        spans = self.find_spans(masked_texts, has_paths=True).filter(
            ~pl.col("kind").is_in(registry.IMPERSONAL_KINDS)
        )
        for text_index, start, end, kind in spans["text_index", "start", "end", "kind"].iter_rows():
            if kind == TIMEOUT_KIND:
                end = len(masked_texts[text_index])
            masked_texts[text_index] = (
                masked_texts[text_index][:start]
                + "•" * (end - start)
                + masked_texts[text_index][end:]
            )
        return masked_texts
