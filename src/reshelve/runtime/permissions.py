"""Converts ownership, modes and ACLs to fields, and computes the mode of each file's copy."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache

import polars as pl

from reshelve.schema import MODE
from reshelve.storage.acls import (
    GROUP,
    MASK,
    OTHER,
    OWNER,
    OWNING_GROUP,
    USER,
    Acl,
    AclEntry,
    RemoteAcl,
    parse_acl_entries,
)
from reshelve.storage.spelling import decode_path

ACL, INHERITED_ACL = "acl", "inheritedAcl"
FIELDS = pl.Schema(
    {
        **dict.fromkeys(("owner", "group", "mode"), pl.String()),
        **dict.fromkeys((ACL, INHERITED_ACL), pl.List(pl.String)),
    }
)
_ACL_FIELDS = ("owner", "group", ACL, INHERITED_ACL)
_TAG_NAMES = {
    OWNER: "user",
    USER: "user",
    OWNING_GROUP: "group",
    GROUP: "group",
    MASK: "mask",
    OTHER: "other",
}


def build_permission_columns(
    frame: pl.DataFrame, acls: Mapping[int, Acl | RemoteAcl]
) -> list[pl.Series]:
    """Return `FIELDS` and `MODE`, from the `owner`, `group`, `mode` and `_private` of `frame`.

    The `mode` field is null unless `_has_mode` is true. `acls` is keyed by row index.
    """
    acl_indices = {acl: value for value, acl in enumerate(set(acls.values()))}
    acl_fields = pl.DataFrame(
        [(*_get_acl_fields(acl), acl.get_common_rights()) for acl in acl_indices]
        + [(None, None, None, None, 0o7)],
        {**{name: FIELDS[name] for name in _ACL_FIELDS}, "least": pl.UInt16},
        orient="row",
    )
    row_acl_index = pl.repeat(len(acl_indices), frame.height, dtype=pl.UInt32, eager=True)
    if acls:
        row_acl_index = row_acl_index.scatter(
            list(acls), [acl_indices[acl] for acl in acls.values()]
        )
    acl_fields, mode = acl_fields[row_acl_index], frame["mode"]
    # A copy has a different group, no ACL, and possibly different parent directories. So, apart
    # from the owner's permissions, it keeps only those that all users had.
    common_bits = mode & (mode // 8) & acl_fields["least"] * ~frame["_private"]
    owner, group = (
        _map_to_names(frame["owner"], _get_user_name),
        _map_to_names(frame["group"], _get_group_name),
    )
    if any(isinstance(acl, RemoteAcl) for acl in acl_indices):
        owner, group = owner.fill_null(acl_fields["owner"]), group.fill_null(acl_fields["group"])
    reported_mode = mode * frame["_has_mode"]
    return [
        ((mode & 0o700) | (common_bits * 0o111)).cast(pl.UInt16).alias(MODE),
        owner,
        group,
        _map_to_names(reported_mode, lambda value: f"{value & 0o7777:04o}" if value else None),
        acl_fields[ACL],
        acl_fields[INHERITED_ACL],
    ]


def _map_to_names(numbers: pl.Series, get_name: Callable[[int], str | None]) -> pl.Series:
    names = {number: get_name(number) for number in numbers.drop_nulls().unique()}
    return numbers.replace_strict(names, default=None, return_dtype=pl.String)


def _get_acl_fields(acl: Acl | RemoteAcl) -> tuple[object, ...]:
    """Return the values of `_ACL_FIELDS` for `acl`."""
    if isinstance(acl, Acl):
        return None, None, *_format_acl(acl)
    return acl.owner, acl.group, list(acl.explicit) or None, list(acl.inherited) or None


def _format_acl(acl: Acl) -> tuple[list[str] | None, list[str] | None]:
    """Return the explicit and the inherited entries of `acl`, in `getfacl` format."""
    parent_defaults = parse_acl_entries(acl.parent_default)
    entries = [
        (_format_entry(entry), inherited) for entry, inherited in acl.iter_effective_entries()
    ]
    entries += [
        ("default:" + _format_entry(entry), entry in parent_defaults)
        for entry in parse_acl_entries(acl.default)
    ]
    explicit, inherited = (
        [text for text, is_inherited in entries if is_inherited == expected]
        for expected in (False, True)
    )
    return explicit or None, inherited or None


def _format_entry(entry: AclEntry) -> str:
    name = {USER: _get_user_name, GROUP: _get_group_name}.get(entry.tag, lambda _: "")(
        entry.qualifier
    )
    rights = "".join(
        letter if entry.rights & bit else "-" for letter, bit in zip("rwx", (4, 2, 1), strict=True)
    )
    return f"{_TAG_NAMES.get(entry.tag, 'unknown')}:{name}:{rights}"


@cache
def _get_user_name(uid: int) -> str:
    if sys.platform != "win32":
        import pwd

        with suppress(KeyError):
            return decode_path(os.fsencode(pwd.getpwuid(uid).pw_name))
    return str(uid)


@cache
def _get_group_name(gid: int) -> str:
    if sys.platform != "win32":
        import grp

        with suppress(KeyError):
            return decode_path(os.fsencode(grp.getgrgid(gid).gr_name))
    return str(gid)
