"""The NT statuses that matter here: [MS-ERREF] 2.3.1."""

import errno

from reshelve.storage.remote.client import ConnectionLostError, build_os_error

PENDING = 0x103
NO_MORE_FILES, NO_SUCH_FILE, END_OF_FILE = 0x80000006, 0xC000000F, 0xC0000011
DENIED, BAD_SHARE, INTERNAL_ERROR = 0xC0000022, 0xC00000CC, 0xC00000E5
#: Not implemented, no such request, not supported, no security on the object.
UNSUPPORTED = (0xC0000002, 0xC0000010, 0xC00000BB, 0xC00000D7)

LOGIN_FAULTS = {
    **dict.fromkeys((0xC0000064, 0xC000006A, 0xC000006D), "the user or the password is wrong"),
    **dict.fromkeys((0xC000006E, 0xC000006F, 0xC0000070), "the account may not log in now or here"),
    **dict.fromkeys((0xC0000071, 0xC0000224), "the password has expired"),
    **dict.fromkeys((0xC0000072, 0xC0000193, 0xC000015B), "the account is disabled"),
    0xC0000234: "the account is locked",
}
_ERRORS: dict[int, tuple[int, str | None]] = {
    **dict.fromkeys((NO_SUCH_FILE, 0xC0000034, 0xC000003A), (errno.ENOENT, None)),
    **dict.fromkeys((DENIED, 0xC0000061, 0xC0000121), (errno.EACCES, None)),
    **dict.fromkeys((0xC0000043, 0xC0000054), (errno.EBUSY, "another program has it locked")),
    **dict.fromkeys((0x8000002D, 0xC0000257), (errno.ELOOP, "it is a link, or behind one")),
    **dict.fromkeys((0xC0000033, 0xC000003B), (errno.EINVAL, "the share allows no such name")),
    0xC0000035: (errno.EEXIST, None),
    0xC0000044: (errno.EDQUOT, None),
    0xC0000056: (errno.EBUSY, "it is being deleted"),
    0xC000007F: (errno.ENOSPC, None),
    0xC00000A2: (errno.EROFS, None),
    0xC00000BA: (errno.EISDIR, None),
    0xC0000101: (errno.ENOTEMPTY, None),
    0xC0000103: (errno.ENOTDIR, None),
    0xC0000106: (errno.ENAMETOOLONG, None),
    0xC0000267: (errno.ENODATA, "it is offline"),
    0xC0000906: (errno.EACCES, "the server's virus scanner withholds it"),
}
#: The session or the share has gone, or the server is short of something.
_PASSING = {0xC000009A, 0xC00000B5, 0xC00000C9, 0xC0000203, 0xC0000205, 0xC000035C, 0xC0000467}


def error_for(status: int) -> Exception:
    if status in _PASSING:
        return ConnectionLostError(f"status {status:#x}")
    return build_os_error(*_ERRORS.get(status, (errno.EPROTO, f"the server answers {status:#x}")))
