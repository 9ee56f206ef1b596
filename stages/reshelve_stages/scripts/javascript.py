"""JavaScript, on QuickJS."""

import json
import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files

import quickjs

from reshelve_stages.scripts import literals
from reshelve_stages.scripts.document_api import Program, Reply, ScriptError

#: Has no newline, to preserve line numbers. The inner function lets a script declare `result`.
_SCRIPT_PREFIX = "(function (rd, jobId, jobRunId, result) { return function () { "
_SCRIPT_SUFFIX = "\n;return result } })"
_EXTENDS_BUILT_INS = re.compile(
    r"\b(?:Object|Function|Array|String|Number|Boolean|Date|RegExp|Error|Math|JSON|Map|Set)"
    r"(?:(?:\.prototype)?(?:\.\w+|\[[^]]*\])\s*(?:\|\||\?\?)?=(?!=)|\.prototype\s*,)"
)
_STACK_FRAME_PATTERN = re.compile(r"\n    at (?:.* \()?script:(\d+):\d+\)?(?=\n)")
_STACK_TRACE_PATTERN = re.compile(r"(?:\n    at .*)*\n(?:undefined)?\Z")


@cache
def _compile_resource(name: str) -> bytes:
    """Return the QuickJS bytecode of the package resource `name`."""
    source = files(__package__).joinpath(name).read_text("utf-8")
    return bytes(quickjs.Context().compile(source, name))


def _to_script_error(error: Exception) -> ScriptError:
    frame, message = (
        _STACK_FRAME_PATTERN.search(str(error)),
        _STACK_TRACE_PATTERN.sub("", str(error)),
    )
    line = int(frame[1]) if frame else None
    if message == "InternalError: interrupted":
        return ScriptError("time", line)
    # With no memory left for an error, QuickJS throws null.
    if message in ("null", "InternalError: string too long") or "Error: out of memory" in message:
        return ScriptError("memory", line)
    return ScriptError("error", line, message)


class JavascriptEngine:
    """Runs documents in one context with frozen built-ins; a new one costs ten script runs."""

    @staticmethod
    def strip_comments(source: str) -> str:
        return literals.strip_comments(source, r"//[^\n]*|/\*.*?\*/")

    @classmethod
    def find_static_errors(cls, source: str) -> list[str]:
        try:
            for text in (source, _SCRIPT_PREFIX + source + _SCRIPT_SUFFIX):
                quickjs.Context().compile(text, "script")
        except quickjs.JSException as error:
            script_error = _to_script_error(error)
            return [f"line {script_error.line or 1}: {script_error.message}"]
        return literals.find_unknown_method_errors(cls.strip_comments(source), "rd")

    def __init__(self, program: Program) -> None:
        self._program, self._setup = program, program.to_setup_json()
        self._script = quickjs.Context().compile(
            _SCRIPT_PREFIX + program.source + _SCRIPT_SUFFIX, "script"
        )
        self._reuses_context = not _EXTENDS_BUILT_INS.search(self.strip_comments(program.source))
        self._create_context()

    def _create_context(self) -> None:
        context = self._context = quickjs.Context()
        create_sandbox = context.eval_bytecode(_compile_resource("sandbox.js"))
        self._reset_globals = create_sandbox(float(self._program.now), self._reuses_context)
        create_runner = context.eval_bytecode(_compile_resource("document.js"))
        self._run_script = create_runner(
            self._setup, context.eval_bytecode(self._script), self._reset_globals
        )
        context.set_memory_limit(self._program.max_memory_bytes)
        context.set_time_limit(self._program.seconds)
        self._needs_new_context = False

    def run(self, document: str, texts: Mapping[str, str]) -> Reply:
        if self._needs_new_context:
            self._create_context()
        try:
            reply = json.loads(self._run_script(document, json.dumps(texts) if texts else "{}"))
        except quickjs.JSException as error:
            script_error = _to_script_error(error)
            self._needs_new_context = script_error.cause != "error" or not self._try_reset_globals()
            raise script_error from None
        self._needs_new_context = not reply.pop()
        return list(reply)

    def _try_reset_globals(self) -> bool:
        """Reset the global state, and return whether the context can be reused."""
        try:
            return bool(self._reset_globals())
        except quickjs.JSException:
            return False
