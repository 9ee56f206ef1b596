"""The built-in stages, imported lazily: `from reshelve_stages import Trivial`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from reshelve_stages.ai_enrich import AiEnrich as AiEnrich
    from reshelve_stages.bad_content import BadContent as BadContent
    from reshelve_stages.convert import JoinArray as JoinArray
    from reshelve_stages.convert import RemoveMappings as RemoveMappings
    from reshelve_stages.convert import ToBoolean as ToBoolean
    from reshelve_stages.convert import ToUtc as ToUtc
    from reshelve_stages.duplicates import Duplicates as Duplicates
    from reshelve_stages.expression import Filter as Filter
    from reshelve_stages.expression import Set as Set
    from reshelve_stages.extract_text import ExtractText as ExtractText
    from reshelve_stages.extract_text import Ocr as Ocr
    from reshelve_stages.hash import Hash as Hash
    from reshelve_stages.http import Http as Http
    from reshelve_stages.lookup import Lookup as Lookup
    from reshelve_stages.name import CleanseName as CleanseName
    from reshelve_stages.name import ExtractName as ExtractName
    from reshelve_stages.name import OverrideName as OverrideName
    from reshelve_stages.near_duplicates.stage import NearDuplicates as NearDuplicates
    from reshelve_stages.obsolete import Obsolete as Obsolete
    from reshelve_stages.path import CleansePath as CleansePath
    from reshelve_stages.path import DatePath as DatePath
    from reshelve_stages.path import OverridePath as OverridePath
    from reshelve_stages.pii import Pii as Pii
    from reshelve_stages.protect import Protect as Protect
    from reshelve_stages.redaction_terms import RedactionTerms as RedactionTerms
    from reshelve_stages.rename_duplicates import RenameDuplicates as RenameDuplicates
    from reshelve_stages.review import Review as Review
    from reshelve_stages.scripts.stages import Javascript as Javascript
    from reshelve_stages.scripts.stages import Lua as Lua
    from reshelve_stages.sql import Sql as Sql
    from reshelve_stages.subfiles import Subfiles as Subfiles
    from reshelve_stages.throttle import Buffer as Buffer
    from reshelve_stages.throttle import Pause as Pause
    from reshelve_stages.trivial import Trivial as Trivial
    from reshelve_stages.two_way_sync import TwoWaySync as TwoWaySync


def __getattr__(name: str) -> object:
    from reshelve import plugins

    for entry_point in plugins.get_entry_points("stage").values():
        if entry_point.module.startswith(f"{__name__}.") and entry_point.attr == name:
            return entry_point.load()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
