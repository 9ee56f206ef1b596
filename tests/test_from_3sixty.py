"""Every option, field, command and link in docs/from-3sixty.md exists."""

import re
import tomllib
from typing import get_args

import pytest
from pydantic import TypeAdapter

import reshelve
from fixtures.support import ROOT, run_cli
from reshelve import plugins
from reshelve.expressions.mapping import Mapping

PAGE = ROOT / "docs/from-3sixty.md"
TEXT = PAGE.read_text("utf-8")
ROLES = ("source", "stage", "output")
#: The cells of each row of a table.
ROWS = [line[1:-1].split("|") for line in TEXT.splitlines() if line.startswith("| ")]
#: A code span and the word before it that gives its role. Without such a word it is an option.
CODE_SPAN = re.compile(r"(?:\b(source|stage|output|mapping|field) )?`([^`]+)`")


def check_option(model, code):
    name = code.partition(" = ")[0]
    assert name in model.model_fields, f"{model.__name__} has no option {name}"
    if name != code:
        annotation = model.model_fields[name].rebuild_annotation()
        adapter = TypeAdapter(annotation, config={"arbitrary_types_allowed": True})
        adapter.validate_python(tomllib.loads(code)[name])


def test_each_option_exists_on_the_preceding_plugin():
    model, checked_count = None, 0
    for _, equivalent, remark in ROWS:
        for role, code in CODE_SPAN.findall(equivalent):
            if role in ROLES:
                model = plugins.get_entry_points(role)[code].load()
            elif role != "field" and not code.startswith("reshelve "):
                check_option(Mapping if role == "mapping" else model, code)
                checked_count += 1
        for setting in re.findall(r"`(\w+ = [^`]+)`", remark):
            check_option(model, setting)
    assert checked_count > 100


def test_each_code_span_in_a_remark_is_a_name_or_a_choice():
    known = {"acl", "id", "content_hash"}
    for role in ROLES:
        for kind, entry in plugins.get_entry_points(role).items():
            options = entry.load().model_fields
            known |= {kind, *options}
            known.update(c for o in options.values() for c in get_args(o.annotation) if c == str(c))
    words = {word for *_, remark in ROWS for word in re.findall(r"`([a-z_]+)`", remark)}
    assert words
    assert not words - known


def test_each_field_is_added_by_its_stage(share):
    required_options = {"obsolete": {"before": "1 year"}, "trivial": {"below": 1}}
    fields, stage = {}, None
    for role, code in (
        named for _, equivalent, _ in ROWS for named in CODE_SPAN.findall(equivalent)
    ):
        if role == "stage":
            stage = code
        elif role == "field":
            fields.setdefault(stage, set()).add(code)
    assert fields
    share.put({"a": "same", "b": "same"})
    for kind, names in fields.items():
        assert names <= set(
            share.tag({"type": kind, **required_options.get(kind, {})}).documents.columns
        )


@pytest.mark.parametrize("command", sorted(set(re.findall(r"`reshelve ([^`]+)`", TEXT))))
def test_each_command_has_its_options(command):
    verb, *words = command.split()
    result = run_cli(verb) if verb == "query" else run_cli(verb, "--help")
    assert result.status == 0
    assert {word for word in words if "." not in word} <= set(result.out.split())


@pytest.mark.parametrize("job", re.findall(r"(?s)```toml\n(.*?)```", TEXT), ids=["3sixty", "cfs"])
def test_each_job_loads_and_runs(share, job):
    share.put({"a.txt": "plain words"})
    (file := share.folder / "job.toml").write_text(job)
    assert reshelve.Job.load(file).run().count("written") == 1


def test_each_link_resolves():
    links = re.findall(r"\]\(([^)#]+)#?([^)]*)\)", TEXT)
    assert links
    for file, anchor in links:
        headings = re.findall(r"(?m)^#+ (.+)", (PAGE.parent / file).read_text("utf-8"))
        assert anchor in ("", *(h.lower().replace(" ", "-") for h in headings)), f"{file}#{anchor}"
