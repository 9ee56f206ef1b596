"""Digests of each document's content."""

from typing import Annotated, Literal

import polars as pl
from pydantic import BeforeValidator

from reshelve.stage import DocumentStage, Reader
from reshelve.tasks.read_content import DigestReader


def _normalize_algorithm(name: object) -> object:
    return name.lower().replace("-", "") if isinstance(name, str) else name


class Hash(DocumentStage):
    """Adds a field named after the algorithm, and sets `content_hash` from the same read."""

    #: `SHA-256` and the like are accepted too.
    algorithm: Annotated[
        Literal["md5", "sha1", "sha256"], BeforeValidator(_normalize_algorithm)
    ] = "sha256"

    def reader(self, schema: pl.Schema) -> Reader:
        result_schema = {"content_hash": pl.String(), self.algorithm: pl.String()}
        return Reader(
            f"hash {self.algorithm}",
            result_schema,
            DigestReader(("sha256", self.algorithm)),
            run_in_process=True,
        )
