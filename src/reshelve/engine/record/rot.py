"""Flags the files that are redundant, obsolete or trivial (ROT), and not protected."""

import polars as pl

from reshelve.schema import ROW
from reshelve.table import Table

IS_ROT = "isRot"
_FLAGS = ("isDuplicate", "isObsolete", "isTrivial")
_ORIGINAL = "baseParentID"


def add_rot_flag(documents: Table) -> Table:
    """Add `IS_ROT` if a stage set any of `_FLAGS`. The last useful copy is never redundant."""
    schema = documents.schema
    if IS_ROT in schema or all(schema.get(name) != pl.Boolean for name in _FLAGS):
        return documents
    duplicate, is_obsolete, is_trivial, is_protected = (
        pl.col(name).fill_null(False) if schema.get(name) == pl.Boolean else pl.lit(False)
        for name in (*_FLAGS, "isProtected")
    )
    flagged_documents = documents.with_columns(
        _is_disposable=(is_obsolete | is_trivial) & ~is_protected, _is_protected=is_protected
    )
    is_disposable = pl.col("_is_disposable")
    if schema.get(_ORIGINAL) == pl.String and flagged_documents.count(is_disposable & ~duplicate):
        successors = flagged_documents.filter(
            duplicate & ~is_disposable, [ROW, _ORIGINAL, "_is_protected", "outcome", "id"]
        )
        disposable_originals = flagged_documents.filter(is_disposable & ~duplicate, ["id"]).select(
            {_ORIGINAL: "id"}
        )
        successors = successors.with_membership_flag(
            "_is_original_disposable", disposable_originals, [_ORIGINAL]
        ).filter(pl.col("_is_original_disposable"))
        flagged_documents = flagged_documents.with_membership_flag(
            "_is_successor", successors.across([_ORIGINAL], _select_successors), [ROW]
        )
        duplicate &= ~pl.col("_is_successor")
    is_rot = is_disposable | (duplicate & ~is_protected)
    return flagged_documents.with_columns(is_rot.alias(IS_ROT)).drop(
        "_is_disposable", "_is_protected", "_is_successor"
    )


def _select_successors(successors: pl.DataFrame) -> pl.DataFrame:
    """Return the `ROW` of the duplicate that replaces each disposable original."""
    ranked_successors = successors.sort(
        ~pl.col("_is_protected"), pl.col("outcome").is_in(["skipped", "failed"]), "id"
    )
    return ranked_successors.unique(_ORIGINAL, keep="first").select(ROW)
