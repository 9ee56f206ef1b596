"""The stage that sends one HTTP request for each document."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Annotated, Any, ClassVar, Literal
from urllib.parse import quote, unquote, unquote_plus
from xml.sax.saxutils import escape

import polars as pl
from pydantic import BeforeValidator, Field, model_validator

from reshelve.errors import DocumentError, ErrorCode, Failure, Refused
from reshelve.expressions.conversion import Value, to_text
from reshelve.expressions.templates import split_template
from reshelve.options.base import NonEmptyStr
from reshelve.options.credentials import Credential, SecretUrl, mask_secrets
from reshelve.runtime.context import ERROR
from reshelve.schema import (
    FAILURE,
    PENDING_CALL_STAGE,
    STAT_COLUMNS,
)
from reshelve.stage import FINDING, ROW, Action, Context, Rule, Scope
from reshelve.stage_support.http_client import HttpClient
from reshelve.table import Table, fields
from reshelve.table.spill import SpillStore
from reshelve_stages.remote_call import CALL_ERROR, CallFailure, CallSpec, RemoteCallStage

STATUS = "httpStatus"
_SUCCESS_STATUSES = {*range(200, 209), 226}
_JSON_STRING_PATTERN = re.compile(r'"(?:[^"\\]|\\.)*(")?', re.DOTALL)
_SECRET_HEADER_PATTERN = re.compile("(?i)auth|cookie|key|password|secret|token")

#: Literal text, or the index of a value and the function that encodes it.
TemplatePart = str | tuple[int, Callable[[Any], str]]


def _parse_query_params(value: object) -> object:
    """Parse a dict or `a=1&b=2` into pairs. An `&` in quotes or in `&&` is not a separator."""
    if isinstance(value, dict):
        return [
            (str(name), json.dumps(item_value) if isinstance(item_value, bool) else str(item_value))
            for name, item_value in value.items()
        ]
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"\s*'[^']*=[^']*'\s*", value):
        value = value.strip()[1:-1]
    items = re.findall(r"(?:'[^']*'|#\{[^}]*\}|&&|[^&])+", value.strip().removeprefix("?"))
    partitions = (item.partition("=") for item in items)
    return [
        (unquote_plus(name), item_value if "'" in item_value else unquote(item_value))
        for name, _, item_value in partitions
    ]


class Http(Rule, RemoteCallStage):
    """Calls a URL for each document, once for each change to it. Adds httpStatus.

    In url, params, headers and body, `#{...}` is a document's value, escaped for its context.
    """

    #: GET or POST.
    method: Annotated[Literal["GET", "POST"], BeforeValidator(lambda name: str(name).upper())] = (
        "GET"
    )
    #: For the URL's query: a table, or text such as `a=1&name=#{rd.filename}`.
    params: Annotated[
        list[tuple[str, str]],
        BeforeValidator(_parse_query_params, json_schema_input_type=str | dict[str, Any]),
    ] = []
    #: The request body. If it starts with `{` or `[`, it is JSON.
    body: str | None = None
    #: Additional headers, as a table. `${NAME}` in one is read from the environment.
    headers: dict[NonEmptyStr, Credential] = {}
    #: For basic authentication.
    user: Credential | None = None
    #: Write it as `${NAME}`, to read it from the environment.
    password: Credential | None = None
    #: A bearer token, instead of `user` and `password`.
    token: Credential | None = None
    #: The timeout for the reply, in milliseconds.
    timeout_ms: Annotated[int, Field(ge=1, le=10**9)] = 30_000
    #: What happens to a document with no reply, or a status other than 200 to 208 or 226.
    action: Annotated[
        Action,
        BeforeValidator(
            lambda value: "audit" if value == "continue" else value,
            json_schema_input_type=Literal["continue"] | Action,
        ),
    ] = "fail"
    #: A field that stores the response body.
    field: NonEmptyStr | None = None

    finding_code: ClassVar[str] = ErrorCode.CALL_FAILED

    @model_validator(mode="after")
    def _validate_options(self) -> Http:
        if (self.user is None) != (self.password is None) or (self.user and self.token):
            raise ValueError("set either user and password, or token")
        if re.match(r"[^/]*//[^/?]*#\{", self.url.reveal()):
            raise ValueError(
                "url: the host may not depend on the document; use a literal host name"
            )
        for name in self.headers:
            if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
                raise ValueError(f'headers: "{name}" is not a valid header name; rename it')
        return self

    def decide(self, documents: Table, context: Context) -> Table:
        scope = Scope(documents.schema, context)
        values: list[pl.Expr] = []

        def parse_template(
            text: str, option: str, select_encoder: Callable[[str], Callable[[Any], str]]
        ) -> Any:
            """Split `text` into parts. `select_encoder` receives the text that precedes a value."""
            parts: list[TemplatePart] = []
            try:
                for part in split_template(text, scope):
                    if isinstance(part, Value):
                        encoder = select_encoder(
                            "".join(
                                previous if isinstance(previous, str) else "0" for previous in parts
                            )
                        )
                        is_typed = encoder is _encode_json and part.kind in (
                            "integer",
                            "decimal",
                            "boolean",
                        )
                        values.append(part.expr if is_typed else to_text(scope, part))
                        parts.append((len(values) - 1, encoder))
                    else:
                        parts.append(part)
            except Refused as error:
                error.errors = error.with_origin(option).errors
                raise
            return parts

        headers = {name.title(): value.reveal() for name, value in self.headers.items()}
        body, content_type = None, headers.get("Content-Type", "")
        if self.body is not None:
            body = parse_template(self.body, "body", partial(_select_body_encoder, content_type))
            sample = "".join(part if isinstance(part, str) else "0" for part in body)
            headers.setdefault("Content-Type", _detect_content_type(sample))
        request_template = (
            parse_template(self.url.reveal(), "url", lambda _: _encode_url_value),
            [
                (name, parse_template(value, "params", lambda _: _encode_plain))
                for name, value in self.params
            ],
            {
                name: parse_template(value, "headers", lambda _: _encode_header_value)
                for name, value in headers.items()
            },
            body,
        )
        value_columns = {f"_value{index}": value for index, value in enumerate(values)}
        result_schema = {STATUS: pl.Int64()}
        reply_column = self.field and fields.validate_new_field(self.field, result_schema, "reply")
        call_spec = CallSpec(
            self.name or "http",
            context.cache,
            json.dumps(["http", context.job_name, self.name, self.method, bool(reply_column)]),
            result_schema | ({reply_column: pl.String()} if reply_column else {}),
            partial(_build_requests, scope, value_columns, request_template),
            self._send_request,
            self.timeout_ms / 1000,
            stop_if_unresponsive=self.action != "audit",
            # Rotating a credential must not repeat the calls.
            get_request_key=self._serialize_without_secrets,
        )
        input_columns = {ROW, "id", *STAT_COLUMNS, *scope.get_input_columns(value_columns)}
        results = self._execute_calls(documents.select(sorted(input_columns)), call_spec, context)
        if self.action == "audit" and (
            failure_count := results.count(pl.col(CALL_ERROR).is_not_null())
        ):
            context.warn(f"failed calls by {call_spec.label}: {failure_count:,}")
        output_columns = [
            ROW,
            *call_spec.result_schema,
            ERROR,
            *([PENDING_CALL_STAGE] if context.dry_run else []),
        ]
        return results.select({name: name for name in output_columns} | {FINDING: CALL_ERROR})

    @cached_property
    def _url_secrets(self) -> list[str]:
        """The values of the environment variables that the URL uses as a password or key."""
        return list(self.url.expand_with_placeholders()[1].values())

    def _serialize_without_secrets(self, request: Sequence[Any]) -> str:
        """Return `request` as JSON with its secrets masked, for use as a cache key."""
        document, url, params, headers, body = request
        masked_headers = {
            name.title(): SecretUrl(header.template).mask_in(headers[name.title()])
            for name, header in self.headers.items()
        }
        return json.dumps(
            [document, mask_secrets(self._url_secrets, url), params, headers | masked_headers, body]
        )

    def _send_request(
        self, client: HttpClient, request: Sequence[Any]
    ) -> tuple[Any, ...] | CallFailure:
        """Send `request`; return its status and, with `field`, the body with secrets masked."""
        _, url, params, headers, body = request
        if params:
            query = "&".join(
                f"{quote(name, safe='')}={quote(value, safe='')}" for name, value in params
            )
            url = url.partition("#")[0]
            url += ("&" if "?" in url else "?") + query
        if self.token:
            headers = headers | {"Authorization": f"Bearer {self.token.reveal()}"}
        credentials = (
            (self.user.reveal(), self.password.reveal()) if self.user and self.password else None
        )
        reply = client.send(
            self.method,
            url,
            idempotent=self.method == "GET",
            basic_auth=credentials,
            headers=headers,
            content=body and body.encode(),
        )
        status, text = reply.status, reply.text
        for secret in filter(None, (self.password, self.token)):
            text = secret.mask_in(text)
        text = mask_secrets(self._url_secrets, text)
        for name, header in self.headers.items():
            if _SECRET_HEADER_PATTERN.search(name):
                text = SecretUrl(header.template).mask_in(header.mask_in(text))
        values = (status, text.replace("\0", "")) if self.field else (status,)
        if status in _SUCCESS_STATUSES:
            return values
        return CallFailure(f"the server returned {reply.format_status()}", values)


def _build_requests(
    scope: Scope, value_columns: dict[str, pl.Expr], request_template: Any, frame: pl.DataFrame
) -> Any:
    """Render `request_template` for each row of `frame`; an invalid row yields a `Failure`."""
    url, params, headers, body = request_template
    evaluated_rows = scope.apply(
        Table.of([frame], SpillStore()), value_columns or {"_none": pl.col("id")}, quiet=True
    )
    results = evaluated_rows.with_nulls({ERROR: FAILURE}).collect(
        [ERROR, "id", *STAT_COLUMNS, *value_columns]
    )

    def build_request(row: tuple[Any, ...]) -> Any:
        document, values = row[1 : 2 + len(STAT_COLUMNS)], row[2 + len(STAT_COLUMNS) :]

        def render_template(parts: list[TemplatePart]) -> str:
            return "".join(
                part if isinstance(part, str) else part[1](values[part[0]]) for part in parts
            )

        if row[0]:
            return Failure(ErrorCode(row[0]["code"]), row[0]["message"])
        try:
            query = [(name, render_template(value)) for name, value in params]
            rendered_headers = {name: render_template(value) for name, value in headers.items()}
            return (
                document,
                render_template(url),
                query,
                rendered_headers,
                body and render_template(body),
            )
        except DocumentError as error:
            return Failure(error.code, str(error))

    return list(map(build_request, results.iter_rows()))


def _encode_plain(value: str | None) -> str:
    return value or ""


def _encode_url_value(value: str | None) -> str:
    if value in (".", ".."):
        raise DocumentError(
            "a value is a dot segment, which would change the URL's path", ErrorCode.INVALID_VALUE
        )
    return quote(value or "", safe="")


def _encode_header_value(value: str | None) -> str:
    return re.sub(r"[\x00-\x1f\x7f]", " ", value or "").strip()


def _encode_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _select_body_encoder(content_type: str, prefix: str) -> Callable[[Any], str]:
    """Return the encoder for a value that follows `prefix` in a body of `content_type`."""
    if prefix.lstrip()[:1] in ("{", "["):
        string_matches = list(_JSON_STRING_PATTERN.finditer(prefix))
        is_in_string = string_matches and string_matches[-1][1] is None
        return (lambda value: _encode_json(value or "")[1:-1]) if is_in_string else _encode_json
    if prefix.lstrip().startswith("<"):
        return lambda value: escape(value or "", {'"': "&quot;", "'": "&apos;"})
    return (
        (lambda value: quote(value or "", safe=""))
        if "form-urlencoded" in content_type
        else _encode_plain
    )


def _detect_content_type(body: str) -> str:
    """Return the media type of `body`; raise `Refused` if it is malformed JSON."""
    first_character = body.lstrip()[:1]
    if first_character not in ("{", "["):
        return "application/xml" if first_character == "<" else "text/plain; charset=utf-8"
    try:
        json.loads(body)
    except ValueError as error:
        raise Refused(f"body: invalid JSON: {error}") from None
    return "application/json"
