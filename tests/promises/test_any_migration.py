"""A stateful property test of a migration under source edits, rule changes and interruptions."""

import shutil
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

import reshelve
from fixtures.faults import build_faulty_job
from fixtures.support import (
    SKIP_DUPLICATES,
    SKIP_TMP,
    SUFFIX,
    TINY_LIMITS,
    Share,
    build_assign_stage,
    get_column_by_path,
    read_file_tree,
)

PATHS = [
    f"{directory}{name}" for directory in ("", "d/", "D/", "d/e/") for name in ("a", "A", "b.tmp")
]
CONTENT = st.sampled_from(["", "one", "two", "six"])
RULES = [
    (),
    (SKIP_DUPLICATES,),
    (SKIP_DUPLICATES, SKIP_TMP),
    (SKIP_TMP, {**SKIP_DUPLICATES, "scope": "job"}),
    ({"type": "duplicates"}, build_assign_stage(path="/flat")),
]
SIZES = replace(TINY_LIMITS, batch_rows=8, max_in_process_tasks=10**6, crawl_entries=1000)
UNMAPPED = {"include_unmapped": True}


class Migration(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.share = Share(Path(tempfile.mkdtemp()).resolve())
        self.targets = {}

    def teardown(self):
        shutil.rmtree(self.share.folder)

    @initialize(
        files=st.dictionaries(st.sampled_from(PATHS), CONTENT, min_size=4),
        rules=st.sampled_from(RULES),
    )
    def create_share(self, files, rules):
        self.share.put({**files, "always": "here"})
        self.rules = rules

    @rule(path=st.sampled_from(PATHS), content=CONTENT)
    def write_file(self, path, content):
        self.share.put({path: content}, date=(2020, 1, 1))

    @rule(old=st.sampled_from(PATHS), new=st.sampled_from(PATHS))
    def move_file(self, old, new):
        (self.share.source / new).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            (self.share.source / old).rename(self.share.source / new)

    @rule(path=st.sampled_from(PATHS), side=st.sampled_from(["source", "source", "out"]))
    def remove_file(self, path, side):
        (getattr(self.share, side) / path).unlink(missing_ok=True)

    @rule(rules=st.sampled_from(RULES))
    def change_rules(self, rules):
        self.rules, self.targets = rules, {}

    @rule(
        operation=st.sampled_from(["write", "publish", "publish_folder", "flush"]),
        path_fragment=st.sampled_from(["", "/A", "/d/", "xml", "b.tmp"]),
    )
    def interrupt_run(self, operation, path_fragment):
        job = build_faulty_job(
            self.share,
            "output",
            operation,
            path_fragment,
            "interrupt",
            *self.rules,
            output=UNMAPPED,
        )
        with suppress(KeyboardInterrupt):
            job.run(history=self.share.history, sizes=SIZES, allow_vanished=True)
        run = reshelve.History(self.share.history).run()
        assert run.balanced
        # A document that this run did not plan can get a different target later.
        planned = get_column_by_path(run, "target")
        self.targets = {path: target for path, target in self.targets.items() if planned.get(path)}

    @rule(prune=st.booleans())
    def rerun_job(self, prune):
        share = self.share
        options = {"output": UNMAPPED, "allow_vanished": True, "prune": prune}
        run = share.run(*self.rules, sizes=SIZES, **options)
        assert run.ok
        source, delivered = read_file_tree(share.source), share.delivered()
        targets, copies = get_column_by_path(run, "target"), get_column_by_path(run, "delivered_as")
        assert targets.keys() == source.keys()
        for path, content in source.items():
            if delivered_path := targets[path] or copies[path]:
                assert delivered[delivered_path] == content
            else:
                assert path.endswith(".tmp")
                assert SKIP_TMP in self.rules
        current_targets = {path: target for path, target in targets.items() if target}
        assert len(set(current_targets.values())) == len(current_targets)
        assert all(
            current_targets[path] == self.targets[path]
            for path in current_targets.keys() & self.targets.keys()
        )
        self.targets = current_targets
        directories = {
            p.relative_to(share.out).as_posix() for p in share.out.rglob("*") if p.is_dir()
        }
        orphaned_targets = {
            target
            for _, _, target, pruned in share.changes("left_in_output", "pruned")
            if target and not pruned
        }
        output_paths = {name.removesuffix(SUFFIX) for name in read_file_tree(share.out)}
        assert output_paths - directories == set(current_targets.values()) | orphaned_targets
        assert not (prune and orphaned_targets)
        assert share.verify(source=True).problems.rows() == []
        assert not share.run(*self.rules, **options).count("written")


TestMigration = Migration.TestCase
TestMigration.settings = settings(stateful_step_count=25)
