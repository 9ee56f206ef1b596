"""Sanitizes names and makes them unique within their directory."""

from collections.abc import Sequence
from dataclasses import dataclass

import polars as pl

#: Matches any character except the Latin, Cyrillic and Chinese ones that have a single encoding and
#: a one-to-one case mapping.
_NEEDS_FULL_FOLDING = r"[^\x00-\x7f\xc0-\xde\xe0-\xff\x{400}-\x{45f}\x{4e00}-\x{9fff}]"
_MAX_EXTENSION_LENGTH = 16
_EXTENSION_PATTERN = rf"(?s)^(.+?)(\.[^. ]{{1,{_MAX_EXTENSION_LENGTH}}})?$"


@dataclass(frozen=True)
class NameRule:
    """The constraints on names in an output."""

    #: Regexes and their replacements, which together make any name valid.
    repairs: Sequence[tuple[str, str]]
    #: The maximum name length, in bytes of `encoding`.
    limit: int
    encoding: str


def fold_name(name: pl.Expr) -> pl.Expr:
    """Return a comparison key for `name` that ignores case and Unicode normalization."""
    return name.str.normalize("NFC").str.to_uppercase().str.to_lowercase().str.normalize("NFC")


def fold_names(names: pl.Series) -> pl.Series:
    """Apply `fold_name` to `names`, with a fast path where lowercasing is equivalent."""
    keys = names.str.to_lowercase()
    complex_indexes = names.str.contains(_NEEDS_FULL_FOLDING).arg_true()
    return (
        keys.scatter(
            complex_indexes, pl.select(fold_name(pl.lit(names[complex_indexes]))).to_series()
        )
        if len(complex_indexes)
        else keys
    )


def get_utf16_length(text: pl.Expr) -> pl.Expr:
    """Return the length of `text` in UTF-16 code units, as Java and Windows count it."""
    return text.str.len_chars() + text.str.count_matches(r"[\x{10000}-\x{10ffff}]")


def sanitize_names(names: pl.Series, rule: NameRule) -> pl.Series:
    """Return `names` with `rule.repairs` applied, truncated to `rule.limit`."""
    invalid_indexes = names.str.contains(
        "|".join(f"(?:{pattern})" for pattern, _ in rule.repairs)
    ).arg_true()
    if len(invalid_indexes):
        sanitized_names = names[invalid_indexes]
        for pattern, replacement in rule.repairs:
            sanitized_names = sanitized_names.str.replace_all(pattern, replacement)
        names = names.clone().scatter(invalid_indexes, sanitized_names)
    return _truncate_names(names, pl.repeat("", len(names), eager=True), rule)


def _add_number_suffixes(
    names: pl.Series, numbers: pl.Series, is_directory: pl.Series, rule: NameRule
) -> pl.Series:
    suffixes = " (" + numbers.cast(pl.String) + ")"
    parts = names.str.extract_groups(_EXTENSION_PATTERN).struct.unnest()
    suffixed_names = parts.select(
        pl.when(is_directory)
        .then(pl.lit(names) + pl.lit(suffixes))
        .otherwise(pl.col("1") + pl.lit(suffixes) + pl.col("2").fill_null(""))
    )
    return _truncate_names(suffixed_names.to_series(), suffixes, rule)


def _truncate_names(names: pl.Series, suffixes: pl.Series, rule: NameRule) -> pl.Series:
    """Truncate `names` to `rule.limit`, marked with a tilde; keep the suffix and extension."""

    def truncate_name(name: str, suffix: str) -> str:
        if len(name.encode(rule.encoding)) <= rule.limit:
            return name
        extension = name[name.rfind(".") :] if "." in name[-_MAX_EXTENSION_LENGTH - 1 :] else ""
        end = "~" + (name[name.rfind(suffix) :] if suffix else extension)
        max_stem_bytes = rule.limit - len(end.encode(rule.encoding))
        return name.encode(rule.encoding)[:max_stem_bytes].decode(rule.encoding, "ignore") + end

    long_indexes = (names.str.len_bytes() > rule.limit // len(" ".encode(rule.encoding))).arg_true()
    if not len(long_indexes):
        return names
    return names.clone().scatter(
        long_indexes,
        list(map(truncate_name, names[long_indexes], suffixes[long_indexes], strict=True)),
    )


def assign_unique_names(
    requested: pl.DataFrame, reserved: pl.DataFrame, rule: NameRule
) -> pl.Series:
    """Return a name for each `requested` row that is unique in its `path` and not `reserved`.

    `requested` has `path`, `name`, `is_folder` and `tie`. In a collision the lowest `tie` keeps the
    name, and the others get the lowest free numbers in `tie` order. So after an interrupted run,
    the undelivered rows get the same names as in an uninterrupted one.
    """
    key_columns = ["path", "key"]
    names = requested["name"].clone()
    keyed_rows = requested.with_row_index("at").with_columns(key=fold_names(names))
    reserved = reserved.select("path", key=fold_names(reserved["name"]))
    # Compare hashes first, so that only the few possible collisions are compared exactly.
    hashes = pl.concat([keyed_rows.select(key_columns).hash_rows(), reserved.hash_rows()])
    collisions = keyed_rows.filter(hashes.is_duplicated()[: keyed_rows.height]).sort("tie")
    if collisions.is_empty():
        return names
    resolved_rows = collisions.unique(key_columns, keep="first").join(
        reserved, on=key_columns, how="anti"
    )
    pending_rows = collisions.join(resolved_rows, on="at", how="anti", maintain_order="left")
    reserved = pl.concat([reserved, keyed_rows.select(key_columns)]).filter(
        pl.col("path").is_in(pending_rows["path"].implode())
    )
    extra_count = 1
    while pending_rows.height:
        assigned_rows = _assign_numbered_names(pending_rows, reserved, extra_count, rule)
        names.scatter(assigned_rows["at"], assigned_rows["name"])
        reserved = pl.concat([reserved, assigned_rows.select(key_columns)])
        pending_rows = pending_rows.join(assigned_rows, on="at", how="anti", maintain_order="left")
        extra_count *= 8
    return names


def _assign_numbered_names(
    pending: pl.DataFrame, reserved: pl.DataFrame, extra_count: int, rule: NameRule
) -> pl.DataFrame:
    """Assign numbered names to `pending` rows, trying `extra_count` more numbers than rows.

    Rows for which no number was free are omitted from the result.
    """
    group_columns = ["path", "key", "is_folder"]
    index = pl.int_range(pl.len()).over(group_columns)
    candidates = (
        pending.group_by(group_columns, maintain_order=True)
        .agg(pl.col("name").first(), count=pl.len())
        .with_columns(number=pl.int_ranges(2, pl.col("count") + 2 + extra_count))
        .explode("number")
    )
    candidate_names = _add_number_suffixes(
        candidates["name"], candidates["number"], candidates["is_folder"], rule
    )
    candidates = (
        candidates.select(
            *group_columns, "number", offered=candidate_names, new=fold_names(candidate_names)
        )
        .join(
            reserved,
            left_on=["path", "new"],
            right_on=["path", "key"],
            how="anti",
            maintain_order="left",
        )
        .unique(["path", "new"], keep="first", maintain_order=True)
        .with_columns(place=index)
    )
    assigned = pending.with_columns(place=index).join(candidates, on=[*group_columns, "place"])
    own_names = _add_number_suffixes(
        assigned["name"], assigned["number"], assigned["is_folder"], rule
    )
    # Each row keeps its own case and normalization, unless truncation then changes its key.
    name = pl.when(fold_names(own_names) == assigned["new"]).then(own_names).otherwise("offered")
    return assigned.select("at", "path", key="new", name=name)
