import json
import re
import threading
from itertools import pairwise

import pytest

import reshelve
from fixtures.http_server import build_chat_response, build_term_list, serve_http
from fixtures.support import (
    build_html_with_image,
    build_zip_bytes,
    get_column_by_path,
    read_file_tree,
    render_text_image,
    require_program,
    run_cli,
)

TEXT = {"type": "extract_text"}
REDACT = {"type": "redact"}


def build_enrich_stage(server, **options):
    return {"type": "ai_enrich", "url": server.url + "/v1", "model": "m", **options}


def respond_with_names(request):
    """Return a chat response that lists each "Mx Name" in the user prompt of `request`."""
    return build_chat_response(
        build_term_list(*re.findall(r"Mx [A-Z]\w+\b(?=\W)", request.json["messages"][1]["content"]))
    )


def read_replies(run, field="redaction"):
    return {
        path: file and open(file).read() for path, file in get_column_by_path(run, field).items()
    }


def test_terms_are_requested_once_and_not_in_dry_run(share, monkeypatch):
    monkeypatch.setenv("KEY", "sk-private")
    share.put({"Mx Abara.txt": "Dear Mx Okoye, hello", "b.txt": "nobody"})
    with serve_http(respond_with_names) as server:
        stage = build_enrich_stage(server, api_key="${KEY}", options={"temperature": 0})
        dry_run = share.run(TEXT, stage, output=REDACT, dry_run=True)
        assert (server.requests, set(get_column_by_path(dry_run).values())) == ([], {"planned"})
        assert get_column_by_path(dry_run, "reason")["b.txt"].startswith(
            "the outcome depends on an external call"
        )
        share.run(TEXT, stage, output=REDACT)
        assert (
            get_column_by_path(share.run(TEXT, stage, output=REDACT, dry_run=True), "reason")[
                "b.txt"
            ]
            is None
        )
        assert set(get_column_by_path(share.run(TEXT, stage, output=REDACT)).values()) == {
            "unchanged"
        }
    assert share.delivered() == {"███.txt": b"Dear ***, hello", "b.txt": b"nobody"}
    first, _ = server.requests
    assert (first.path, first.headers["Authorization"]) == (
        "/v1/chat/completions",
        "Bearer sk-private",
    )
    assert {key: first.json[key] for key in ("model", "max_tokens", "temperature")} == {
        "model": "m",
        "max_tokens": 4000,
        "temperature": 0,
    }
    assert first.json["response_format"] == {"type": "json_object"}
    assert b"sk-private" not in b"".join(read_file_tree(share.history).values())


def test_long_text_is_chunked_without_losing_boundary_terms(share):
    people = [f"Mx A{n:04}" for n in range(700)]
    share.put({"a.txt": ", ".join(people) + "."})
    with serve_http(respond_with_names) as server:
        run = share.tag(
            TEXT, build_enrich_stage(server, max_characters=1200, user_prompt="'#{field.content}'")
        )
        assert (
            max(len(request.json["messages"][1]["content"]) for request in server.requests) <= 1200
        )
        assert [
            term["target_text"] for term in json.loads(read_replies(run)["a.txt"])["terms"]
        ] == people
        server.requests.clear()
        prefix_prompt = "substring('#{content}', 0, 9)"
        share.tag(
            TEXT,
            build_enrich_stage(
                server, max_characters=1200, user_prompt=prefix_prompt, system_prompt="'s'"
            ),
        )
        assert [request.json["messages"][1]["content"] for request in server.requests] == [
            "Mx A0000,"
        ]


@pytest.mark.parametrize(
    ("invalid_response", "expected_message"),
    [
        (build_chat_response(build_term_list("x"), "length"), "truncated"),
        (build_chat_response('{"terms": [{"target_text": "Mx Ok'), "invalid"),
        (build_chat_response({"people": ["Mx Okoye"]}), 'has no "terms" array'),
        (build_chat_response({"terms": ["Mx Okoye"]}), "target_text"),
        ((200, "<html>Mx Okoye"), "invalid"),
        ((500, "Mx Okoye"), "returned 500"),
        (None, "was interrupted"),
    ],
)
def test_invalid_reply_is_retried_then_fails_document(share, invalid_response, expected_message):
    share.put({"a.txt": "Mx Okoye."})
    with serve_http(
        lambda request: (
            invalid_response if len(server.requests) <= 3 else respond_with_names(request)
        )
    ) as server:
        reason = get_column_by_path(
            share.run(TEXT, build_enrich_stage(server, retries=1), output=REDACT), "reason"
        )["a.txt"]
        assert (expected_message in reason, "Okoye" in reason, len(server.requests)) == (
            True,
            False,
            2,
        )
        assert share.run(TEXT, build_enrich_stage(server, retries=1), output=REDACT).ok
    assert share.delivered() == {"a.txt": b"***."}


def test_calls_are_concurrent_and_respect_rate_limit_and_retry_after(share):
    share.put({f"{n}.txt": "x" for n in range(4)})
    barrier = threading.Barrier(4, timeout=20)
    with serve_http(lambda request: (barrier.wait(), respond_with_names(request))[1]) as server:
        assert share.tag(TEXT, build_enrich_stage(server)).ok
    rate_limited_response = (429, "", {"Retry-After": "1"})
    with serve_http(
        lambda request: (
            rate_limited_response if len(server.requests) == 1 else respond_with_names(request)
        )
    ) as server:
        assert share.tag(TEXT, build_enrich_stage(server, rate_limit=5, concurrency=1)).ok
    intervals = [current.at - previous.at for previous, current in pairwise(server.requests)]
    assert (len(intervals), intervals[0] >= 1, sum(intervals[1:]) >= 0.5) == (4, True, True)


def test_invalid_api_key_stops_run_and_is_not_printed(share):
    share.put({"a.txt": "x"})
    with serve_http(lambda request: (401, "bad key sk-private")) as server:
        stages = (
            '[[stage]]\ntype = "extract_text"\n[[stage]]\ntype = "ai_enrich"\nmodel = "m"\n'
            f'url = "{server.url}"\napi_key = "${{KEY}}"'
        )
        arguments = ("run", share.job_file(stages), "--history", share.history)
        result = run_cli(*arguments, env={"KEY": "sk-private"})
    assert (result.status, "check api_key" in result.err) == (3, True)
    assert "sk-private" not in result.out + result.err
    result_without_key = run_cli(*arguments)
    assert (result_without_key.status, "variable KEY is not set" in result_without_key.err) == (
        2,
        True,
    )


def test_custom_prompt_returns_text_or_json(share):
    share.put({"a.txt": "x"})
    with serve_http(
        lambda request: build_chat_response('```json\n{"topic": "tax"}\n```')
    ) as server:
        options = {"system_prompt": "'Sum up'", "field": "summary", "json_mode": False}
        assert read_replies(share.tag(TEXT, build_enrich_stage(server, **options)), "summary") == {
            "a.txt": '{"topic": "tax"}'
        }
        server.respond = lambda request: build_chat_response("About tax.")
        run = share.tag(TEXT, build_enrich_stage(server, **options, max_tokens=9))
        assert read_replies(run, "summary") == {"a.txt": "About tax."}
        assert "response_format" not in server.requests[-1].json
        with pytest.raises(reshelve.Refused, match='no field "content"'):
            share.tag(build_enrich_stage(server))


def test_document_with_unread_content_is_not_delivered(share):
    require_program("tesseract")
    share.put(
        {
            "scan.png": render_text_image("Mx Okoye was here"),
            "pictured.html": build_html_with_image("Mx Okoye was here"),
            "z.zip": build_zip_bytes({"a.log": "Mx Okoye."}),
        }
    )
    skip_logs = {"type": "trivial", "extensions": "log", "action": "skip"}
    with serve_http(respond_with_names) as server:
        run = share.run(
            {"type": "subfiles"}, skip_logs, TEXT, build_enrich_stage(server), output=REDACT
        )
        assert get_column_by_path(run, "reason") == {
            "scan.png": "text extraction is incomplete: the document is an image and requires OCR",
            "pictured.html": "the term search did not include images; add an ocr stage",
            "z.zip": "a container member has no term list",
        }
        assert share.run({"type": "ocr"}, build_enrich_stage(server), output=REDACT).ok
    assert share.sql("SELECT count(*) FROM latest WHERE fields['redactionCounts'][1] > '{\"'") == [
        (3,)
    ]


def test_reply_parsing_preserves_numeric_terms_and_rejects_duplicate_keys(share):
    share.put({"paid.txt": "paid 1200.50 a week", "two.txt": "Okoye and Abara"})

    def respond(request):
        if "paid" in request.body.rpartition("File:")[2]:
            return build_chat_response('{"terms": [{"target_text": 1200.50, "wholeword": true}]}')
        return build_chat_response('{"terms": [{"target_text": "Okoye", "target_text": "Abara"}]}')

    with serve_http(respond) as server:
        run = share.run(TEXT, build_enrich_stage(server), output=REDACT)
    assert share.delivered() == {"paid.txt": b"paid *** a week"}
    assert "has a duplicate key" in get_column_by_path(run, "reason")["two.txt"]
