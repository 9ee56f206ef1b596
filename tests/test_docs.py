"""The commands, jobs, code and links in the README and in docs/.

In a `console` block, each `$` line is a command, and the lines below it are among what it prints,
numbers aside. It must succeed, unless `$ echo $?` follows it with another status. A block whose
first line is a comment with a file's name is that file. What names a server is never run or loaded.
"""

import json
import os
import re
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest import mock
from urllib.parse import unquote

import jsonschema
import pytest
import tomli_w
import typer.main
from typer.testing import CliRunner

import reshelve
from fixtures.http_server import build_chat_response, serve_http
from fixtures.support import ROOT, SUFFIX, build_sidecar_xml, read_file_tree, require_program
from reshelve.cli import app
from reshelve.jobfile.reference import build_job_schema

PAGES = {
    path.name: path
    for path in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
}
#: Each of these is followed from top to bottom, in a shell.
TUTORIALS = ("walkthrough.md", "extending.md")
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SERVER = re.compile(r"://|jdbc:|\$\{")
#: The fields that parts of jobs take for granted.
FIELDS = {
    "Customer": "Alder Paper",
    "Department": "sales",
    "Due date": "2021-01-31",
    "Invoice date": "31/12/2020",
    "Reference": "2020-17",
    "fin:number": "17",
    "reviewDecision": "keep",
}
MODEL = """<model name="fin:model" xmlns="http://www.alfresco.org/model/dictionary/1.0">
<namespaces><namespace uri="urn:finance" prefix="fin"/></namespaces>
<types><type name="fin:invoice"><parent>cm:content</parent><properties>
<property name="fin:year"><type>d:int</type></property>
</properties></type></types></model>"""


@dataclass
class Block:
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def file(self):
        return (match := re.match(r"# (\S+\.\w+)\n", self.text)) and match[1]


@dataclass
class Command:
    line: str
    expected_lines: list[str]
    status: int = 0

    def assert_result(self, status, output):
        assert status == self.status, f"{self.line}\n{output}"
        remaining_lines = map(normalize_line, output.splitlines())
        for line in self.expected_lines:
            assert line == "..." or normalize_line(line) in remaining_lines, (
                f"{self.line}\n{line}\n\n{output}"
            )


def normalize_line(line):
    return re.sub(r"\d[\d,.]*", "0", line).split()


def read_page(page):
    return PAGES[page].read_text("utf-8")


def get_prose(page):
    return FENCE.sub("", read_page(page))


def find_blocks(page, *languages):
    text = read_page(page)
    blocks = (
        Block(page, text.count("\n", 0, m.start()) + 1, *m.groups()) for m in FENCE.finditer(text)
    )
    return [block for block in blocks if not languages or block.language in languages]


def parse_commands(block):
    lines = block.text.replace("\\\n", "").splitlines()
    if block.language != "console":
        return [Command(line, []) for line in lines]
    commands, lines = [], iter(lines)
    for line in lines:
        if line == "$ echo $?":
            commands[-1].status = int(next(lines))
        elif line.startswith("$ "):
            commands.append(Command(line[2:], []))
        else:
            commands[-1].expected_lines.append(line)
    return commands


def find_pages(*languages):
    return [page for page in PAGES if page not in TUTORIALS and find_blocks(page, *languages)]


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    getaddrinfo = socket.getaddrinfo

    def resolve_loopback_only(host, *arguments, **options):
        if host != "127.0.0.1":
            pytest.fail(f"the docs would connect to {host}")
        return getaddrinfo(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)


@pytest.fixture
def workspace(share, monkeypatch):
    """The current directory, with the files that the pages refer to."""
    monkeypatch.chdir(share.folder)
    share.put({"Finance/Budget.xlsx": "Figures for the year", "Legal/a.pdf": "Terms of the lease"})
    shutil.copytree(share.source, "office")
    invoice = build_sidecar_xml(type="fin:invoice", fin_year="12.0")
    files = {
        "export/Invoices/.notes": "notes",
        "export/Invoices/7.pdf": "invoice",
        f"export/Invoices/7.pdf{SUFFIX}": invoice,
        "finance-model.xml": MODEL,
        "staff.properties": r"Staff Number=\bE\d{5}\b",
        "mine.sql": find_blocks("history.md", "sql")[0].text,
    }
    for name, text in files.items():
        write_file(Path(name), text)
    return share


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")


def run_tutorial(page, directory, **environment):
    """Run every step of the tutorial `page` in one shell in `directory`, except `pip install`."""
    script, commands, results_directory = [], [], directory / "notes"
    results_directory.mkdir()
    for block in find_blocks(page):
        block_path = results_directory / f"line-{block.line}"
        write_file(block_path, block.text)
        block_path = shlex.quote(str(block_path))
        if block.file:
            steps = [
                Command(f'mkdir -p "$(dirname {block.file})" && cp {block_path} {block.file}', [])
            ]
        elif block.language == "python":
            steps = [Command(f"python {block_path}", [])]
        else:
            steps = [step for step in parse_commands(block) if not step.line.startswith("pip ")]
        for step in steps:
            result_prefix = shlex.quote(str(results_directory / str(len(commands))))
            script.append(
                f"{{ {step.line}\n}} > {result_prefix}.out 2>&1; echo $? > {result_prefix}.status"
            )
            commands.append(step)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, **environment}
    arguments = [require_program("bash"), "-c", "\n".join(script)]
    subprocess.run(arguments, cwd=directory, env=environment, timeout=600, check=True)
    for index, step in enumerate(commands):
        status, output = (
            (results_directory / f"{index}.{e}").read_text("utf-8") for e in ("status", "out")
        )
        step.assert_result(int(status), output)


def test_walkthrough_output_matches_the_page(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    run_tutorial("walkthrough.md", tmp_path)
    delivered = read_file_tree(tmp_path / "demo/tour/out")
    assert {"Legal/Depot dispute/Letter 1.pdf", "Sales/Notice.txt"} < delivered.keys()
    assert len([name for name in delivered if re.match("Legal/Contracts/.*pdf$", name)]) == 24
    assert not [name for name in delivered if re.search("Old server|Quote 101.pdf", name)]
    cards = runpy.run_path(ROOT / "examples/make_share.py")["TEST_CARDS"]
    assert not [card for card in cards if card.encode() in b"".join(delivered.values())]


def test_the_plug_in_works_through_its_entry_points(tmp_path):
    (project,) = (b.text for b in find_blocks("extending.md") if b.file == "shelf/pyproject.toml")
    groups = tomllib.loads(project)["project"]["entry-points"]
    lines = [
        line
        for group, entries in groups.items()
        for line in [f"[{group}]", *map(" = ".join, entries.items())]
    ]
    # What pip would leave, without changing the environment that the tests run in.
    installed = tmp_path / "shelf/shelf-1.0.dist-info"
    write_file(installed / "METADATA", "Metadata-Version: 2.1\nName: shelf\nVersion: 1.0\n")
    write_file(installed / "entry_points.txt", "\n".join(lines))
    run_tutorial("extending.md", tmp_path, PYTHONPATH=str(installed.parent))
    delivered = read_file_tree(tmp_path / "out")
    assert json.loads(delivered["Minutes/1.txt.meta.json"])["lines"] == 1
    assert [name for name in delivered if name.endswith(".txt")] == ["Minutes/1.txt"]


def split_arguments(line):
    """Return the arguments in `line`, without redirections, comments and optional-argument
    brackets.
    """
    arguments = shlex.split(re.split(r" (?:[|>]|&&) ", line)[0], comments=True)
    return [word.strip("[]") for word in arguments[1:]]


def parse_arguments(arguments, *, require_arguments):
    """Return the parameter values in `arguments`. Prose may omit required ones, unless
    `require_arguments`.
    """
    command, context = typer.main.get_command(app), None
    while arguments and arguments[0] in getattr(command, "commands", ()):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    assert not hasattr(command, "commands") or not arguments or arguments[0].startswith("-"), (
        arguments
    )
    if "--help" in arguments or "--version" in arguments or not (arguments or require_arguments):
        return {}
    try:
        context = command.make_context("reshelve", list(arguments))
    except Exception as error:
        if require_arguments or type(error).__name__ != "MissingParameter":
            raise
    return context.params if context else {}


def invoke_cli(arguments):
    # Logging is the whole process's, and this one runs other tests afterwards.
    with mock.patch("reshelve.logs.handlers.configure_logging"):
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    return result.exit_code, result.output


@pytest.mark.parametrize("page", find_pages("sh", "console"))
def test_commands_in_blocks_parse_and_local_ones_run(page, workspace):
    commands = [
        step for block in find_blocks(page, "sh", "console") for step in parse_commands(block)
    ]
    for script in re.findall(r"python3? (\S+\.py)", "\n".join(step.line for step in commands)):
        assert (ROOT / script).is_file()
    steps = [step for step in commands if step.line.startswith("reshelve ")]
    if steps:
        workspace.run(name="finance")
    for step in steps:
        arguments = split_arguments(step.line.replace("/mnt/", ""))
        parse_arguments(arguments, require_arguments=True)
        if not SERVER.search(step.line):
            step.assert_result(*invoke_cli(arguments))


def test_commands_in_prose_parse_and_their_queries_exist():
    spans = {
        " ".join(span.split())
        for page in PAGES
        for span in re.findall(r"`(reshelve\s[^`]+)`", get_prose(page))
    }
    reports = {line.split(" ")[0] for line in invoke_cli(["query"])[1].splitlines()}
    for span in spans:
        arguments = split_arguments(span)
        parse_arguments(arguments, require_arguments=False)
        if arguments[0] == "query" and arguments[1:] and re.fullmatch("[a-z_]+", arguments[1]):
            assert arguments[1] in reports, span
    assert set(typer.main.get_command(app).commands) <= {split_arguments(span)[0] for span in spans}


@cache
def get_job_validator():
    return jsonschema.Draft7Validator(build_job_schema())


JOBS = [block for page in find_pages("toml") for block in find_blocks(page, "toml")]


@pytest.mark.parametrize("block", JOBS, ids=str)
def test_jobs_are_valid_and_local_ones_run(block, workspace, monkeypatch):
    tables = tomllib.loads(block.text)
    if "source" not in tables:
        setup_stages = [
            {"type": "set", "field": f, "expression": f"'{v}'"} for f, v in FIELDS.items()
        ]
        setup_stages = [stage for stage in setup_stages if stage["field"] in block.text]
        source = {"type": "filesystem", "path": "share"}
        tables |= {"source": source, "stage": setup_stages + tables.get("stage", [])}
    tables.setdefault("output", {"type": "bfs", "path": "out"})
    get_job_validator().validate(json.loads(json.dumps(tables, default=str)))

    stages = tables.get("stage", [])
    calls = [stage for stage in stages if stage["type"] in ("http", "ai_enrich")]
    for stage in calls:
        stage["url"] = re.sub("^https?://[^/]+", "", stage["url"])
    stage_urls = [stage.get("url") for stage in stages]
    if SERVER.search(str([tables["source"], tables["output"], *stage_urls])):
        return
    for name in re.findall(r"\$\{(\w+)", block.text):
        monkeypatch.setenv(name, "secret")
    kinds = [stage["type"] for stage in stages]
    if "ocr" in kinds:
        require_program("tesseract")
    if "review" in kinds:
        workspace.tag()
        invoke_cli(["review", "--out", "returned/share.xlsx"])
    if "ai_enrich" in kinds and "extract_text" not in kinds:
        stages.insert(0, {"type": "extract_text"})
    with serve_http(lambda request: build_chat_response({"terms": []})) as server:
        for stage in calls:
            stage["url"] = server.url + stage["url"]
        write_file(Path("job.toml"), tomli_w.dumps(tables))
        run = reshelve.Job.load("job.toml").run()
    assert run.ok, run.documents["reason"].drop_nulls().to_list()
    assert run.count("written")
    assert bool(server.requests) == bool(calls)


@pytest.mark.parametrize("page", find_pages("python"))
def test_python_blocks_run_in_order(page, workspace):
    workspace.tag()
    before, names = read_file_tree(workspace.folder), {}
    for block in find_blocks(page, "python"):
        code = compile(block.text, str(block), "exec")
        if not SERVER.search(block.text):
            exec(code, names)
    assert read_file_tree(workspace.folder).keys() > before.keys()


def find_anchors(path):
    titles = re.findall(r"^#+ (.+)", FENCE.sub("", path.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def find_links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", get_prose(page)))
    parts = (unquote(target).partition("#") for target in targets if ":" not in target)
    return [((PAGES[page].parent / (file or page)).resolve(), anchor) for file, _, anchor in parts]


def test_links_and_anchors_resolve():
    broken = [
        f"{page}: {path.name}#{anchor}"
        for page in PAGES
        for path, anchor in find_links(page)
        if not path.exists() or (anchor and anchor not in find_anchors(path))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    linked = {path.name for path, _ in find_links("README.md")}
    assert PAGES.keys() - linked == {"README.md"}
