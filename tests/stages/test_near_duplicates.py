import random
import re
import subprocess
from collections import defaultdict

import numpy as np
import polars as pl
import pytest

import reshelve
from fixtures.support import (
    TINY_LIMITS,
    build_zip_bytes,
    get_column_by_path,
    get_flagged_paths,
    render_text_image,
    require_program,
    require_public_data,
)
from reshelve.runtime.context import Context
from reshelve_stages import NearDuplicates
from reshelve_stages.near_duplicates import clustering
from reshelve_stages.near_duplicates.minhash import SIGNATURE_LENGTH, MinHasher

NEAR, TEXT = {"type": "near_duplicates"}, {"type": "extract_text"}
FLAG, GROUP, SIMILARITY = "isNearDuplicate", "nearDuplicateGroup", "nearDuplicateSimilarity"


def generate_words(seed, length=400):
    rng = random.Random(seed)
    return ["".join(rng.choices("aeioufglmnrst", k=rng.randint(2, 9))) for _ in range(length)]


def replace_random_words(words, fraction, seed=0):
    rng = random.Random(seed)
    return [f"x{rng.getrandbits(30)}" if rng.random() < fraction else word for word in words]


def build_text_files(**words):
    return {f"{name}.txt": " ".join(text) for name, text in words.items()}


def get_groups(run):
    members = defaultdict(set)
    for path, group in get_column_by_path(run, GROUP).items():
        members[group].add(path)
    return sorted(sorted(paths) for group, paths in members.items() if group)


def get_shingles(words):
    return set(zip(words, words[1:], words[2:], strict=False))


def compute_jaccard(first, second):
    return len(first & second) / len(first | second)


def compute_signature(*chunks):
    hasher = MinHasher()
    for chunk in chunks:
        hasher.write(chunk)
    return hasher.finish()[1]


def find_leaders(signatures, threshold=0.8):
    frame = pl.DataFrame({"signature": signatures}).with_row_index("rank")
    return clustering.assign_leaders([frame], frame.height, threshold, "")["leader"].to_list()


def test_newest_document_leads_group_for_any_batch_size_or_text_source(share):
    final = generate_words(1)
    old_files = build_text_files(
        draft=replace_random_words(final, 0.01),
        copy=final,
        rewrite=replace_random_words(final, 0.2),
        other=generate_words(2),
    )
    share.put(old_files, date=(2020, 1, 1)).put(
        build_text_files(final=final, p=generate_words(3), q=generate_words(3)), (2021, 1, 1)
    )
    run = share.tag(NEAR)
    assert get_groups(run) == [["copy.txt", "draft.txt", "final.txt"], ["p.txt", "q.txt"]]
    assert get_flagged_paths(run, FLAG) == {"copy.txt", "draft.txt", "q.txt"}
    assert get_column_by_path(run, GROUP)["draft.txt"] == get_column_by_path(run, "id")["final.txt"]
    exact_similarity = compute_jaccard(
        get_shingles(final), get_shingles(replace_random_words(final, 0.01))
    )
    assert get_column_by_path(run, SIMILARITY)["draft.txt"] == pytest.approx(
        exact_similarity, abs=0.05
    )
    assert get_groups(share.tag(NEAR | {"threshold": 1}))[0] == ["copy.txt", "final.txt"]
    frame = reshelve.scan(share.source).reverse().pipe(NearDuplicates())
    for other_result in (
        frame,
        share.tag(TEXT, NEAR),
        share.tag(NEAR, sizes=TINY_LIMITS, workers=2, full=True),
    ):
        for name in (FLAG, GROUP, SIMILARITY):
            assert get_column_by_path(other_result, name) == get_column_by_path(run, name)


def test_rerun_uses_cached_signatures_and_writes_nothing(share, monkeypatch):
    run = share.put(
        build_text_files(a=generate_words(1), b=replace_random_words(generate_words(1), 0.01))
    ).run(TEXT, NEAR)
    assert get_groups(run) == [["a.txt", "b.txt"]]
    monkeypatch.delattr(Context, "_read_and_cache")
    assert set(get_column_by_path(share.run(TEXT, NEAR)).values()) == {"unchanged"}


@pytest.mark.parametrize("preceding_stages", [[], [TEXT | {"fail_on_error": False}]])
def test_empty_short_and_unread_texts_match_nothing(share, preceding_stages):
    files = {
        "empty.txt": "",
        "short.txt": "Please see the attached file.",
        "monotonous.txt": "total 0 " * 500,
        "scan.png": render_text_image("Invoice"),
        "partial.zip": build_zip_bytes(
            {"a.txt": " ".join(generate_words(1)), "b.png": render_text_image("Invoice")}
        ),
        "damaged.pdf": "%PDF-1.4 nothing",
    }
    share.put({f"{copy}/{name}": data for name, data in files.items() for copy in "ab"})
    run = share.tag(*preceding_stages, NEAR)
    assert (get_groups(run), run.ok) == ([], True)
    assert [get_column_by_path(run, FLAG)[f"a/{name}"] for name in files] == [False] * 3 + [
        None
    ] * 3
    assert any(warning.endswith("text extraction was incomplete: 6") for warning in run.warnings)


def test_word_document_matches_its_pdf(share):
    for seed in (1, 2):
        words = [
            word + "-like" if n % 9 == 0 else word
            for n, word in enumerate(generate_words(seed, 1500))
        ]
        lines = (" ".join(words[offset : offset + 60]) + "." for offset in range(0, len(words), 60))
        (share.folder / f"{seed}.txt").write_text("\n".join(lines))
    profile = f"-env:UserInstallation={(share.folder / 'profile').as_uri()}"
    for output_format, names in (
        ("docx", ["1.txt", "2.txt"]),
        ("pdf", ["share/1.docx", "share/2.docx"]),
    ):
        command = [require_program("soffice"), profile, "--headless", "--convert-to", output_format]
        command += ["--outdir", "share", *names]
        subprocess.run(command, cwd=share.folder, capture_output=True, check=True)
    run = share.tag(NEAR | {"threshold": 0.95})
    assert get_groups(run) == [["1.docx", "1.pdf"], ["2.docx", "2.pdf"]]


def test_signature_ignores_chunking_case_and_layout_and_supports_unspaced_text():
    text = " ".join(generate_words(1, 60_000))
    assert compute_signature(*re.findall(".{1,777}", text)) == compute_signature(text.upper())
    start = " ".join(generate_words(1, 30))
    assert compute_signature(start + " ﬁnal ex-\nample") == compute_signature(
        start + "\n\nfinal, example"
    )
    rng = random.Random(1)
    first, second = ("".join(chr(0x4E00 + rng.randrange(900)) for _ in range(600)) for _ in "ab")
    assert find_leaders(
        [compute_signature(t) for t in (first, second, first[:300] + "新" + first[300:])]
    ) == [0, 1, 0]


def test_chain_of_small_edits_forms_several_groups():
    words = generate_words(1, 3000)
    windows = [words[offset : offset + 400] for offset in range(0, 2600, 10)]
    leader_ranks = find_leaders([compute_signature(" ".join(window)) for window in windows])
    assert len(set(leader_ranks)) < len(leader_ranks) / 3
    for window, leader in zip(windows, leader_ranks, strict=True):
        assert compute_jaccard(get_shingles(window), get_shingles(windows[leader])) > 0.72


@pytest.mark.parametrize("shared_fraction", [0.98, 0.78])
def test_comparison_count_is_linear_for_similar_signatures(shared_fraction, monkeypatch):
    rng, signature_count = np.random.default_rng(1), 5_000
    random_signatures = rng.integers(256, size=(signature_count, SIGNATURE_LENGTH), dtype=np.uint8)
    similar = np.where(
        rng.random(random_signatures.shape) < shared_fraction,
        random_signatures[0],
        random_signatures,
    )[1:]
    drafts = np.where(
        rng.random((200, SIGNATURE_LENGTH)) < 0.92, similar[-200:], random_signatures[:200]
    )
    pair_counts, build_pairs = [], clustering._build_candidate_pairs

    def count_pairs(*arguments):
        pair_counts.append(len((pairs := build_pairs(*arguments))[0]))
        return pairs

    monkeypatch.setattr(clustering, "_build_candidate_pairs", count_pairs)
    leader_ranks = find_leaders([row.tobytes() for row in (*similar, *drafts)])
    assert sum(pair_counts) < 64 * signature_count
    if shared_fraction > 0.9:
        assert set(leader_ranks) == {0}
    else:
        assert leader_ranks == [
            *range(signature_count - 1),
            *range(signature_count - 201, signature_count - 1),
        ]


@pytest.mark.parametrize("threshold", [0.8, 0.6])
def test_precision_and_recall_against_exact_similarity(threshold):
    rng, originals, seen = random.Random(1), [], set()
    for path in sorted(require_public_data("tika-text").rglob("*.txt")):
        words = re.findall("[a-z]+", path.read_text("utf-8").lower())[:1500]
        if len(shingles := get_shingles(words)) >= 50 and len(shingles & seen) < len(shingles) / 5:
            originals.append(words)
            seen |= shingles
    drafts = [
        (n, replace_random_words(original_words, rng.random() * (1 - threshold) / 3, n))
        for n, original_words in [*enumerate(originals)] * 2
    ]
    all_texts = [*originals, *(words for _, words in drafts)]
    leader_ranks = find_leaders(
        [compute_signature(" ".join(words)) for words in all_texts], threshold
    )
    shingles = [get_shingles(words) for words in all_texts]
    similarities = [
        compute_jaccard(shingles[n], shingles[leader])
        for n, leader in enumerate(leader_ranks)
        if leader != n
    ]
    recalled = [
        leader_ranks[n] != n
        for n, (original, _) in enumerate(drafts, len(originals))
        if compute_jaccard(shingles[n], shingles[original]) >= threshold
    ]
    assert len(recalled) > 50
    assert sum(recalled) / len(recalled) > 0.93
    assert sum(similarity >= threshold for similarity in similarities) / len(similarities) > 0.9
    assert min(similarities) > threshold - 0.1
