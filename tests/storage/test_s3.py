"""Multipart uploads and pagination against SeaweedFS, and unusual keys against a mock bucket.

SeaweedFS stores keys as files, so it cannot store every key.
"""

import base64
import hashlib
import ipaddress
import random
import socket
import ssl
import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote_plus, unquote

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

import reshelve
from fixtures.remote_shares import create_remote_share
from fixtures.servers import LOOPBACK, Relay
from fixtures.support import get_column_by_path, read_file_tree
from reshelve.storage.remote import s3
from reshelve.storage.remote.s3 import connections


class MockBucketHandler(BaseHTTPRequestHandler):
    """A read-only bucket with a flat key space, listed as the S3 API documents."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        path, _, query = self.path.partition("?")
        key, query = unquote(path.removeprefix("/docs/")), dict(parse_qsl(query, True))
        bucket = self.server
        bucket.requests.append((self.command, self.path, self.headers))
        if response := bucket.override_response(key, query, self.headers):
            return self.send_reply(*response)
        if "list-type" in query:
            return self.send_reply(200, self.build_page(query).encode())
        if key not in bucket.keys:
            return self.send_reply(404)
        return self.send_reply(200, bucket.keys[key], {"ETag": self.get_etag(key)})

    do_HEAD = do_GET  # noqa: N815

    def get_etag(self, key):
        return f'"{hashlib.md5(self.server.keys[key]).hexdigest()}"'

    def build_page(self, query):
        prefix, rows = query["prefix"], {}
        for key in self.server.keys:
            segment, slash, _ = key.removeprefix(prefix).partition("/")
            if key.startswith(prefix):
                name = quote_plus(prefix + segment + slash)
                rows[prefix + segment + slash] = (
                    f"<CommonPrefixes><Prefix>{name}</Prefix></CommonPrefixes>"
                    if slash
                    else f"<Contents><Key>{name}</Key><Size>{len(self.server.keys[key])}</Size>"
                    f"<ETag>{self.get_etag(key)}</ETag>"
                    "<LastModified>2020-01-02T03:04:05.678Z</LastModified></Contents>"
                )
        start = int(query.get("continuation-token", 0))
        end = start + int(query["max-keys"])
        return (
            '<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">'
            f"<EncodingType>url</EncodingType><IsTruncated>{str(end < len(rows)).lower()}"
            f"</IsTruncated><NextContinuationToken>{end}</NextContinuationToken>"
            f"{''.join(rows[name] for name in sorted(rows)[start:end])}</ListBucketResult>"
        )

    def send_reply(self, status, body=b"", headers=None):
        if status is None:
            self.close_connection = True
            self.wfile.write(body)
            return
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")


@contextmanager
def serve_mock_bucket(tls=None):
    with ThreadingHTTPServer((LOOPBACK, 0), MockBucketHandler) as bucket:
        bucket.keys, bucket.requests, bucket.override_response = {}, [], lambda *request: None
        bucket.options = {
            "path": "s3://docs",
            "endpoint": f"{'https' if tls else 'http'}://{LOOPBACK}:{bucket.server_port}",
        }
        if tls:
            bucket.socket = tls.wrap_socket(bucket.socket, server_side=True)
        threading.Thread(target=bucket.serve_forever, args=[0.01]).start()
        try:
            yield bucket
        finally:
            bucket.shutdown()


@pytest.fixture
def bucket(share, monkeypatch):
    monkeypatch.setattr("reshelve.storage.remote._RETRY_DELAYS_SECONDS", (0, 0))
    with serve_mock_bucket() as bucket:
        yield bucket


@pytest.fixture
def tls_bucket(tmp_path, monkeypatch):
    """A TLS bucket. Its certificate, valid only for its IP address, is at `ca_path`."""
    for name in ("https_proxy", "HTTPS_PROXY", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.now(UTC), timedelta(1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(LOOPBACK))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem, key_format = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (pem_path := tmp_path / "both.pem").write_bytes(
        builder.add_extension(address, False).sign(key, hashes.SHA256()).public_bytes(pem)
        + key.private_bytes(pem, key_format, serialization.NoEncryption())
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem_path)
    with serve_mock_bucket(tls) as bucket:
        bucket.keys, bucket.ca_path = {"a": b"1"}, str(pem_path)
        yield bucket


def build_error_response(status, code, headers=None):
    return status, f"<Error><Code>{code}</Code></Error>".encode(), headers


@pytest.mark.parametrize("page_size", [1, 1000])
def test_unusual_keys_are_written_inside_the_output(share, bucket, monkeypatch, page_size):
    monkeypatch.setattr(s3, "_PAGE", page_size)
    monkeypatch.setattr(s3, "_ENTRIES_PER_CALL", page_size)
    unusual_keys = [
        "a//b",
        "a/b",
        "a/../b",
        "b",
        "../../up",
        "/top",
        "./x",
        "x",
        "x.txt",
        "x/y",
        "x/",
        "..",
    ]
    unusual_keys += ["name[1].txt", "name1.txt", "a+b c%20.txt", "nul\0\x01", "a\\b"]
    bucket.keys = {key: repr(key).encode() for key in unusual_keys} | {"hollow/": b"", "a/": b""}
    run = share.run(source=bucket.options, workers=1)
    assert set(run.record.outcomes) == {"written"}
    assert sorted(share.delivered().values()) == sorted(repr(key).encode() for key in unusual_keys)
    assert get_column_by_path(run, "target")["name[1].txt"] == "name[1].txt"
    assert get_column_by_path(run, "id")["\ufffdFFx"] == "s3://docs/\ufffdFFx"
    assert (share.out / "hollow").is_dir()
    assert {path.name for path in share.folder.iterdir()} == {"history", "out", "share"}
    if page_size > 1:
        assert set(share.run(source=bucket.options).record.outcomes) == {"unchanged"}
        assert share.verify(source=True).ok


def test_edit_with_same_size_and_date_is_detected(share, bucket):
    bucket.keys = {"a": b"one", "b": b"two"}
    share.run(source=bucket.options)
    bucket.keys["a"] = b"uno"
    assert get_column_by_path(share.run(source=bucket.options)) == {
        "a": "written",
        "b": "unchanged",
    }


def test_object_error_fails_one_document_and_throttling_is_retried(share, bucket):
    bucket.keys = dict.fromkeys(("broken", "cold", "busy", "shut/x", "cut/x"), b"1")
    error_responses = {
        "broken": build_error_response(500, "InternalError"),
        "cold": build_error_response(403, "InvalidObjectState"),
    }
    error_responses |= {
        "shut/": build_error_response(403, "AccessDenied"),
        "cut/": (200, b"<ListBucketResult><Is"),
    }
    one_time_responses = {"busy": build_error_response(503, "SlowDown")}
    bucket.override_response = lambda key, query, _: (
        error_responses.get(key or query["prefix"]) or one_time_responses.pop(key, None)
    )
    assert get_column_by_path(share.run(source=bucket.options), "reason", None) == {
        "broken": "cannot copy the file: the request failed repeatedly "
        "(the server answers 500 InternalError)",
        "cold": "cannot copy the file: it is archived; restore it first",
        "busy": None,
        "shut": "cannot list the directory: permission denied",
        "cut": "cannot list the directory: the request failed repeatedly (its answer is not S3's)",
    }


def test_read_uses_one_request_and_reuses_the_connection(share, bucket):
    bucket.keys = {f"f{n}": b"x" * n for n in range(40)}
    with Relay(bucket.server_port) as relay:
        options = bucket.options | {"endpoint": f"http://{LOOPBACK}:{relay.port}"}
        storage = share.job(source=options).source.storage()
        file_stats = {key: storage.stamp(f"s3://docs/{key}") for key in bucket.keys}
        bucket.requests.clear()
        read = {
            key: b"".join(storage.read(f"s3://docs/{key}", file_stats[key])) for key in file_stats
        }
        assert (read, len(bucket.requests), relay.connection_count) == (bucket.keys, 40, 1)


def test_partial_read_does_not_corrupt_the_next_response(share, bucket):
    bucket.keys = {"long": bytes(3 * connections._CHUNK), "next": b"right"}
    storage = share.job(source=bucket.options).source.storage()
    assert b"".join(storage.read("s3://docs/long", limit=3)) == bytes(3)
    assert b"".join(storage.read("s3://docs/next")) == b"right"


@pytest.mark.parametrize(
    "response_tail",
    [
        b"content-LENGTH:5\r\n\r\nwhole",
        b"Transfer-Encoding: chunked\r\n\r\n2;x=y\r\nwh\r\n3\r\nole\r\n0\r\nSum: 1\r\n\r\n",
        b"\r\nwhole",
        b"Content-Length: 5\r\n\r\nwh",
        b"Transfer-Encoding: chunked\r\n\r\n2\r\nwh\r\n",
        b"Content-Len",
    ],
)
def test_body_is_complete_for_any_framing_or_truncation(share, bucket, response_tail):
    bucket.keys = {"a": b"whole"}
    start = b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 206 OK\r\nContent-Range: bytes 0-4/5\r\n"
    tag = f"ETag: {hashlib.md5(b'whole').hexdigest()}\r\n".encode()
    one_time_responses = {"a": (None, start + tag + response_tail)}
    bucket.override_response = lambda key, *_: one_time_responses.pop(key, None)
    assert (share.run(source=bucket.options).ok, share.delivered()) == (True, bucket.keys)
    attempts = [path for _, path, _ in bucket.requests if path == "/docs/a"]
    assert len(attempts) == (1 if b"ole" in response_tail else 2)


def test_requests_are_signed_as_botocore_signs_them(share, bucket, monkeypatch):
    keys = {"ACCESS_KEY_ID": "pat", "SECRET_ACCESS_KEY": "s/+=", "SESSION_TOKEN": "t/+="}
    for name, value in keys.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    bucket.keys = dict.fromkeys(("é ~*+=&?/a%20b", "a/../b//c"), b"1")
    monkeypatch.setattr(s3, "_PAGE", 1)
    assert share.run(source=bucket.options).ok
    signer = S3SigV4Auth(Credentials(*keys.values()), "s3", "us-east-1")
    assert len(bucket.requests) > 6
    for method, path, sent_headers in bucket.requests:
        signed_headers = {
            n: v for n, v in sent_headers.items() if n.startswith(("x-amz-", "range"))
        }
        request = AWSRequest(method, bucket.options["endpoint"] + path, signed_headers)
        request.context["timestamp"] = sent_headers["x-amz-date"]
        string_to_sign = signer.string_to_sign(request, signer.canonical_request(request))
        signer._inject_signature_to_request(request, signer.signature(string_to_sign, request))
        assert sent_headers["Authorization"] == request.headers["Authorization"]
        assert sent_headers["x-amz-security-token"] == "t/+="


def test_certificate_must_be_trusted_and_match_the_host(share, tls_bucket, monkeypatch):
    with pytest.raises(reshelve.Refused, match="CERTIFICATE_VERIFY_FAILED"):
        share.job(source=tls_bucket.options)
    monkeypatch.setenv("AWS_CA_BUNDLE", tls_bucket.ca_path + ".lost")
    with pytest.raises(reshelve.Refused, match=r"cannot read .*lost"):
        share.job(source=tls_bucket.options)
    monkeypatch.setenv("AWS_CA_BUNDLE", tls_bucket.ca_path)
    alias = tls_bucket.options["endpoint"].replace(LOOPBACK, "localhost")
    with pytest.raises(reshelve.Refused, match="CERTIFICATE_VERIFY_FAILED"):
        share.job(source=tls_bucket.options | {"endpoint": alias})
    assert tls_bucket.requests == []
    assert (share.run(source=tls_bucket.options).ok, share.delivered()) == (True, tls_bucket.keys)


def test_proxy_tunnel_receives_proxy_credentials(share, tls_bucket, monkeypatch):
    connect_requests = set()

    class Proxy(MockBucketHandler):
        def do_CONNECT(self):
            connect_requests.add((self.path, self.headers["Proxy-Authorization"]))
            self.send_reply(200)
            self.close_connection = True
            with tls_bucket.socket.context.wrap_socket(self.connection.dup(), True) as inner:
                MockBucketHandler(inner, self.client_address, tls_bucket)

    monkeypatch.setenv("AWS_CA_BUNDLE", tls_bucket.ca_path)
    with serve_mock_bucket() as proxy:
        proxy.RequestHandlerClass = Proxy
        monkeypatch.setenv("https_proxy", f"http://pat:p%40ss@{LOOPBACK}:{proxy.server_port}")
        assert (share.run(source=tls_bucket.options).ok, share.delivered()) == (
            True,
            tls_bucket.keys,
        )
    authorization = f"Basic {base64.b64encode(b'pat:p@ss').decode()}"
    assert connect_requests == {(f"{LOOPBACK}:{tls_bucket.server_port}", authorization)}


def test_bucket_region_is_detected(share, bucket):
    bucket.keys = {"a": b"1"}
    region_error = build_error_response(
        400, "AuthorizationHeaderMalformed", {"x-amz-bucket-region": "eu-west-2"}
    )
    bucket.override_response = lambda key, query, sent_headers: (
        "/eu-west-2/" not in sent_headers["Authorization"] and region_error
    )
    assert share.run(source={**bucket.options, "user": "pat", "password": "hunter2"}).ok
    assert b"hunter2" not in b"".join(read_file_tree(share.history).values())


def test_metadata_endpoints_are_not_queried_for_credentials(share, bucket, monkeypatch):
    """A second loopback port simulates the metadata endpoint for role credentials."""
    bucket.override_response = lambda *request: build_error_response(403, "AccessDenied")
    with socket.create_server((LOOPBACK, 0)) as metadata_listener:
        address = f"http://{LOOPBACK}:{metadata_listener.getsockname()[1]}/"
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", address)
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", address)
        monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
        with pytest.raises(reshelve.Refused, match="set AWS_ACCESS_KEY_ID"):
            share.job(source=bucket.options)
        metadata_listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            metadata_listener.accept()


def test_private_file_is_not_written_to_a_public_bucket(share, bucket):
    public = 200, b"<PolicyStatus><IsPublic>true</IsPublic></PolicyStatus>"
    bucket.override_response = lambda key, query, _: "policyStatus" in query and public
    storage = share.job(output=bucket.options).output.storage()
    with pytest.raises(Exception, match="the bucket is public; set keep_private = false"):
        storage.write("s3://docs/a", [b"1"], 0o600)


def test_large_file_uses_multipart_upload_and_leaves_no_staging_objects(
    seaweed, tmp_path, monkeypatch
):
    large = random.Random(1).randbytes(9 << 20)
    remote = create_remote_share(seaweed, tmp_path).put(
        {"large": large}, date=(2001, 9, 9, 1, 46, 40)
    )
    del remote.ports["source"]
    send, parts = s3.Wire.send, []

    def send_with_copy_limit(
        wire, method, key=b"", query=None, headers=None, *arguments, **options
    ):
        """Reject single-request copies, as AWS does for objects over 5 GB."""
        parts.extend([key.endswith(b"out/large")] if "partNumber" in (query or ()) else [])
        if "x-amz-copy-source" in (headers or ()) and not query:
            raise s3.build_os_error(22)
        return send(wire, method, key, query, headers, *arguments, **options)

    monkeypatch.setattr(s3.Wire, "send", send_with_copy_limit)
    monkeypatch.setattr(s3, "_COPIED_WHOLE", 5 << 20)
    monkeypatch.setattr(s3, "_COPIED_PART", 5 << 20)
    assert remote.run(output={"type": "filesystem"}).ok
    assert (parts, read_file_tree(remote.out) == {"large": large}) == (
        [False, False, True, True],
        True,
    )
    assert set(seaweed.list_objects(remote.out)) - {""} == {"large"}
    stored = seaweed.client.head_object(
        Bucket="docs", Key=seaweed.get_relative_path(remote.out / "large")
    )
    assert float({k.lower(): v for k, v in stored["Metadata"].items()}["mtime"]) == 10**9
    assert "Uploads" not in seaweed.client.list_multipart_uploads(Bucket="docs")


def test_listing_follows_pagination(seaweed, tmp_path, monkeypatch):
    monkeypatch.setattr(s3, "_PAGE", 2)
    files = {f"{directory}f{n}": b"1" for directory in ("", "a/", "b/c/", "z/") for n in range(5)}
    remote = create_remote_share(seaweed, tmp_path).put(files)
    assert (remote.run().ok, remote.delivered()) == (True, files)


def test_rename_does_not_delete_a_new_object_at_the_old_key(seaweed, tmp_path):
    remote = create_remote_share(seaweed, tmp_path).put({"a": "old"})
    with remote.synchronize():
        source = remote.job().source
    storage, root = source.storage(), source.locations()[0]
    storage.publish(root + "a", root + "b")
    storage.write(root + "a", [b"new"], 0o600)
    storage.flush(root)
    assert [b"".join(storage.read(root + name)) for name in "ab"] == [b"new", b"old"]
