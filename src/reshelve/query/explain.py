"""Lookup of one document's outcome and reason in every run."""

import os
import unicodedata
from contextlib import suppress

import polars as pl

from reshelve import plugins
from reshelve.query.session import Session
from reshelve.query.views import read_sql_resource
from reshelve.storage.spelling import decode_path, location_of
from reshelve.storage.urls import Url


def explain_document(session: Session, path: str) -> pl.DataFrame:
    """Return the rows for `path`, or else those of an ancestor link or unreadable directory."""
    variants = _build_path_variants(session, path)
    matches = _query_rows(session, variants)
    if matches.height:
        return matches
    ancestors = {
        variant[:index]
        for variant in variants
        for index, character in enumerate(variant)
        if character == "/" and index
    }
    ancestor_rows = _query_rows(session, ancestors) if ancestors else matches
    return ancestor_rows.filter(pl.col("stage") == "crawl")


def _query_rows(session: Session, paths: set[str]) -> pl.DataFrame:
    folded_paths = {unicodedata.normalize("NFC", path).lower() for path in paths}
    rows = session.sql(
        read_sql_resource("explain"), {"paths": sorted(paths), "folded": sorted(folded_paths)}
    )
    # A separate query, so that the `fields` map is built for these rows only.
    flags = session.sql(read_sql_resource("flags"), {"ids": ["", *rows["id"].unique()]})
    return rows.join(flags, on=["run_id", "id"], how="left", maintain_order="left")


def _build_path_variants(session: Session, path: str) -> set[str]:
    """Return the forms in which the history may have stored the user-supplied `path`."""
    decoded_path = decode_path(os.fsencode(path))
    variants = {decoded_path}
    with suppress(ValueError):
        variants.add(Url.parse(path).location[:-1])
    for text in (decoded_path, decoded_path.strip().strip('"').replace("\\", "/")):
        directory, name = os.path.split(os.path.expanduser(text.rstrip("/")))
        variants |= {text.removeprefix("./").strip("/"), location_of(directory or ".") + name}
    for job in session.store.list_jobs():
        if job.output and job.connectors["output"]["type"] in plugins.get_entry_points("output"):
            owner = plugins.build_plugin("output", job.connectors["output"]).owner_of(
                pl.col("path")
            )
            variants.update(pl.DataFrame({"path": list(variants)}).select(owner).to_series())
            variants |= {variant.removeprefix(job.output) for variant in variants}
    return variants
