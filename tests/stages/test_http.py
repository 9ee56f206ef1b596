import base64
import time
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.etree import ElementTree

import pytest

import reshelve
from fixtures.http_server import serve_http
from fixtures.support import get_column_by_path, read_file_tree

SPECIAL_NAME = 'a "b" \\ & c=d#e+%41 <é>\n.txt'


def build_http_stage(server, path="/", **options):
    return {"type": "http", "url": server.url + path, **options}


def respond_ok(request):
    return 200, "ok"


@pytest.mark.parametrize(
    "params",
    [
        "name=#{rd.filename}&x=1%202",
        "name='#{rd.filename}'&x='1 ' + '2'",
        "'name=#{rd.filename}&x=1 2'",
        {"name": "#{rd.filename}", "x": "1 2"},
    ],
)
def test_values_are_escaped_in_url_and_headers(share, params):
    share.put({SPECIAL_NAME: "x"})
    with serve_http(respond_ok) as server:
        headers = {"X-Name": "#{rd.filename}"}
        assert share.tag(
            build_http_stage(server, "/d/#{rd.filename}?k=v", params=params, headers=headers)
        ).ok
    (request,) = server.requests
    url = urlsplit(request.path)
    assert list(map(unquote, url.path.split("/"))) == ["", "d", SPECIAL_NAME]
    assert parse_qsl(url.query) == [("k", "v"), ("name", SPECIAL_NAME), ("x", "1 2")]
    assert request.headers["X-Name"].encode("latin-1").decode() == SPECIAL_NAME.replace("\n", " ")


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "of #{rd.filename}", "size": #{size}, "bare": #{rd.filename}}',
        """'{"name": "of ' + '#{rd.filename}' + '", "size": ' + (#{size} + 0) """
        """+ ', "bare": #{rd.filename}}'""",
    ],
)
def test_values_are_escaped_in_json(share, body):
    share.put({SPECIAL_NAME: "xyz"})
    with serve_http(respond_ok) as server:
        run = share.tag(build_http_stage(server, method="post", body=body, field="reply"))
    (request,) = server.requests
    assert request.json == {"name": "of " + SPECIAL_NAME, "size": 3, "bare": SPECIAL_NAME}
    assert request.headers["Content-Type"] == "application/json"
    assert (get_column_by_path(run, "reply"), get_column_by_path(run, "httpStatus")) == (
        {SPECIAL_NAME: "ok"},
        {SPECIAL_NAME: 200},
    )


def test_values_are_escaped_in_xml_and_forms(share):
    share.put({SPECIAL_NAME: "x"})
    form_headers = {"content-type": "application/x-www-form-urlencoded"}
    with serve_http(respond_ok) as server:
        share.tag(build_http_stage(server, method="POST", body="<n>#{rd.filename}</n>"))
        share.tag(
            build_http_stage(server, method="POST", body="n=#{rd.filename}", headers=form_headers)
        )
    assert ElementTree.fromstring(server.requests[0].body).text == SPECIAL_NAME
    assert parse_qsl(server.requests[1].body) == [("n", SPECIAL_NAME)]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"body": '{"a": #{size},}'}, "invalid JSON"),
        ({"params": "a=#{nope}"}, 'params: .*no field "nope"'),
        ({"body": "if(true, '{\"a\": \"#{name}\"}', '')"}, "cannot be escaped"),
        ({"url": "http://#{owner}/x"}, "host may not depend"),
        ({"url": "ftp://u:hunter2@host"}, "must start with http"),
        ({"headers": {"clé": "x"}}, "not a valid header name"),
        ({"user": "u"}, "user and password"),
        ({"user": "u", "password": ["hunter2"]}, "password: should be a quoted string"),
    ],
)
def test_invalid_options_are_refused(share, options, expected_message):
    with pytest.raises(reshelve.Refused, match=expected_message) as exception_info:
        share.job({"type": "http", "url": "http://127.0.0.1/", **options})
    assert "hunter2" not in str(exception_info.value)


@pytest.mark.parametrize(
    ("action", "outcome"),
    [({}, "failed"), ({"action": "skip"}, "skipped"), ({"action": "continue"}, "written")],
)
def test_rerun_repeats_only_failed_calls_and_changed_documents(share, action, outcome):
    share.put(dict.fromkeys(("200", "226", "209", "404", "slow", "edited"), "x"))

    def respond(request):
        time.sleep(1.5 * (request.path == "/slow"))
        return int(request.path[1:]) if request.path[1:].isdigit() else 200, ""

    with serve_http(respond) as server:
        stage = build_http_stage(server, "/#{name}", method="POST", timeout_ms=700, **action)
        dry_run = share.run(stage, dry_run=True)
        assert (server.requests, set(get_column_by_path(dry_run, "stage").values())) == (
            [],
            {"http"},
        )
        assert get_column_by_path(share.run(stage)) == {
            **dict.fromkeys(("200", "226", "edited"), "written"),
            **dict.fromkeys(("209", "404", "slow"), outcome),
        }
        assert len(server.requests) == 6
        server.respond = respond_ok
        assert share.put({"edited": "anew"}).run(stage).ok
    assert sorted(request.path for request in server.requests[6:]) == [
        "/209",
        "/404",
        "/edited",
        "/slow",
    ]


@pytest.mark.parametrize(
    ("method", "first_response", "expected_call_count"),
    [
        ("GET", (500, ""), 2),
        ("GET", None, 2),
        ("POST", (500, ""), 1),
        ("POST", None, 1),
        ("POST", (503, ""), 2),
    ],
)
def test_call_is_retried_only_when_safe(share, method, first_response, expected_call_count):
    share.put({"a": "x"})
    with serve_http(
        lambda request: first_response if len(server.requests) == 1 else respond_ok(request)
    ) as server:
        assert share.tag(build_http_stage(server, method=method)).ok == (expected_call_count == 2)
    assert len(server.requests) == expected_call_count


def test_boolean_param_token_whitespace_and_invalid_charset_are_handled(share, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2\n")
    share.put({"a": "x"})
    options = {"params": {"on": True}, "token": "${KEY}", "field": "reply"}
    response = 200, "é hunter2", {"Content-Type": "text/plain; charset=hex"}
    with serve_http(lambda request: response) as server:
        run = share.tag(build_http_stage(server, "/page#top", **options))
    (request,) = server.requests
    assert (request.path, request.headers["Authorization"]) == ("/page?on=true", "Bearer hunter2")
    assert get_column_by_path(run, "reply") == {"a": "é ***"}


@pytest.mark.parametrize("error_response", [(503, ""), None])
def test_accepted_post_is_not_repeated_when_redirect_target_fails(share, error_response):
    responses = iter([(303, "", {"Location": "/receipt"}), error_response, (200, "ok")])
    share.put({"a": "x"})
    with serve_http(lambda request: next(responses)) as server:
        run = share.tag(build_http_stage(server, method="POST", body="x"))
    assert ([request.method for request in server.requests], run.ok) == (
        ["POST", "GET", "GET"],
        True,
    )


def test_credentials_are_not_forwarded_to_other_host_or_stored(share, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    share.put({"a": "x"})
    credentials = {"user": "kim", "password": "${SECRET}", "headers": {"X-Key": "${SECRET}"}}
    with serve_http(respond_ok, "127.0.0.2") as other_server:
        redirects = {"/": "/near", "/near": other_server.url}
        with serve_http(lambda request: (307, "", {"Location": redirects[request.path]})) as server:
            assert share.tag(build_http_stage(server, **credentials)).ok
            assert not share.tag(
                build_http_stage(server, method="POST", body="x", token="${SECRET}")
            ).ok
            server.respond = lambda request: (401, "hunter2 is wrong")
            run = share.tag(build_http_stage(server, "/other", field="reply", **credentials))
    basic_authorization = "Basic " + base64.b64encode(b"kim:hunter2").decode()
    authorizations = [request.headers["Authorization"] for request in server.requests[:4]]
    assert authorizations == [
        basic_authorization,
        basic_authorization,
        "Bearer hunter2",
        "Bearer hunter2",
    ]
    (request,) = other_server.requests
    assert not {"Authorization", "X-Key"} & request.headers.keys()
    assert (get_column_by_path(run, "reason"), get_column_by_path(run, "reply")) == (
        {"a": "the server returned 401"},
        {"a": "*** is wrong"},
    )
    assert b"hunter2" not in b"".join(read_file_tree(share.history).values())


def test_unresponsive_server_stops_run_and_successes_are_cached(share):
    share.put({str(n): "x" for n in range(200)})
    with serve_http(
        lambda request: respond_ok(request) if len(server.requests) <= 30 else None
    ) as server:
        stage = build_http_stage(server, "/#{name}", method="POST", concurrency=1)
        with pytest.raises(reshelve.Stopped, match="100 consecutive calls had no reply"):
            share.run(stage)
        server.respond, server.requests = respond_ok, []
        assert share.run(stage).ok
    assert len(server.requests) == 170


def test_rotated_secret_repeats_no_call_and_is_masked_in_reply(share, monkeypatch):
    share.put({"a": "x"})
    headers = {"Authorization": "Bearer ${KEY}", "X-Api-Key": "${OTHER}"}
    with serve_http(lambda request: (200, f"{request.path} {request.headers}")) as server:
        stage = build_http_stage(
            server, "/?key=${IN_URL}", method="POST", headers=headers, field="reply"
        )
        for run_index in range(2):
            for name in ("KEY", "OTHER", "IN_URL"):
                monkeypatch.setenv(name, f"hunter{run_index}{name}")
            assert "hunter" not in get_column_by_path(share.tag(stage), "reply")["a"]
    assert len(server.requests) == 1


def test_excessive_retry_after_is_reported(share):
    share.put({"a": "x"})
    with serve_http(lambda request: (429, "", {"Retry-After": "3600"})) as server:
        reason = get_column_by_path(share.tag(build_http_stage(server)), "reason")["a"]
    assert reason.startswith("the server returned 429 with a Retry-After of 3,600 s, over the")
    assert len(server.requests) == 1
