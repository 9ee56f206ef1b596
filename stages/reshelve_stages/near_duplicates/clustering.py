"""Clusters signatures into groups in which each member is similar to the group's leader.

Signatures are split into bands, and only those with an identical band are compared. Each is
compared with at most two others per band, so the cost is linear even if all texts are similar.
"""

import math
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from reshelve_stages.near_duplicates.minhash import SIGNATURE_LENGTH

_BATCH_SIZE = 512
_NO_RANK = -1
#: The probability that a byte of two unrelated signatures is equal.
_RANDOM_MATCH_PROBABILITY = 1 / 256
#: The minimum probability that two texts at the threshold share a band.
_MIN_RECALL = 0.99


def assign_leaders(
    ranked_frames: Iterable[pl.DataFrame],
    signature_count: int,
    threshold: float,
    spill_directory: str | None,
) -> pl.DataFrame:
    """Return the `leader` of each rank and its `similarity` to that leader, in rank order.

    `ranked_frames` has a `signature` for each `rank` below `signature_count`. Each rank joins the
    most similar earlier leader that reaches `threshold`, or else becomes a leader.
    """
    rows_per_band = max(
        row_count
        for row_count in range(1, 9)
        if 1 - (1 - threshold**row_count) ** (SIGNATURE_LENGTH // row_count) >= _MIN_RECALL
    )
    band_count = SIGNATURE_LENGTH // rows_per_band
    min_equal_bytes = math.ceil(
        SIGNATURE_LENGTH * (threshold + (1 - threshold) * _RANDOM_MATCH_PROBABILITY)
    )
    leader_ranks, leader_equal_bytes = (
        np.arange(signature_count, dtype=np.int32),
        np.full(signature_count, SIGNATURE_LENGTH, np.int16),
    )
    with (
        _create_memmap(
            (signature_count, SIGNATURE_LENGTH), np.uint8, spill_directory
        ) as signatures,
        _create_memmap((band_count, signature_count), np.uint64, spill_directory) as band_keys,
    ):
        for frame in ranked_frames:
            for batch in frame.iter_slices(_BATCH_SIZE * 64):
                block = batch["signature"].bin.reinterpret(
                    dtype=pl.Array(pl.UInt8, SIGNATURE_LENGTH)
                )
                ranks, values = batch["rank"].to_numpy(), block.to_numpy()
                signatures[ranks], band_keys[:, ranks] = (
                    values,
                    _compute_band_keys(values, band_count, rows_per_band),
                )
        # Each 64-bit band key is overwritten in place by its two 32-bit candidate ranks.
        candidates = band_keys.view(np.int32).reshape(band_count, signature_count, 2)
        for band in range(band_count):
            candidates[band] = _find_first_and_previous(np.array(band_keys[band]))
        for start in range(0, signature_count, _BATCH_SIZE):
            member_ranks, candidate_ranks = _build_candidate_pairs(
                candidates[:, start : start + _BATCH_SIZE], start, leader_ranks
            )
            equal_bytes = np.count_nonzero(
                signatures[member_ranks] == signatures[candidate_ranks], axis=1
            )
            matches = np.stack([member_ranks, candidate_ranks, equal_bytes], axis=1)[
                np.lexsort((candidate_ranks, -equal_bytes, member_ranks))
            ]
            # Leadership depends on the preceding ranks, so this loop cannot be vectorized.
            for rank, candidate_rank, equal_count in matches[
                matches[:, 2] >= min_equal_bytes
            ].tolist():
                if leader_ranks[rank] == rank and leader_ranks[candidate_rank] == candidate_rank:
                    leader_ranks[rank], leader_equal_bytes[rank] = candidate_rank, equal_count
    similarity = (leader_equal_bytes / SIGNATURE_LENGTH - _RANDOM_MATCH_PROBABILITY) / (
        1 - _RANDOM_MATCH_PROBABILITY
    )
    return pl.DataFrame({"leader": leader_ranks, "similarity": similarity})


@contextmanager
def _create_memmap(
    shape: tuple[int, int], dtype: type, spill_directory: str | None
) -> Iterator[NDArray[Any]]:
    """Yield a zeroed array of `shape`, backed by a temporary file in `spill_directory`."""
    with tempfile.TemporaryFile(dir=spill_directory) as file:
        # Preallocate by writing: a full disk during a write to a memory map kills the process.
        size_bytes, zeros = math.prod(shape) * np.dtype(dtype).itemsize, bytes(1 << 20)
        file.writelines(zeros[: size_bytes - offset] for offset in range(0, size_bytes, len(zeros)))
        file.flush()
        yield np.asarray(np.memmap(file, dtype, "r+", shape=shape))


def _compute_band_keys(
    signatures: NDArray[np.uint8], band_count: int, rows_per_band: int
) -> NDArray[np.uint64]:
    """Pack each band of `signatures` into a 64-bit key; the result has one row per band."""
    padded = np.zeros((len(signatures), band_count, 8), np.uint8)
    padded[:, :, :rows_per_band] = signatures[:, : band_count * rows_per_band].reshape(
        -1, band_count, rows_per_band
    )
    return padded.view(np.uint64)[:, :, 0].T


def _find_first_and_previous(keys: NDArray[np.uint64]) -> NDArray[Any]:
    """Return, for each rank, the first and the last earlier rank with the same value in `keys`."""
    by_key = pl.DataFrame({"key": keys}).with_columns(rank=pl.int_range(pl.len(), dtype=pl.Int32))
    by_key = by_key.sort("key", maintain_order=True)
    rank, has_previous_key = pl.col("rank"), pl.col("key").eq_missing(pl.col("key").shift())
    candidates = by_key.select(
        first=pl.when(has_previous_key).then(pl.when(~has_previous_key).then(rank).forward_fill()),
        previous=pl.when(has_previous_key).then(rank.shift()),
    )
    by_rank = np.empty((len(keys), 2), np.int32)
    by_rank[by_key["rank"].to_numpy()] = candidates.fill_null(_NO_RANK).to_numpy()
    return by_rank


def _build_candidate_pairs(
    candidates: NDArray[np.int32], start_rank: int, leader_ranks: NDArray[np.int32]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the distinct (rank, candidate) pairs in which the candidate may be a leader."""
    sorted_candidates = np.sort(np.hstack(list(candidates)), axis=1)
    is_eligible = (np.diff(sorted_candidates, axis=1, prepend=_NO_RANK) != 0) & (
        leader_ranks[sorted_candidates] == sorted_candidates
    )
    return np.nonzero(is_eligible)[0] + start_rank, sorted_candidates[is_eligible]
