import os
import signal
from datetime import UTC, date, datetime
from decimal import Decimal

import polars as pl
import pytest

import reshelve
from fixtures.support import get_column_by_path
from reshelve.engine.transform.pipeline import StagePipeline, add_missing_columns
from reshelve.execution.pool import WorkerPool
from reshelve.runtime.context import BatchLimits, Context
from reshelve.table import Table
from reshelve.table.spill import SpillStore
from reshelve_stages import ExtractText, Filter, Javascript, Lua
from reshelve_stages.scripts.lua import LuaEngine

pytestmark = pytest.mark.quick

NOW = datetime(2024, 5, 6, 7, 8, 9, tzinfo=UTC)
PAST_TIME = datetime(2020, 1, 2, 3, 4, 5, 678901, tzinfo=UTC)


def build_lua_stage(body, **options):
    return Lua(script=f"function handler(rd) {body}\nend", **options)


@pytest.fixture(params=["javascript", "lua"])
def script_stage_factory(request):
    """A function that builds a stage in each language; Lua defaults to `source` with colon
    calls.
    """

    def build_stage(source, lua_source=None, **options):
        if request.param == "javascript":
            return Javascript(script=source, **options)
        return build_lua_stage(lua_source or source.replace("rd.", "rd:"), **options)

    return build_stage


@pytest.fixture(scope="module")
def stage_runner():
    """A function that applies a stage like `pipe`, with one worker shared by all tests."""
    workers = WorkerPool(1)

    def run_stage(stage, sizes=None, **columns):
        sizes = sizes or BatchLimits()
        scratch = SpillStore(None, sizes.batch_rows)
        context = Context(
            now=NOW, sizes=sizes, scratch=scratch, workers=workers, job_name="j", run_label="r"
        )
        frame = pl.DataFrame({"name": "a.txt", "path": "/p", "kind": "file", **columns})
        table = add_missing_columns(Table.of([frame], scratch))
        return StagePipeline([stage], [], None, context).apply(table).documents.collect()

    yield run_stage
    workers.close()


def test_fixed_columns_are_read_and_set(stage_runner, script_stage_factory):
    stage = script_stage_factory("""
        rd.addSingleField("was", rd.getFileName()); rd.setFileName('報告 😀.pdf')
        rd.addSingleField('from', rd.getParentPath()); rd.setPath('x//y/')
        rd.setObjectType(rd.getMimeType()); rd.setMimeType(rd.getReference())
        rd.setCreatedDate(rd.getModifiedDate()); rd.setModifiedDate('2001-02-03T04:05:06+01:00')
        rd.addSingleField('bytes', rd.getFileLength()); rd.addSingleField('now', rd.getFileName())
        rd.addSingleField('job', jobId); rd.addSingleField('run', jobRunId)
    """)
    timestamp = PAST_TIME.replace(microsecond=0)
    result = stage_runner(stage, id="i", mime_type="m", modified=[timestamp], size=2**40)
    expected = {
        "was": "a.txt",
        "name": "報告 😀.pdf",
        "now": "報告 😀.pdf",
        "from": "/p",
        "path": "/x/y",
        "object_type": "m",
        "mime_type": "i",
        "bytes": str(2**40),
        "field.job": "j",
        "run": "r",
        "created": timestamp,
        "modified": datetime(2001, 2, 3, 3, 5, 6, tzinfo=UTC),
        "reason": None,
    }
    assert result.select(*expected).row(0, named=True) == expected


def test_fields_are_read_added_and_removed(stage_runner, script_stage_factory):
    stage = script_stage_factory("""
        rd.addField('tags', rd.getFieldValue('OWNER')); rd.addMultiField('tags', 3 / 1)
        rd.deleteField('tags', 'old'); rd.removeField('gone'); rd.removeField('never')
        rd.addField('owner', true); rd.setFieldValue('n', rd.countField('tags'))
        rd.setFieldValue('has', rd.hasField('gone'))
        rd.setFieldValue('name', rd.getFieldValue('x'))
    """)
    result = stage_runner(stage, owner=["ann", None], tags=[["old", "kept"], None], gone=[1, 2])
    assert result.select("tags", "owner", "gone", "n", "has", "field.name", "name").rows() == [
        (["kept", "ann", "3"], ["ann", "true"], None, "3", "false", None, "a.txt"),
        (["3"], ["true"], None, "1", "false", None, "a.txt"),
    ]


def test_multiple_values_are_array_in_javascript_and_multiple_results_in_lua(
    stage_runner, script_stage_factory
):
    stage = script_stage_factory(
        "rd.setFieldValues('b', rd.getFieldValues('a').concat(rd.getFieldNames()))",
        "rd:setFieldValues('b', {rd:getFieldValues('a')}) rd:addField('b', {rd:getFieldNames()})",
    )
    assert stage_runner(stage, a=[["x", None, "y"]], z=[None])["b"].item()[:3].to_list() == [
        "x",
        "y",
        "a",
    ]


TYPED_COLUMNS = {
    "big": pl.Series([2**62 + 1] * 2),
    "ratio": pl.Series([0.1 + 0.2] * 2),
    "flag": pl.Series([True] * 2),
    "time": pl.Series([PAST_TIME] * 2),
    "day": pl.Series([date(2020, 1, 2)] * 2),
    "money": pl.Series([Decimal("1.10")] * 2),
    "counts": pl.Series([[1, None]] * 2),
    "empty": pl.Series([[]] * 2, dtype=pl.List(pl.String)),
    "blob": pl.Series([b"\xff"] * 2),
    "pair": pl.Series([{"a": 1}] * 2),
    "lines": pl.Series(['a\n\u2028"\\\0'] * 2),
    "modified": pl.Series([PAST_TIME] * 2),
}


def test_fields_keep_types_and_unmodified_values(stage_runner, script_stage_factory):
    source = """rd.setFieldValue('big', '9007199254740993'); rd.setFieldValue('ratio', 1.5)
        rd.setFieldValue('flag', false); rd.setFieldValue('time', '2001-01-01')
        rd.setModifiedDate(0)
        rd.setFieldValue('day', '2001-01-01'); rd.setFieldValue('money', '2.5')
        rd.addField('counts', 7); rd.addField('empty', rd.getFieldValue('lines'))"""
    stage = script_stage_factory(
        f"if (rd.getFileName() == 'b') {{ {source} }}",
        f"if rd:getFileName() == 'b' then {source.replace('rd.', 'rd:')} end",
    )
    result = stage_runner(stage, name=["a", "b"], **TYPED_COLUMNS).select(*TYPED_COLUMNS)
    assert result.schema == pl.DataFrame(TYPED_COLUMNS).schema
    assert result[0].equals(pl.DataFrame(TYPED_COLUMNS)[0])
    assert result.row(1) == (
        *(2**53 + 1, 1.5, False, datetime(2001, 1, 1, tzinfo=UTC), date(2001, 1, 1)),
        *(
            Decimal("2.5"),
            [1, 7],
            [TYPED_COLUMNS["lines"][0]],
            b"\xff",
            {"a": 1},
            TYPED_COLUMNS["lines"][0],
        ),
        datetime(1970, 1, 1, tzinfo=UTC),
    )


@pytest.mark.parametrize(
    ("source", "lua_source", "reason"),
    [
        ("rd.setFieldValue('n', 'x')", None, 'n has type Int64, and cannot be set to "x"'),
        ("rd.setModifiedDate('soon')", None, 'modified is "soon", which is not an ISO 8601 date'),
        ("rd.setFileName(' ')", None, "the new name is empty"),
        ("rd.setPath(rd.getFieldValue('x'))", None, '"path" requires a value'),
        ("\nrd.addField(rd.getFileName(), 1)", None, 'line 2: .*"a.txt" is not a field of the job'),
        (
            "rd.setFieldValue('x', {a: 1})",
            "rd:setFieldValue('x', {a = 1})",
            "accepts only text, numbers",
        ),
        ("rd.setFieldValue('x', [1, 2])", "rd:setFieldValue('x', {1, 2})", "is single-valued"),
        ("rd.setFileName('😀'[0])", "rd:setFileName(('é'):sub(1, 1))", "truncated character"),
        ("\n\nthrow new Error('no é')", "\n\nerror('no é')", "at line 3: (Error: )?no é$"),
        ("throw '😀'[0]", "error(('é'):sub(1, 1))", "the script failed"),
        ("throw {toString() { throw 1 }}", "error({})", "the script failed"),
        ("\nrd.getFieldValue('x').trim()", "\nrd:getFieldValue('x'):upper()", "at line 2"),
        ("function f() { f() } f()", "local function f() f() end f()", "stack"),
    ],
)
def test_failure_reason_has_message_and_line(
    stage_runner, script_stage_factory, source, lua_source, reason
):
    result = stage_runner(script_stage_factory(source, lua_source), n=[1])
    assert result["outcome"].item() == "failed"
    assert result["reason"].str.contains(reason).item(), result["reason"].item()


def test_only_false_result_skips_document(stage_runner):
    for script in ("result = X", "var result = X", "let result = X // end", "#!js\nresult = X"):
        stage = Javascript(script=script.replace("X", "eval(rd.getFileName())"))
        result = stage_runner(stage, name=["false", "true", "null", "undefined"])
        assert result["outcome"].to_list() == ["skipped", None, None, None]
    stage = build_lua_stage("if rd:hasField('x') then return rd:getFieldValue('x') == 'true' end")
    assert stage_runner(stage, x=[False, True, None])["outcome"].to_list() == [
        "skipped",
        None,
        None,
    ]


@pytest.mark.parametrize(
    ("language", "statement", "reason"),
    [
        (Javascript, "for (;;) try { for (;;); } catch (e) {}", "timed out after 0.1 s"),
        (Javascript, "\n/(a+)+$/.test('a'.repeat(50) + '!')", "timed out after 0.1 s, near line 2"),
        (Javascript, "Array.prototype.indexOf.call({length: 2 ** 52}, 1)", "timed out after 0.1 s"),
        (Javascript, "var a = []; for (;;) a.push({})", "memory limit of 4 MB"),
        (Javascript, "'x'.repeat(5e7)", "memory limit of 4 MB"),
        (Lua, "\nwhile true do pcall(function() while true do end end) end", "0.1 s, near line 2"),
        (
            Lua,
            "local function f() while true do end end while 1 do xpcall(f, f) end",
            "near line 1",
        ),
        (Lua, "(('a'):rep(200)):find(('a-'):rep(20) .. 'b')", "timed out after 0.1 s"),
        (Lua, "local a = {} while true do a[#a + 1] = {} end", "memory limit of 4 MB"),
        (Lua, "local a = ('x'):rep(5e7)", "memory limit of 4 MB"),
    ],
)
def test_timeout_or_memory_overrun_fails_only_its_document(
    stage_runner, language, statement, reason
):
    limits = {"timeout": 0.1 if "MB" not in reason else 5, "memory": "4 MB"}
    if language is Lua:
        stage = build_lua_stage(
            f"rd:setPath('/q') if rd:getFileName() == 'b' then {statement} end", **limits
        )
    else:
        script = f"rd.setPath('/q'); if (rd.getFileName() == 'b') {{ {statement} }}"
        stage = Javascript(script=script, **limits)
    result = stage_runner(stage, name=["a", "b", "c"])
    assert result.select("outcome", "path").rows() == [(None, "/q"), ("failed", "/p"), (None, "/q")]
    assert reason in result["reason"][1]


def test_crash_fails_only_its_document(stage_runner, monkeypatch):
    class CrashingEngine(LuaEngine):
        def run(self, document, texts):
            if '"name":"b"' in document:
                os.kill(os.getpid(), signal.SIGTERM)
            return super().run(document, texts)

    monkeypatch.setattr(Lua, "_get_engine_class", lambda self: CrashingEngine)
    result = stage_runner(build_lua_stage("rd:setPath('/q')"), name=["a", "b", "c"])
    assert result["path"].to_list() == ["/q", "/p", "/q"]
    assert result["reason"].to_list() == [None, "the script crashed the worker process", None]


def test_sandbox_hides_system_apis_and_fixes_clock(stage_runner, script_stage_factory):
    stage = script_stage_factory(
        "rd.setFieldValues('found', [typeof std, typeof os, typeof require, typeof fetch,"
        " typeof Java, typeof Math.random].filter(t => t != 'undefined'));"
        "rd.setCreatedDate(new Date()); rd.setModifiedDate(Date.now())",
        """for _, name in ipairs{'io', 'python', 'require', 'package', 'debug', 'load', 'dofile',
            'loadfile', 'execute', 'getenv', 'remove', 'exit', 'random'} do
          if _G[name] or os[name] or math[name] then rd:addField('found', name) end
        end
        rd:setCreatedDate(os.time()) rd:setModifiedDate(os.date('!%Y-%m-%dT%H:%M:%SZ'))""",
    )
    assert stage_runner(stage).select("found", "created", "modified").row(0) == (None, NOW, NOW)


@pytest.mark.parametrize(
    "target_object",
    [
        "globalThis",
        "rd",
        "rd.getPath",
        "Object.getPrototypeOf(rd)",
        "Math",
        "Date",
        "({}).toString",
        "[].__proto__",
        "[].values().__proto__",
        "(function* () {}).__proto__",
        "arguments.callee",
        "Object.defineProperty(globalThis, 'fixed', {value: globalThis.fixed || {}}).fixed",
        "(globalThis[0] ??= {})",
    ],
)
def test_javascript_state_does_not_leak_between_documents(stage_runner, target_object):
    script = f"""var h = {target_object}; rd.setFileName('seen ' + h.seen); h.seen = 1;
        if (rd.hasField('bad')) throw new Error()"""
    result = stage_runner(Javascript(script=script), bad=[None, 1, None, None])
    assert result["name"].to_list() == ["seen undefined", "a.txt", *["seen undefined"] * 2]


@pytest.mark.parametrize(
    "target_object", ["_G", "rd", "string", "os", "top", "getmetatable('') or {}"]
)
def test_lua_state_does_not_leak_between_documents(stage_runner, target_object):
    script = f"""local top = {{}}
        function handler(rd)
            local h = {target_object} rd:setFileName(tostring(h.seen)) h.seen = 1 end"""
    assert stage_runner(Lua(script=script), n=[1, 2])["name"].to_list() == ["nil", "nil"]


def test_script_can_extend_built_ins(stage_runner, script_stage_factory):
    stage = script_stage_factory(
        """if (!''.shout) String.prototype.shout = function () { return this.toUpperCase() }
        else throw 1; Array.prototype.toJSON = function () { return 5 }
        rd.setFileName(rd.getFileName().shout())""",
        """assert(not ('').shout) function string.shout(s) return s:upper() end
        rd:setFileName(rd:getFileName():shout())""",
    )
    assert stage_runner(stage, name=["a", "b"])["name"].to_list() == ["A", "B"]


def test_frozen_built_ins_do_not_block_ordinary_javascript(stage_runner):
    script = """counts = {}; counts['constructor'] = 1; e = new Error(); e.name = 'Mine'
        function A() {} A.prototype.toString = function () { return 'A' }
        rd.setFileName([counts.constructor, e.name, new A(), [1].map(String)].join())"""
    assert stage_runner(Javascript(script=script))["name"].item() == "1,Mine,A,1"


def test_lua_table_iteration_order_is_deterministic(stage_runner):
    stage = build_lua_stage("""local t = {7, 8, e = 1, d = 1, c = 1, b = 1, a = 1}
        for k in pairs(t) do rd:addField('x', k) end for k in next, t do rd:addField('x', k) end""")
    assert "".join(stage_runner(stage)["x"].item()) == "12abcde" * 2


def test_result_does_not_depend_on_batch_size(stage_runner, script_stage_factory):
    stage = script_stage_factory(
        "rd.addField('a', rd.getFileName()); rd.addField('a', 2); rd.addField('a', 3)"
    )
    names = [str(n) for n in range(23)]
    result = stage_runner(stage, BatchLimits(batch_rows=7, task_files=1), name=names)
    assert result["a"].to_list() == [[name, "2", "3"] for name in names]


@pytest.mark.parametrize(
    ("language", "options", "expected_message"),
    [
        (Javascript, {"script": "1\nfoo(]"}, "script: line 2: SyntaxError"),
        (Javascript, {"script": "}}); (function () { {"}, "script: line 1: SyntaxError"),
        (Javascript, {"script": "\nrd.getFilename()"}, 'line 2: .*did you mean "getFileName"'),
        (Lua, {"script": "function handler(d)\nx = = 1 end"}, "script: line 2: unexpected symbol"),
        (
            Lua,
            {"script": "function handler(document) document:insertXml() end"},
            'no method "insertXml"',
        ),
        (Lua, {"script": "-- handler\nreturn true"}, "no global handler"),
        (Lua, {"script": " "}, "the script is empty"),
        (Lua, {"file": "missing.lua"}, "missing.lua: cannot read the file"),
        (Lua, {}, "either script or file"),
    ],
)
def test_invalid_script_is_refused(language, options, expected_message):
    with pytest.raises(reshelve.Refused, match=expected_message):
        language(**options)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_script_file_supports_bom_and_utf16(stage_runner, tmp_path, encoding):
    script = "function handler(d) -- é\r\n  error('é')\r\nend\r\n"
    (tmp_path / "s.lua").write_bytes(script.encode(encoding))
    assert (
        stage_runner(Lua(file=tmp_path / "s.lua"))["reason"].item()
        == "the script failed at line 2: é"
    )


def test_added_fields_are_known_before_run(share):
    script = """// rd.addSingleField('comment', 1)
        rd.addSingleField('Kind', rd.getSingleField('ex:upper'))
        rd.addMultiField('by' + 'Name', 2)"""
    stage = Javascript(script=script, fields="byName")
    mappings = [
        {"source": "byName", "target": "ex:n"},
        {"expression": "toUpperCase('#{rd.filename}')", "target": "ex:upper"},
    ]
    share.put({"a": "1", "b": "2"}).run(stage, Filter(keep="'#{Kind}' == 'A'"), mappings=mappings)
    assert set(share.delivered()) == {"a"}
    assert share.sidecar("a")["ex:n"] == "2"
    with pytest.raises(reshelve.Refused, match='no field "comment"'):
        share.run(stage, Filter(keep="#{comment}"))
    with pytest.raises(reshelve.Refused, match="add an earlier extract_text stage"):
        share.run(build_lua_stage("rd:getContent()"))


def test_field_with_only_run_id_or_time_causes_no_rewrite(share):
    script = "rd.addSingleField('run', jobRunId); rd.addSingleField('at', new Date()); "
    share.put({"a": "1"})
    mappings = [{"source": name, "target": f"ex:{name}"} for name in ("run", "at", "n")]
    outcomes = [
        get_column_by_path(
            share.run(Javascript(script=f"{script} rd.addField('n', {n})"), mappings=mappings)
        )
        for n in (1, 1, 2)
    ]
    assert [outcome["a"] for outcome in outcomes] == ["written", "unchanged", "written"]


def test_text_is_loaded_on_request_and_not_quoted_in_reasons(share, script_stage_factory):
    stage = script_stage_factory(
        """var text; try { text = rd.getContent() } catch (e) {} rd.addSingleField('n', text.length)
        if (rd.getFileName() == 'b.txt') throw new Error(text)
        if (rd.getFileName() == 'c.txt') rd.setModifiedDate(text)
        if (rd.getFileName() == 'd.txt') rd.addField(text, 1)""",
        """local _, text = pcall(rd.getContent, rd) rd:setFieldValue('n', #text)
        if rd:getFileName() == 'b.txt' then error(text) end
        if rd:getFileName() == 'c.txt' then rd:setModifiedDate(text) end
        if rd:getFileName() == 'd.txt' then rd:addField(text, 1) end""",
    )
    run = share.put({f"{n}.txt": "secret" for n in "abcd"}).tag(ExtractText(), stage)
    reasons = get_column_by_path(run, "reason")
    assert get_column_by_path(run, "n")["a.txt"] == str(len("secret\n"))
    assert list(get_column_by_path(run).values()).count("failed") == 3
    assert "line 2" in reasons["b.txt"]
    assert "fields option" in reasons["d.txt"]
    assert "secret" not in str(reasons)


def test_script_runs_in_notebook():
    frame = pl.DataFrame({"name": ["a", "b"], "content": ["one", None]})
    result = frame.pipe(build_lua_stage("rd:setFileName(rd:getContent():upper() .. jobId)"))
    assert result.select("name", "outcome").rows() == [("ONE", None), ("b", "failed")]


def test_null_list_items_are_dropped_without_losing_values(script_stage_factory, stage_runner):
    stage = script_stage_factory(
        "rd.addField('v', [null, 'a', null, 'b'])", "rd:addField('v', {nil, 'a', nil, 'b'})"
    )
    assert stage_runner(stage)["v"].to_list() == [["a", "b"]]
