"""Reader for mail messages: headers, bodies and attachments."""

import io
import re
from urllib.parse import unquote

from reshelve.content import type_detection
from reshelve.content.charset_detection import iter_decoded_chunks
from reshelve.content.mail.message import Body
from reshelve.content.mail.mime import read_eml
from reshelve.content.mail.msg import read_msg
from reshelve.content.readers import DAMAGED_REASON, ExtractionState, markup, rtf
from reshelve.content.readers.inline_files import InlineFileScanner

_WORD = re.compile(r"\w+")
_CONTENT_ID_REFERENCE = re.compile(r"""cid:([^"'\s>)]+)""")


def read_mail(state: ExtractionState) -> None:
    result = state.result
    mail = (read_msg if result.media_type == type_detection.MSG else read_eml)(state.file)
    result.title = result.subject = mail.subject
    result.author = result.sender = mail.sender
    result.recipients, result.created = mail.recipients, mail.date
    state.write_line(mail.subject)
    for name, addresses in (
        ("From", [mail.sender]),
        ("To", mail.to),
        ("Cc", mail.cc),
        ("Bcc", mail.bcc),
    ):
        if any(addresses):
            state.write_line(f"{name}: {', '.join(filter(None, addresses))}")
    state.write_line("\n".join(mail.details))
    words_by_group: dict[int, set[str]] = {}
    references: set[str] = set()
    for body in sorted(mail.bodies, key=lambda body: (body.group, body.kind != "html")):
        with state.capture_errors():
            _read_body(state, body, words_by_group.setdefault(body.group, set()), references)
    if mail.error_status:
        is_encrypted = mail.error_status == "encrypted"
        state.record_error(
            mail.error_status, "the message is encrypted" if is_encrypted else DAMAGED_REASON
        )
    # Members are identified by name, so an inline image with an attachment's name counts as an
    # attachment.
    attachment_names = {
        name for name, key in mail.attachments if not _is_referenced(name, key, references)
    }
    inline_names = {name for name, _ in mail.attachments} - attachment_names
    state.is_inline_image = lambda name: (
        name in inline_names or result.media_type == type_detection.MHTML
    )
    state.extract_members()


def _is_referenced(name: str, content_id: str, references: set[str]) -> bool:
    key = content_id.strip("<> ") or name
    return bool(key) and key in references


def _read_body(
    state: ExtractionState, body: Body, seen_words: set[str], references: set[str]
) -> None:
    if body.kind == "rtf":
        rtf.write_rtf_text(state, body.data)
    elif body.kind == "html":
        source = body.text if body.charset else markup.decode_html(io.BytesIO(body.data))
        page = markup.parse_html(state, source)
        references.update(
            map(unquote, _CONTENT_ID_REFERENCE.findall(source)), page.labels.splitlines()
        )
        seen_words.update(_WORD.findall(page.text + "\n" + page.labels))
        state.write_line(page.text)
        state.write_label(page.labels)
    else:
        text = source = (
            body.text if body.charset else "".join(iter_decoded_chunks(io.BytesIO(body.data)))
        )
        # The plain body should match the HTML but may differ, so keep its lines with unseen words.
        if seen_words:
            lines = text.splitlines()
            text = "\n".join(
                line for line in lines if not seen_words.issuperset(_WORD.findall(line))
            )
        state.write_line(text)
        InlineFileScanner(state).feed(source, is_last=True)
