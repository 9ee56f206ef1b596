"""Plain copies, with no sidecars."""

import sys
from collections.abc import Collection, Mapping
from functools import cached_property

import polars as pl

from reshelve.connector import Layout, NameRule, Sidecars
from reshelve.errors import Refused
from reshelve.schema import IS_METADATA_ONLY, IS_VERSION, NO_CONTENT, NTH
from reshelve_connectors.bfs.profiles import PROFILES
from reshelve_connectors.local_output import LocalOutput

#: A sidecar suffix that no file name can contain.
_NO_SIDECAR = "/"
_POSIX_NAME_RULE = NameRule([(r"[/\x00]", "_"), (r"^\.{0,2}$", "_")], 255, "utf-8")


class PlainOutput(LocalOutput):
    """Files and directories only, with no metadata. Versions end with `.v1`, `.v2` and so on."""

    @cached_property
    def layout(self) -> Layout:
        is_strict = sys.platform == "win32" or "://" in self.location()
        strict_rule = NameRule(PROFILES["alfresco"].build_title_rule().repairs, 255, "utf-8")
        name_rule = strict_rule if is_strict else _POSIX_NAME_RULE
        return Layout(name_rule, name_rule, _NO_SIDECAR, 10**9, content_only=True)

    def version_suffix(self) -> pl.Expr:
        return pl.when(IS_VERSION).then(".v" + pl.col(NTH).cast(pl.String))

    def sidecars(
        self, schema: pl.Schema, mapped: Mapping[str, str], carried: Collection[str]
    ) -> Sidecars:
        if NO_CONTENT in schema:
            raise Refused("remove_content: the output would write no files; remove the stage")
        return Sidecars(
            inputs=["kind"],
            signature="",
            fault=pl.when(IS_METADATA_ONLY).then(
                pl.lit("the output does not support metadata-only items")
            ),
            render=lambda frame: pl.repeat(None, frame.height, dtype=pl.Binary, eager=True),
            warnings=["the output has no sidecars, so mapped and source metadata is not written"]
            if mapped or carried
            else [],
        )
