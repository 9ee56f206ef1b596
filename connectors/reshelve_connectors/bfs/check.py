"""Finds what an importer would drop, misread or stop on in a BFS tree."""

from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from reshelve.errors import ErrorCode
from reshelve.options.locations import RemoteOptions
from reshelve.paths import unique_names
from reshelve.runtime.context import Context
from reshelve.runtime.permissions import ACL, INHERITED_ACL
from reshelve.schema import (
    IS_DIRECTORY,
    IS_DIRECTORY_VERSION,
    IS_LATEST,
    IS_METADATA_ONLY,
    LABEL,
    SERIES,
    build_full_path,
    get_code,
    get_message,
)
from reshelve.table import Table
from reshelve.table.fields import get_column_name
from reshelve.table.table import get_referenced_columns
from reshelve_connectors.bfs import sidecar_reader, tree, validation
from reshelve_connectors.bfs.model import Model
from reshelve_connectors.bfs.options import BfsOptions
from reshelve_connectors.bfs.profiles import (
    MAX_FILE_NAME_BYTES,
    MAX_TITLE_LENGTH,
    PROFILES,
    VERSION_SUFFIX,
    XML_SUFFIX,
    Effect,
    Profile,
)
from reshelve_connectors.bfs.source import BfsSource
from reshelve_connectors.bfs.validation import Problem

_ITEM_PATH, _SIDECAR_PATH = pl.col("source_path"), pl.col(tree.SIDECAR_PATH)
#: The path of the item's content file, or of its sidecar if it is metadata only.
_EXISTING_PATH = pl.when(pl.col("_file").is_null()).then(_SIDECAR_PATH).otherwise(_ITEM_PATH)
_IS_BATCH = IS_DIRECTORY & pl.col("outcome").eq_missing("skipped")
_IS_ITEM = pl.col("kind").is_in(["file", "version", "folder"]) & ~_IS_BATCH
#: The keys that `inherit_acls` writes. They are not intended for the importer.
_ACL_KEYS = (ACL, INHERITED_ACL)
_RENAME_FIX = "use a valid file name, and store the original name in cm:name"
_DOCTYPE = '<!DOCTYPE properties SYSTEM "http://java.sun.com/dtd/properties.dtd">'
_JAVA_PARSE_ERRORS = {
    sidecar_reader.NO_DOCTYPE: (
        "missing DOCTYPE, which Java requires",
        f"insert {_DOCTYPE} before <properties>",
    ),
    sidecar_reader.NON_BMP_CHARACTER: (
        "character above U+FFFF (such as an emoji) in an encoding that Java rejects",
        "save the sidecar as UTF-16, with the character unescaped",
    ),
    sidecar_reader.WRONG_ENCODING: (
        "the content does not match the declared encoding",
        "correct the declaration",
    ),
    sidecar_reader.INVALID_PROLOG: (
        "invalid XML declaration, or content before the declaration",
        'start the sidecar with <?xml version="1.0" encoding="UTF-8"?>',
    ),
    sidecar_reader.INVALID_COMMENT: (
        "a comment contains --, an unescaped & or an emoji",
        "remove the comment",
    ),
}


def find_problems(output: BfsOptions, model: Model, context: Context) -> pl.DataFrame:
    """Return the `path`, `effect`, `problem` and `fix` of each problem in `output.path`."""
    profile = PROFILES[output.profile]
    source = BfsSource(
        path=[output.path],
        **{option: getattr(output, option) for option in RemoteOptions.model_fields},
    )
    source.check()
    items, keys = source.read_items(replace(context, storage=source.storage()))
    entries = {key: pl.col(get_column_name(key)) for key in keys if key not in _ACL_KEYS}
    value_problems = validation.EntryValidator(profile, model, entries).iter_problems()
    # Skip items with an unreadable sidecar, which may contain their mandatory properties.
    when_readable = pl.when(pl.col(tree.SIDECAR_ERROR).is_null() & _IS_ITEM)
    results = [
        _evaluate_problems(
            items,
            _EXISTING_PATH,
            [*_iter_item_problems(profile), *_iter_name_problems(output, items.schema)],
        ),
        _evaluate_problems(items, _SIDECAR_PATH, list(_iter_sidecar_problems(profile))),
        _evaluate_problems(
            items,
            pl.coalesce(_SIDECAR_PATH, _ITEM_PATH),
            [
                problem._replace(message=when_readable.then(problem.message))
                for problem in value_problems
            ],
        ),
        _find_name_collisions(items),
        _find_duplicate_labels(items),
    ]
    _emit_warnings(items, keys, profile, model, context)
    return pl.concat(results).sort("path", "problem")


def _evaluate_problems(items: Table, path: pl.Expr, problems: list[Problem]) -> pl.DataFrame:
    """Return a row for each item and each of `problems` that applies to it."""
    results = [pl.DataFrame(schema=dict.fromkeys(("path", "effect", "problem", "fix"), pl.String))]
    for frame in items.iter_frames(
        get_referenced_columns(path, *(problem.message for problem in problems))
    ):
        results += pl.collect_all(
            frame.lazy()
            .select(
                path=path,
                effect=pl.lit(problem.effect),
                problem=problem.message,
                fix=pl.lit(problem.fix),
            )
            .drop_nulls("problem")
            for problem in problems
        )
    return pl.concat(results)


def _build_problem(effect: Effect, condition: pl.Expr, message: str | pl.Expr, fix: str) -> Problem:
    return Problem(
        effect,
        pl.when(condition).then(pl.lit(message) if isinstance(message, str) else message),
        fix,
    )


def _iter_item_problems(profile: Profile) -> Iterator[Problem]:
    item_kind, label, importer_name = pl.col("kind"), pl.col(LABEL), profile.display_name
    is_unreadable = (pl.col("outcome") == "failed") & pl.col(tree.SIDECAR_ERROR).is_null()
    yield _build_problem("drop", is_unreadable, pl.col("reason"), "grant read permission")
    yield _build_problem(
        "drop", item_kind == "link", "the item is a link", "replace the link with its target"
    )
    yield _build_problem(
        "drop",
        (item_kind == "other") & ~is_unreadable.fill_null(False),
        pl.col("reason"),
        "remove the item",
    )
    is_minor = label.str.contains(".", literal=True)
    is_invalid_label = ~label.str.contains(f"^{profile.version_label_pattern}$")
    fix = "number the versions .v1, .v2 and so on"
    yield _build_problem(
        "misread",
        is_invalid_label & is_minor,
        f"{importer_name} imports a minor version as a separate document",
        fix,
    )
    yield _build_problem(
        "stop", is_invalid_label & ~is_minor, "the version number is too large", fix
    )
    is_latest = _IS_ITEM & pl.col(IS_LATEST)
    if not profile.accepts_metadata_only:
        message = "the name has a version suffix, but no unsuffixed file exists"
        fix = f"remove the latest version's suffix; for an unversioned file, {_RENAME_FIX}"
        yield _build_problem(
            "drop",
            is_latest & label.is_not_null() & ~IS_METADATA_ONLY & ~(is_invalid_label & is_minor),
            message,
            fix,
        )
    is_metadata_only = is_latest & pl.col("_file").is_null() & pl.col(tree.SIDECAR_ERROR).is_null()
    yield from validation.iter_structure_problems(
        profile, is_metadata_only, pl.col(IS_DIRECTORY_VERSION)
    )


def _iter_name_problems(output: BfsOptions, schema: pl.Schema) -> Iterator[Problem]:
    profile, base_name, title = PROFILES[output.profile], pl.col(tree.BASE_NAME), pl.col("name")
    for restriction in (*profile.title_restrictions, *profile.file_name_restrictions):
        applies = _IS_ITEM & (IS_DIRECTORY | (not restriction.directories_only))
        name_matches = applies & base_name.str.contains(restriction.pattern)
        if restriction in profile.file_name_restrictions:
            # The output renames matches in any case, but importers are case-sensitive.
            yield _build_problem(
                "drop",
                applies & base_name.str.contains(restriction.pattern.removeprefix("(?i)")),
                f"the name {restriction.problem}",
                _RENAME_FIX,
            )
            continue
        yield _build_problem(
            "drop", name_matches, f"the name {restriction.problem}", "rename the item"
        )
        title_matches = applies & (title != base_name) & title.str.contains(restriction.pattern)
        yield _build_problem(
            "drop", title_matches, f"cm:name {restriction.problem}", "change cm:name"
        )
    if "cm:name" in schema:
        yield _build_problem(
            "stop", pl.col("cm:name") == "", "cm:name is empty", "remove the entry"
        )
    is_too_long = unique_names.get_utf16_length(title) > MAX_TITLE_LENGTH
    yield _build_problem(
        "drop", is_too_long, f"the name exceeds {MAX_TITLE_LENGTH} characters", "shorten the name"
    )
    name_bytes = pl.concat_str(base_name, ".v" + pl.col(LABEL), ignore_nulls=True).str.len_bytes()
    is_file_name_too_long = _IS_ITEM & _SIDECAR_PATH.is_null() & (name_bytes > MAX_FILE_NAME_BYTES)
    message = f"the name exceeds {MAX_FILE_NAME_BYTES} bytes, so a sidecar name would be too long"
    yield _build_problem("drop", is_file_name_too_long, message, _RENAME_FIX)
    if limit := output.layout.paths:
        yield _build_problem(
            "drop",
            _IS_ITEM & (unique_names.get_utf16_length(build_full_path()) - 1 > limit.length),
            limit.reason,
            limit.remedy,
        )


def _iter_sidecar_problems(profile: Profile) -> Iterator[Problem]:
    effect, quirks = profile.unreadable_sidecar, pl.col(tree.QUIRKS)
    fix = f"correct the sidecar; if the file is a document, {_RENAME_FIX}"
    is_xml = _SIDECAR_PATH.str.replace(VERSION_SUFFIX + "$", "").str.ends_with(XML_SUFFIX)
    failure = pl.when(is_xml | (not profile.is_alfresco)).then(tree.SIDECAR_ERROR)
    error_message, has_unknown_entity = (
        get_message(failure),
        get_code(failure) == ErrorCode.UNKNOWN_XML_ENTITY.value,
    )
    yield _build_problem(
        effect, ~has_unknown_entity, "the sidecar cannot be read: " + error_message, fix
    )
    yield _build_problem(
        "misread",
        has_unknown_entity,
        error_message + ", which the importer omits",
        "replace the entity with the literal character",
    )
    message = "the sidecar has a duplicate key; only the last value is used"
    yield _build_problem(
        "drop", quirks & sidecar_reader.REPEATED_KEY != 0, message, "join the values into one list"
    )
    if profile.is_alfresco:
        for quirk, (description, fix) in _JAVA_PARSE_ERRORS.items():
            yield _build_problem(
                effect, quirks & quirk != 0, f"the sidecar cannot be read: {description}", fix
            )
        message = f"{profile.display_name} imports a .properties sidecar as a document"
        yield _build_problem(
            "drop", ~is_xml, message, "convert the tree with a job from BFS to BFS"
        )


def _find_name_collisions(items: Table) -> pl.DataFrame:
    """Return a problem for each sibling name collision, ignoring case.

    A directory that occurs in several batches counts once.
    """
    latest_items = items.filter(_IS_ITEM & pl.col(IS_LATEST)).with_columns(
        _existing_path=_EXISTING_PATH
    )

    def find_duplicates(partition: pl.DataFrame) -> pl.DataFrame:
        keyed = partition.with_columns(_key=unique_names.fold_names(partition["name"]))
        collisions = keyed.filter(pl.struct("path", "_key").is_duplicated()).sort("_existing_path")
        collisions = collisions.filter(
            ~IS_DIRECTORY | pl.struct("path", tree.BASE_NAME, "kind").is_first_distinct()
        )
        first_path = pl.col("_existing_path").first().over("path", "_key")
        return collisions.select(
            path="_existing_path",
            effect=pl.lit("drop"),
            problem=pl.when(first_path != pl.col("_existing_path")).then(
                "the name collides with " + first_path + " (case-insensitive)"
            ),
            fix=pl.lit("rename one of the items"),
        ).drop_nulls("problem")

    return (
        latest_items.select(["path", "name", "kind", tree.BASE_NAME, "_existing_path"])
        .across(["path"], find_duplicates)
        .collect()
    )


def _find_duplicate_labels(items: Table) -> pl.DataFrame:
    versions = items.filter(pl.col(LABEL).is_not_null()).with_columns(_existing_path=_EXISTING_PATH)

    def find_duplicates(partition: pl.DataFrame) -> pl.DataFrame:
        return partition.filter(
            pl.struct(SERIES, *tree.build_label_sort_keys()).is_duplicated()
        ).select(
            path="_existing_path",
            effect=pl.lit("drop"),
            problem=pl.lit("another version label has the same numeric value"),
            fix=pl.lit("number the versions .v1, .v2 and so on"),
        )

    return (
        versions.select([SERIES, LABEL, "_existing_path"])
        .across([SERIES], find_duplicates)
        .collect()
    )


def _emit_warnings(
    items: Table, keys: list[str], profile: Profile, model: Model, context: Context
) -> None:
    """Report through `context.warn` the conditions that are not necessarily errors."""
    if not items.height:
        context.warn("the directory is empty")
    item_counts = pl.concat(
        frame.group_by("path").len()
        for frame in items.filter(pl.col(IS_LATEST), ["path"]).iter_frames()
    )
    large_directories = (
        item_counts.group_by("path").sum().filter(pl.col("len") > profile.max_directory_items)
    )
    for path, item_count in (
        large_directories.sort("len", "path", descending=[True, False]).head(3).rows()
    ):
        context.warn(
            f"the directory {path} contains {item_count:,} items; performance degrades above "
            f"{profile.max_directory_items:,}"
        )
    if not profile.is_alfresco:
        return
    missing_dates = (
        pl.col(key).is_null() if key in keys else pl.lit(True)
        for key in ("cm:created", "cm:modified")
    )
    if undated_count := items.count(
        pl.any_horizontal(missing_dates) & pl.col("size").is_not_null()
    ):
        context.warn(
            f"files without cm:created or cm:modified, which default to the file timestamp: "
            f"{undated_count:,}"
        )
    prefixes = (
        {key.partition(":")[0] for key in keys if ":" in key}
        - model.defined_prefixes
        - model.unchecked_prefixes
    )
    for warning in model.iter_missing_model_warnings():
        context.warn(warning)
    if set(_ACL_KEYS) & set(keys):
        context.warn(f"{profile.display_name} ignores the sidecars' access control lists")
    if prefixes and not model.is_complete:
        context.warn(
            f"keys with the prefix {', '.join(sorted(prefixes))} were not checked; pass --model"
        )
    constraint_kinds = {
        constraint.kind
        for definition in model.properties.values()
        if definition.name in keys
        for constraint in definition.constraints
    }
    if constraint_kinds := constraint_kinds - {"LIST", "REGEX", "LENGTH", "MINMAX"}:
        context.warn(
            f"custom constraints that were not checked: {', '.join(sorted(constraint_kinds))}"
        )
