"""MAPI properties of an Outlook item, independent of msg or pst storage."""

import struct
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime

from reshelve.content import ExtractionError
from reshelve.content.dates import parse_filetime
from reshelve.content.mail.message import (
    Body,
    Mail,
    decode_with_fallback,
    find_codec,
    format_address,
    sanitize_attachment_name,
)

PT_STRING8, PT_UNICODE, PT_BINARY, PT_OBJECT = 0x1E, 0x1F, 0x102, 0x0D
CONTENT_ID, ATTACH_METHOD, MODIFIED, SUBJECT = 0x3712, 0x3705, 0x3008, 0x37
#: Attach methods that reference an external file.
LINK_ATTACH_METHODS = (2, 3, 4, 7)
_CLASS, _TEXT, _RTF, _HTML = 0x1A, 0x1000, 0x1009, 0x1013
_MESSAGE_CODE_PAGE, _INTERNET_CODE_PAGE, _LOCALE = 0x3FFD, 0x3FDE, 0x3FF1
_CONTACT, _NAMED = range(0x3A00, 0x3A70), range(0x8000, 0xFFFF)
_CODE_PAGES = {
    65001: "utf-8",
    20866: "koi8-r",
    21866: "koi8-u",
    51932: "euc-jp",
    51949: "euc-kr",
    54936: "gb18030",
    38598: "iso8859-8",
    **dict.fromkeys((50220, 50221, 50222), "iso2022-jp-ext"),
    **{28590 + part: f"iso8859-{part}" for part in range(1, 16)},
}
# PT_STRING8 values use the Windows code page that matches the internet code page.
_WINDOWS_CODE_PAGES = {
    1250: (28592,),
    1251: (20866, 21866, 28595),
    1253: (28597,),
    1254: (28599,),
    1255: (28598, 38598),
    1256: (28596,),
    932: (50220, 50221, 50222, 51932),
    949: (51949,),
}
_LOCALE_CODE_PAGES = {
    1250: (0x05, 0x0E, 0x15, 0x18, 0x1A, 0x1B, 0x24),
    1251: (0x02, 0x19, 0x22, 0x23),
    1253: (0x08,),
    1254: (0x1F,),
    1255: (0x0D,),
    1256: (0x01, 0x29),
    1257: (0x25, 0x26, 0x27),
    874: (0x1E,),
    932: (0x11,),
    949: (0x12,),
    950: (0x404, 0xC04),
    936: (0x804,),
}
# The initial dictionary of compressed RTF, as fixed by the specification.
_RTF_DICTIONARY = (
    rb"{\rtf1\ansi\mac\deff0\deftab720{\fonttbl;}{\f0\fnil \froman \fswiss \fmodern \fscript "
    rb"\fdecor MS Sans SerifSymbolArialTimes New RomanCourier{\colortbl\red0\green0\blue0"
    b"\r\n"
    rb"\par \pard\plain\f0\fs20\b\i\u\tab\tx"
)


class Properties:
    """Typed access to `values`, which maps a property ID to its type and a loader function."""

    def __init__(
        self, values: Mapping[int, tuple[int, Callable[[], bytes]]], charset: str | None = None
    ) -> None:
        self._values = values
        self.charset = self._detect_string8_charset() or charset

    def _detect_string8_charset(self) -> str | None:
        internet_code_page, locale = (
            self.get_integer(_INTERNET_CODE_PAGE),
            self.get_integer(_LOCALE),
        )
        code_pages = [self.get_integer(_MESSAGE_CODE_PAGE)]
        code_pages += [
            code_page
            for code_page, equivalents in _WINDOWS_CODE_PAGES.items()
            if internet_code_page == code_page or internet_code_page in equivalents
        ]
        code_pages += [
            code_page
            for code_page, ids in _LOCALE_CODE_PAGES.items()
            if locale in ids or locale & 1023 in ids
        ]
        code_pages += [internet_code_page] if internet_code_page != 65001 else []
        return next(filter(None, map(_find_code_page_codec, code_pages)), None)

    def get_bytes(self, key: int) -> bytes:
        return self._values[key][1]() if key in self._values else b""

    def get_integer(self, key: int) -> int:
        return int.from_bytes(self.get_bytes(key)[:4], "little")

    def get_text(self, *keys: int) -> str | None:
        """Return the first non-empty string property among `keys`, or None."""
        for key in keys:
            if (property_type := self._values.get(key, (0,))[0]) in (PT_STRING8, PT_UNICODE):
                charset = "utf-16-le" if property_type == PT_UNICODE else self.charset
                if text := decode_with_fallback(self.get_bytes(key), charset).rstrip("\0"):
                    return text
        return None

    def get_datetime(self, *keys: int) -> datetime | None:
        timestamps = (parse_filetime(int.from_bytes(self.get_bytes(key), "little")) for key in keys)
        return next(filter(None, timestamps), None)

    def get_file_name(self) -> str:
        return sanitize_attachment_name(self.get_text(0x3707, 0x3704, 0x3001))

    def get_subject(self) -> str | None:
        subject = self.get_text(SUBJECT, 0x0E1D, 0x70)
        # In a pst, the subject may start with 0x01 and the length of a prefix such as "RE: ".
        return subject[2:] if subject and subject.startswith("\x01") else subject

    def get_date(self) -> datetime | None:
        return self.get_datetime(0x39, 0x0E06, 0x3007)

    def get_address(self, name_keys: Iterable[int], mailbox_keys: Iterable[int]) -> str:
        name = self.get_text(*name_keys)
        addresses = [mailbox for key in mailbox_keys if (mailbox := self.get_text(key))]
        # Exchange addresses are X.500 paths, used only as a last resort.
        mailbox = next((mailbox for mailbox in addresses if "@" in mailbox), None)
        return format_address(name, mailbox) or next(iter(addresses), "")

    def to_mail(self, recipients: Iterable[Properties]) -> Mail:
        sender = self.get_address((0x0C1A, 0x42), (0x5D01, 0x0C1F, 0x5D02, 0x65))
        mail = Mail(self.get_subject(), sender or None, date=self.get_date())
        for recipient in recipients:
            recipient_list = {2: mail.cc, 3: mail.bcc}.get(
                recipient.get_integer(0x0C15) & 15, mail.to
            )
            recipient_list += filter(
                None, [recipient.get_address((0x3001, 0x5FF6), (0x39FE, 0x3003))]
            )
        if not mail.recipients:
            for recipient_list, key in ((mail.to, 0x0E04), (mail.cc, 0x0E03), (mail.bcc, 0x0E02)):
                recipient_list += filter(
                    None, map(str.strip, (self.get_text(key) or "").split(";"))
                )
        try:
            self._add_bodies(mail.bodies)
        except ExtractionError:
            mail.error_status = "failed"
        if not (self.get_text(_CLASS) or "IPM.Note").lower().startswith(("ipm.note", "report.")):
            keys = sorted(key for key in self._values if key in _CONTACT or key in _NAMED)
            mail.details = list(dict.fromkeys(filter(None, map(self.get_text, keys))))
        return mail

    def _add_bodies(self, bodies: list[Body]) -> None:
        if (text := self.get_text(_TEXT)) and text.strip():
            bodies.append(Body("text", text.encode(), "utf-8"))
        if html := self.get_text(_HTML):
            bodies.append(Body("html", html.encode(), "utf-8"))
        elif data := self.get_bytes(_HTML):
            bodies.append(
                Body("html", data, _find_code_page_codec(self.get_integer(_INTERNET_CODE_PAGE)))
            )
        # Outlook synchronizes the plain body with the RTF, which is slow to decompress.
        if not bodies and (data := self.get_bytes(_RTF)):
            bodies.append(Body("rtf", decompress_rtf(data)))


def _find_code_page_codec(code_page: int) -> str | None:
    return find_codec(_CODE_PAGES.get(code_page, f"cp{code_page}")) if code_page else None


def decompress_rtf(data: bytes) -> bytes:
    if data[8:12] == b"MELA":
        return data[16:]
    if data[8:12] != b"LZFu":
        raise ExtractionError("failed", "the message body is corrupt")
    # Prepending a full window of padding makes every back-reference a simple slice.
    text = bytearray(4096) + _RTF_DICTIONARY
    start, offset, end = len(text), 16, min(len(data), struct.unpack_from("<I", data)[0] + 4)
    while offset < end:
        flags, offset = data[offset], offset + 1
        for bit in (1, 2, 4, 8, 16, 32, 64, 128):
            if not flags & bit:
                text += data[offset : offset + 1]
                offset += 1
                continue
            reference, size = divmod(int.from_bytes(data[offset : offset + 2]), 16)
            offset, size, distance = offset + 2, size + 2, (len(text) - reference) % 4096
            if not distance or offset > end:
                return bytes(text[start:])
            text += (
                text[-distance : size - distance]
                if size < distance
                else (text[-distance:] * size)[:size]
            )
    return bytes(text[start:])
