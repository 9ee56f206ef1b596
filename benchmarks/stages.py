"""Time each metadata stage beside the same rule as a Python loop over the frame's rows.

    python benchmarks/stages.py [--rows 1000 5000000] [STAGE ...]

A stage is timed as `frame.pipe(stage)`, compiling included. The loop runs on the first 200,000
rows at most, its rate is what is compared, and its results are checked against the stage's.
"""

import argparse
import re
import time
import warnings
from collections import Counter
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import polars as pl

import reshelve_stages as stages

KEYS = {f"C{n:06}": f"Customer {n}" for n in range(100_000)}
LIMIT = datetime(2015, 1, 1, tzinfo=UTC)
BERLIN = ZoneInfo("Europe/Berlin")
ILLEGAL_CHARACTERS, REFERENCE = re.compile(r"(?:[^\w .]|_)+"), re.compile(r"C\d+")


def make_frame(rows: int) -> pl.DataFrame:
    number = pl.int_range(rows)

    def choose_value(seed: int, *choices: str) -> pl.Expr:
        return pl.lit(pl.Series(choices)).gather(number.hash(seed) % len(choices))

    modified = (number.hash(1) % 600_000_000 + 1_100_000_000).cast(pl.Int64) * 1_000_000
    frame = pl.select(
        path=pl.format("/Finance & Tax/{}/Case_{}", number // 4_000, number // 40),
        name=pl.format(
            "{} {}.{}",
            choose_value(2, "plan", "résumé (old)", "offer_final"),
            number.hash(3) % 200,
            choose_value(4, "pdf", "docx", "tmp"),
        ),
        size=(number.hash(5) % 100_000).cast(pl.Int64),
        modified=modified.cast(pl.Datetime("us", "UTC")),
        Customer="C" + (number.hash(6) % 110_000).cast(pl.String).str.zfill(6),
        State=choose_value(7, "available", "AvailAble", "gone", " "),
        Tags=pl.concat_list(choose_value(8, "red", "green"), choose_value(9, "open", "closed")),
    )
    return frame.with_columns(
        source_path=pl.format("{}/{}", "path", "name"),
        id=pl.format("/share{}/{}#{}", "path", "name", number),
        Title=pl.format("Letter to {} about fees", "Customer"),
        Due=pl.col("modified").dt.to_string("%F 12:%M:%S"),
    ).rechunk()


def replace_keys(text: str) -> str:
    """The quickest plain way for keys of one length; a regex of 100,000 choices is far slower."""
    parts, offset = [], 0
    while offset < len(text):
        value = KEYS.get(text[offset : offset + 7])
        parts.append(value or text[offset])
        offset += 7 if value else 1
    return "".join(parts)


def build_renamer():
    seen = Counter()

    def rename(row):
        key = (row["path"].lower(), row["name"].lower())
        seen[key] += 1
        stem, dot, extension = row["name"].rpartition(".")
        return row["name"] if seen[key] == 1 else f"{stem} ({seen[key] - 1}){dot}{extension}"

    return rename


def build_date_path(row):
    t = row["modified"]
    return f"/{t.year}/{t.month}/{t.day:02}/{t.hour or 24:02}/{t.minute:02}/{t.second:02}"


def to_utc(row):
    local = datetime.fromisoformat(row["Due"]).replace(tzinfo=BERLIN)
    return local.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def build_cases():
    """Return each stage, the column that it sets, and its rule for one row."""
    s = stages
    return {
        "trivial": (
            s.Trivial(below=50_000, extensions="tmp,bak"),
            "isTrivial",
            lambda r: r["size"] < 50_000 and r["name"].lower().endswith((".tmp", ".bak")),
        ),
        "obsolete": (s.Obsolete(before=LIMIT), "isObsolete", lambda r: r["modified"] < LIMIT),
        "cleanse_name": (s.CleanseName(), "name", lambda r: ILLEGAL_CHARACTERS.sub("", r["name"])),
        "cleanse_path": (
            s.CleansePath(),
            "path",
            lambda r: "/".join(ILLEGAL_CHARACTERS.sub("", step) for step in r["path"].split("/")),
        ),
        "extract_name": (
            s.ExtractName(field="Title", regex=r"C\d+"),
            "name",
            lambda r: REFERENCE.search(r["Title"])[0],
        ),
        "override_name": (
            s.OverrideName(pattern="'#{Customer}_#{rd.filename}'"),
            "name",
            lambda r: f"{r['Customer']}_{r['name']}",
        ),
        "override_path": (
            s.OverridePath(pattern="'/#{Customer}/#{rd.path}'"),
            "path",
            lambda r: re.sub("//+", "/", f"/{r['Customer']}/{r['path']}"),
        ),
        "date_path": (s.DatePath(), "path", build_date_path),
        "rename_duplicates": (s.RenameDuplicates(), "name", build_renamer()),
        "lookup": (
            s.Lookup(field="Customer", values=KEYS),
            "Customer",
            lambda r: KEYS.get(r["Customer"], r["Customer"]),
        ),
        "lookup, partial": (
            s.Lookup(field="Title", values=KEYS, exact=False),
            "Title",
            lambda r: replace_keys(r["Title"]),
        ),
        "join_array": (s.JoinArray(field="Tags"), "Tags", lambda r: " ".join(r["Tags"])),
        "to_boolean": (
            s.ToBoolean(field="State", expected="available"),
            "State",
            lambda r: r["State"].lower() == "available",
        ),
        "to_utc": (s.ToUtc(fields="Due", offset="Europe/Berlin"), "Due", to_utc),
        "remove_mappings": (
            s.RemoveMappings(fields="State"),
            "State",
            lambda r: r["State"] if r["State"].strip() else None,
        ),
        "set": (
            s.Set(field="x", expression="if(#{size} > 1000, toUpperCase('#{State}'), 'small')"),
            "x",
            lambda r: r["State"].upper() if r["size"] > 1000 else "small",
        ),
        "filter": (
            s.Filter(keep="!endsWith('#{rd.filename}', '.tmp')"),
            "outcome",
            lambda r: "skipped" if r["name"].endswith(".tmp") else None,
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("stages", nargs="*")
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000, 5_000_000])
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "lookup")
    for rows in arguments.rows:
        frame = make_frame(rows)
        head = frame.head(200_000)
        print(
            f"\n{rows:,} rows: milliseconds, million rows/s (target 1), times the loop (target 20)"
        )
        for name, (stage, column, rule) in build_cases().items():
            if arguments.stages and name not in arguments.stages:
                continue
            times = []
            for _ in range(2):
                start_time = time.perf_counter()
                actual = frame.pipe(stage)[column].head(head.height)
                times.append(time.perf_counter() - start_time)
            start_time = time.perf_counter()
            expected = pl.Series(
                [rule(row) for row in head.iter_rows(named=True)], dtype=actual.dtype
            )
            loop_rate, rate = head.height / (time.perf_counter() - start_time), rows / min(times)
            assert actual.equals(expected), name
            print(
                f"{name:<20}{min(times) * 1000:>8.1f}{rate / 1e6:>8.2f}{rate / loop_rate:>8.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
