"""Redact MIME header fields. A field without terms keeps its original bytes."""

import re
from email.header import Header
from email.utils import encode_rfc2231, getaddresses, quote

from reshelve.content.mail.headers import decode_header_value, parse_header_parameters
from reshelve.content.mail.message import decode_with_fallback
from reshelve.content.mail.transfer_encoding import decode_base64_chunks
from reshelve.redaction import RedactionState, charsets
from reshelve.redaction.escapes import iter_unescaped_views, redact_escaped_text
from reshelve.redaction.offset_map import MappedText
from reshelve.redaction.terms import ASCII_MARK, MARK

FIELD_PATTERN = re.compile(rb"(?:([!-9;-~]+)([ \t]*:[ \t]*))?(.*?(?:\r?\n[ \t].*?)*)(\r?\n|\Z)")
_ADDRESS_FIELDS = re.compile(
    rb"(?:resent-)?(?:from|sender|to|cc|bcc|reply-to)|disposition-notification-to"
)
_STANDARD_FIELDS = re.compile(
    _ADDRESS_FIELDS.pattern
    + rb"|subject|date|received|return-path|message-id|in-reply-to|references"
    rb"|mime-version|content-(?:type|disposition|transfer-encoding|id|location|description|language)"
)
_STANDARD_VALUES = re.compile(
    rb"(?i)\s*(?:1\.0|[78]bit|binary|base64|quoted-printable|(?:x-)?uuencode)\s*"
)
_MIME_KEYWORDS = re.compile(
    r"""(?i)^\s*(?:inline|attachment|[a-z]+/[\w.+-]+)|\bcharset="?[\w-]+|\btype="?[a-z]+/[\w.+-]+"""
    r"|\b(?:(?:file)?name|boundary|format)[*\d]*="
)
_DELIMITERS = re.compile(r"""(\r?\n[ \t]+|["<>@,;:()\\]+)""")
_FOLD = re.compile(r"(\r?\n[ \t]+)")
_BASE64 = re.compile(rb"(?:[A-Za-z0-9+/]{16,}\s*)+[A-Za-z0-9+/]*=*")


def edit_header(header: bytes, state: RedactionState, newline: bytes) -> bytes:
    """Return `header` with terms redacted. Edited fields are folded with `newline`."""

    def edit_field(match: re.Match[bytes]) -> bytes:
        name, colon, value, end = match.groups(b"")
        key = name.lower()
        if not name and match.start() == 0 and value.startswith(b"From "):
            # The mbox separator line.
            colon, value = value[:5], value[5:]
        if not _STANDARD_FIELDS.fullmatch(key):
            name = state.redact_text(name.decode(), ASCII_MARK).encode()
        elif key in (b"mime-version", b"content-transfer-encoding") and _STANDARD_VALUES.fullmatch(
            value
        ):
            return match[0]
        if key in (b"content-type", b"content-disposition"):
            copy = _edit_parameters(value, state)
        else:
            copy = _edit_value(key, value, state)
        if copy != value:
            state.dropped_texts.append(decode_with_fallback(value, None))
            copy = re.sub(rb"\r?\n", newline, copy)
        return name + colon + copy + end

    return FIELD_PATTERN.sub(edit_field, header)


def _edit_value(name: bytes, value: bytes, state: RedactionState) -> bytes:
    text = decode_header_value(re.sub(rb"\r?\n", b"", value))
    if b"=?" in value and text != decode_with_fallback(re.sub(rb"\r?\n", b"", value), None):
        return _edit_encoded_words(name, value, text, state)
    if name.startswith((b"x-", b"autocrypt", b"thread-index")):
        value = _BASE64.sub(lambda match: _redact_base64(match[0], state), value)
    delimiters = _FOLD if name == b"subject" else _DELIMITERS
    encoding = "utf-8" if decode_with_fallback(value, None).encode() == value else "cp1252"
    return charsets.edit_encoded_text(
        value,
        encoding,
        lambda text, *_: redact_escaped_text(text, state, ASCII_MARK, delimiters),
        state,
    )


def _redact_base64(base64_data: bytes, state: RedactionState) -> bytes:
    """Return the ASCII mark if `base64_data` contains a term, else `base64_data`."""
    data = b"".join(decode_base64_chunks(iter([base64_data])))
    return ASCII_MARK.encode() if charsets.record_terms_in_bytes(data, state) else base64_data


def _contains_term(text: str, state: RedactionState) -> bool:
    return any(state.terms.find_spans(view.text) for view in iter_unescaped_views(MappedText(text)))


def _edit_encoded_words(name: bytes, value: bytes, text: str, state: RedactionState) -> bytes:
    """Redact `value`, whose RFC 2047 encoded words decode to `text`, and re-encode it."""
    if not _contains_term(text, state):
        return value
    if _ADDRESS_FIELDS.fullmatch(name):
        pairs = [pair for pair in getaddresses([decode_with_fallback(value, None)]) if any(pair)]
        if pairs and all("@" in mailbox for _, mailbox in pairs):
            state.dropped_texts.append(text)
            return ",\n ".join(_format_redacted_address(*pair, state) for pair in pairs).encode()
    return _encode_words(
        redact_escaped_text(text, state, ASCII_MARK if text.isascii() else MARK)
    ).encode()


def _format_redacted_address(name: str, mailbox: str, state: RedactionState) -> str:
    name = redact_escaped_text(decode_header_value(name.encode()), state, ASCII_MARK)
    mailbox = redact_escaped_text(
        decode_header_value(mailbox.encode()), state, ASCII_MARK, _DELIMITERS
    )
    mailbox = "".join(mailbox.split())
    name = f'"{quote(name)}"' if _is_plain_ascii(name) else _encode_words(name)
    return f"{name} <{mailbox}>".removeprefix('"" ')


def _is_plain_ascii(text: str) -> bool:
    return text.isascii() and text.isprintable() and "=?" not in text


def _encode_words(text: str) -> str:
    """Return `text` as a folded header value, with RFC 2047 encoded words if necessary."""
    text = re.sub(r"[\r\n\v\f\x1c-\x1e\x85\u2028\u2029]", " ", text)
    return Header(text, "ascii" if _is_plain_ascii(text) else "utf-8", maxlinelen=64).encode()


def _edit_parameters(value: bytes, state: RedactionState) -> bytes:
    """Redact the Content-Type or Content-Disposition `value`, preserving MIME keywords."""
    main_value, parameters = parse_header_parameters(value.translate(None, b"\r\n"))
    # The raw value may contain more than the parsed parameters: a comment, or a duplicate name.
    texts = [_MIME_KEYWORDS.sub("|", decode_header_value(value))]
    texts += [text for name, text in parameters.items() if name not in ("charset", "type")]
    if not any(_contains_term(text, state) for text in texts):
        return value
    parts = [
        main_value
        if _MIME_KEYWORDS.fullmatch(main_value)
        else redact_escaped_text(main_value, state, ASCII_MARK)
    ]
    for name, text in parameters.items():
        if name == "boundary":
            if _contains_term(text, state):
                redact_escaped_text(text, state, ASCII_MARK)
                # Each replaced boundary increments the match count, so the new boundaries are
                # unique.
                text = f"=_{state.counts.total():012}_="
        elif not _MIME_KEYWORDS.fullmatch(f"{name}={text}"):
            text = redact_escaped_text(text, state, MARK if name.endswith("name") else ASCII_MARK)
            name = name if _MIME_KEYWORDS.fullmatch(f"{name}=") else state.redact_text(name, "x")
        is_printable_ascii = text.isascii() and text.isprintable()
        parts.append(
            f'{name}="{quote(text)}"'
            if is_printable_ascii
            else f"{name}*={encode_rfc2231(text, 'utf-8')}"
        )
    return ";\n ".join(parts).encode()
