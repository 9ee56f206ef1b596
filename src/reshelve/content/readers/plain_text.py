"""Text and CSV, in any encoding and of any size."""

from reshelve.content.charset_detection import iter_decoded_chunks
from reshelve.content.encoded_files import find_encoded_files
from reshelve.content.readers import ExtractionState, inline_files


def read_plain_text(state: ExtractionState) -> None:
    has_encoded_files, tail = False, ""
    for text in iter_decoded_chunks(state.file):
        state.write_text(text)
        has_encoded_files = has_encoded_files or any(
            find_encoded_files(tail := tail[-inline_files.OVERLAP_CHARS :] + text)
        )
    state.write_text("\n")
    # Use a second pass, since a chunk boundary may fall inside a word.
    if has_encoded_files:
        inline_files.read_inline_files(state)
