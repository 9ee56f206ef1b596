"""Delete terms from text that is stored in chunks, which can be concatenated in several ways."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import accumulate

from reshelve.redaction import RedactionState
from reshelve.redaction.office import escapes
from reshelve.redaction.terms import MARK

#: How many characters on each side of a term may belong to the same word.
_CONTEXT_CHARACTERS = 20


class TextChunk:
    __slots__ = ("deletions", "text")

    def __init__(self, text: str) -> None:
        self.text = text
        #: `(start, end, is_marked)`. The continuation of a split word gets no mark.
        self.deletions: tuple[tuple[int, int, bool], ...] = ()

    def apply_deletions(self, mark: str = MARK) -> str:
        """Return `text` without the deleted ranges, with `mark` for each marked one."""
        parts: list[str] = []
        offset = 0
        for start, end, is_marked in sorted(
            self.deletions, key=lambda deletion: (deletion[0], not deletion[2])
        ):
            if start >= offset:
                parts += self.text[offset:start], mark if is_marked else ""
            offset = max(offset, end)
        return "".join([*parts, self.text[offset:]])


#: The `str` items are separators, and are never edited.
ChunkSequence = Sequence[TextChunk | str]


def mark_deletions(sequences: Iterable[ChunkSequence], state: RedactionState) -> None:
    """Add the ranges of the terms in each of `sequences` to the `deletions` of its chunks."""
    for sequence in sequences:
        texts = [item if isinstance(item, str) else item.text for item in sequence]
        spans = escapes.find_escaped_spans(state.terms, full_text := "".join(texts))
        starts = [0, *accumulate(map(len, texts))] if spans else []
        # Spans of one sequence do not overlap, so only earlier sequences' deletions can cover them.
        new_deletions: defaultdict[TextChunk, list[tuple[int, int, bool]]] = defaultdict(list)
        get_deletion_index = cache(_index_deletions)
        for start, end, code in spans:
            needs_mark, is_new = True, False
            for index in range(bisect_right(starts, start) - 1, bisect_right(starts, end - 1)):
                item = sequence[index]
                if isinstance(item, str):
                    needs_mark |= item == "\n"
                elif item.text:
                    local_start, local_end = (
                        max(start - starts[index], 0),
                        min(end - starts[index], len(item.text)),
                    )
                    deletion_starts, max_ends = get_deletion_index(item)
                    if max_ends[bisect_right(deletion_starts, local_start)] < local_end:
                        new_deletions[item].append((local_start, local_end, needs_mark))
                        is_new = True
                    needs_mark = False
            if is_new:
                state.counts[code] += 1
                # In another sequence, or while still escaped, its fragments count as non-term
                # words.
                state.dropped_texts.append(
                    full_text[max(start - _CONTEXT_CHARACTERS, 0) : end + _CONTEXT_CHARACTERS]
                )
        for chunk, deletions in new_deletions.items():
            chunk.deletions += tuple(deletions)


def _index_deletions(chunk: TextChunk) -> tuple[list[int], list[int]]:
    """Return the sorted deletion starts of `chunk`, and the maximum end offset before each."""
    deletions = sorted(chunk.deletions)
    return [deletion[0] for deletion in deletions], [
        *accumulate((deletion[1] for deletion in deletions), max, initial=0)
    ]


def interleave_separator(chunks: Iterable[TextChunk], separator: str = "\n") -> ChunkSequence:
    """Return `chunks` with `separator` after each one."""
    return [item for chunk in chunks for item in (chunk, separator)]
