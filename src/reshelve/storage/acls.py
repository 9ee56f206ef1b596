"""Access control lists: POSIX ACLs from Linux extended attributes, and those of remote servers."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import compress, count, repeat
from typing import NamedTuple

OWNER, USER, OWNING_GROUP, GROUP, MASK, OTHER = 0x1, 0x2, 0x4, 0x8, 0x10, 0x20

_ACCESS_XATTR, _DEFAULT_XATTR = b"system.posix_acl_access", b"system.posix_acl_default"
_ENTRY = struct.Struct("<HHI")
# `os.getxattr` raises for each file without an ACL, which costs more than the system call.
_lgetxattr = ctypes.CDLL(None).lgetxattr if sys.platform == "linux" else None


class AclEntry(NamedTuple):
    tag: int
    #: Read, write and execute, as in a mode.
    rights: int
    qualifier: int


class Acl(NamedTuple):
    """A POSIX ACL. Each field is a raw extended attribute value, or empty."""

    access: bytes
    #: The default ACL of this directory, and that of the parent directory.
    default: bytes
    parent_default: bytes

    def iter_effective_entries(self) -> Iterator[tuple[AclEntry, bool]]:
        """Yield each entry that a mode cannot express, masked, and whether it is inherited.

        An entry is inherited if it equals a default entry of the parent directory.
        """
        entries, parent_defaults = (
            parse_acl_entries(self.access),
            parse_acl_entries(self.parent_default),
        )
        mask = next((entry.rights for entry in entries if entry.tag == MASK), 0o7)
        for entry in entries:
            if entry.tag in (USER, OWNING_GROUP, GROUP):
                yield entry._replace(rights=entry.rights & mask), entry in parent_defaults

    def get_common_rights(self) -> int:
        """Return the permission bits that all effective entries share."""
        rights = 0o7
        for entry, _ in self.iter_effective_entries():
            rights &= entry.rights
        return rights


class RemoteAcl(NamedTuple):
    """A remote item's owner and ACL as names, since the server's IDs mean nothing locally."""

    owner: str | None
    group: str | None
    explicit: tuple[str, ...] = ()
    inherited: tuple[str, ...] = ()

    def get_common_rights(self) -> int:
        """Return 0, since access requires authentication."""
        return 0


@lru_cache(1024)
def parse_acl_entries(xattr_value: bytes) -> Sequence[AclEntry]:
    return [AclEntry(*fields) for fields in _ENTRY.iter_unpack(xattr_value[4:])]


def _read_xattr(path: bytes, name: bytes) -> bytes:
    if sys.platform == "linux":
        with suppress(OSError):
            return os.getxattr(path, name, follow_symlinks=False)
    return b""


def read_acl(path: bytes) -> Acl:
    return Acl(_read_xattr(path, _ACCESS_XATTR), b"", b"")


def read_acls(
    directory: bytes, names: Sequence[bytes], subdirectory_indexes: Iterable[int]
) -> dict[int, Acl]:
    """Return the ACLs of the entries of `directory` that have one, by index in `names`."""
    if _lgetxattr is None:
        return {}
    paths = list(map(directory.__add__, names))
    sizes = list(map(_lgetxattr, paths, repeat(_ACCESS_XATTR), repeat(None), repeat(0)))
    indexes_with_acl = (
        set(compress(count(), map((0).__lt__, sizes))) if max(sizes, default=0) > 0 else set()
    )
    defaults = {
        index: default_acl
        for index in subdirectory_indexes
        if (default_acl := _read_xattr(paths[index], _DEFAULT_XATTR))
    }
    parent_default = _read_xattr(directory, _DEFAULT_XATTR) if indexes_with_acl or defaults else b""
    return {
        index: Acl(
            _read_xattr(paths[index], _ACCESS_XATTR), defaults.get(index, b""), parent_default
        )
        for index in indexes_with_acl | defaults.keys()
    }
