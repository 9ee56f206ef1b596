"""Lua 5.4, on lupa."""

import json
import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files

from lupa.lua54 import LuaError, LuaMemoryError, LuaRuntime

from reshelve_stages.scripts import literals
from reshelve_stages.scripts.document_api import ERROR_KEY, Program, Reply, ScriptError

#: On the script's first line. Compiled once, it then runs with new globals for each document.
_SCRIPT_PREFIX = "local _ENV = ...; "
_ERROR_LOCATION_PATTERN = re.compile(r'^(?:script|\[string "<python>"\]):(\d+): ')


@cache
def _read_resource(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _create_runtime() -> LuaRuntime:
    return LuaRuntime(register_eval=False, register_builtins=False, max_memory=0)


class LuaEngine:
    @staticmethod
    def strip_comments(source: str) -> str:
        return literals.strip_comments(source, r"--\[(?P<level>=*)\[.*?\](?P=level)\]|--[^\n]*")

    @classmethod
    def find_static_errors(cls, source: str) -> list[str]:
        check_syntax = _create_runtime().eval(
            r"""function(source)
                local _, message = load(source, "=script", "t")
                return message and (message:gsub("[\128-\255]", "?"))
            end"""
        )
        if syntax_error := check_syntax(_SCRIPT_PREFIX + source):
            return [_ERROR_LOCATION_PATTERN.sub(r"line \1: ", syntax_error)]
        code = cls.strip_comments(source)
        if not re.search(r"\bhandler\b", code) or re.search(r"local\s+function\s+handler\b", code):
            return [
                "the script defines no global handler; write function handler(document) ... end"
            ]
        return literals.find_unknown_method_errors(code, "document")

    def __init__(self, program: Program) -> None:
        self._lua, self._max_memory_bytes = _create_runtime(), program.max_memory_bytes
        setup = self._lua.table_from(json.loads(program.to_setup_json()), recursive=True)
        sandbox = self._lua.execute(
            _read_resource("sandbox.lua"), setup, _SCRIPT_PREFIX + program.source
        )
        self._run_script = self._lua.execute(
            _read_resource("document.lua"), setup, sandbox, ERROR_KEY
        )

    def run(self, document: str, texts: Mapping[str, str]) -> Reply:
        non_null_values = {
            key: value for key, value in json.loads(document).items() if value is not None
        }
        # Running out of memory outside a call would abort the process.
        self._lua.set_max_memory(0)
        arguments = (
            self._lua.table_from(non_null_values, recursive=True),
            self._lua.table_from(texts),
        )
        self._lua.set_max_memory(self._max_memory_bytes)
        try:
            reply: Reply = list(self._run_script(*arguments) or ())
        except LuaMemoryError:
            raise ScriptError("memory") from None
        except LuaError as error:
            raise ScriptError(
                "error", None, _ERROR_LOCATION_PATTERN.sub("", str(error).partition("\n")[0])
            ) from None
        if reply and reply[0] == ERROR_KEY:
            line, message = int(reply[1]) if reply[1] else None, reply[2]
            if message is None:
                raise ScriptError("time", line)
            if message.endswith("not enough memory"):
                raise ScriptError("memory", line)
            raise ScriptError("error", line, _ERROR_LOCATION_PATTERN.sub("", message))
        return reply
