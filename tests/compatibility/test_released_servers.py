"""The URL forms and environment variables of version 0.1, against servers on loopback."""

import os
import shutil
import socket
import socketserver
import subprocess
import threading
import time
from contextlib import suppress
from importlib.util import find_spec

import pytest

import reshelve
from compatibility.release_0_1.harness import serve_http, write_files

DATABASE_URLS = {
    "postgresql://{address}/name": "psycopg",
    "jdbc:postgresql://{address}/name": "psycopg",
    "mysql://{address}/name": "pymysql",
    "jdbc:mysql://{address}/name": "pymysql",
    "jdbc:mariadb://{address}/name": "pymysql",
    "oracle://{address}/?service_name=name": "oracledb",
    "jdbc:oracle:thin:@{address}:sid": "oracledb",
    "jdbc:oracle:thin:@//{address}/service": "oracledb",
}


def require_module(name):
    if find_spec(name) is None:
        pytest.skip(f"{name} is not installed")


@pytest.fixture(autouse=True)
def _isolate_environment(tmp_path, monkeypatch):
    """Hide the user's credentials and proxies, and fail on a lookup of any other host."""
    for name in list(os.environ):
        is_credential = name.startswith(("AWS_", "SSH_", "RESHELVE_S"))
        if is_credential or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    getaddrinfo = socket.getaddrinfo

    def resolve_loopback_only(host, *arguments, **options):
        if host != "127.0.0.1":
            pytest.fail(f"unexpected connection to {host}")
        return getaddrinfo(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)


@pytest.fixture
def tcp_server():
    """Closes each connection at once. Yields its address and the list of its clients."""
    clients = []

    def record_client(request, client_address, server):
        clients.append(client_address)

    with socketserver.TCPServer(("127.0.0.1", 0), record_client) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_address[1]}", clients
        server.shutdown()


def set_environment(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


def assert_source_is_refused(path, **options):
    with pytest.raises(reshelve.Refused):
        reshelve.Job({"type": "filesystem", "path": path, "timeout": 0.2, **options}).run()


@pytest.mark.parametrize("url", DATABASE_URLS)
def test_database_url_reaches_its_server(url, tcp_server, tmp_path):
    require_module(DATABASE_URLS[url])
    address, clients = tcp_server
    stage = {"type": "sql", "url": url.format(address=address), "query": "SELECT 1 AS n FROM docs"}
    with pytest.raises(reshelve.Refused):
        reshelve.Job(tmp_path, stages=[{**stage, "user": "reader", "password": "secret"}])
    assert clients


def test_smb_url_reaches_its_server(tcp_server, monkeypatch):
    require_module("smbprotocol")
    set_environment(monkeypatch, {"RESHELVE_SMB_USER": "pat", "RESHELVE_SMB_PASSWORD": "secret"})
    address, clients = tcp_server
    assert_source_is_refused(f"smb://{address}/share/finance")
    assert clients


@pytest.mark.parametrize(
    "variables",
    [
        {"RESHELVE_S3_USER": "KEY", "RESHELVE_S3_PASSWORD": "secret"},
        {"AWS_ACCESS_KEY_ID": "KEY", "AWS_SECRET_ACCESS_KEY": "secret"},
        {"AWS_PROFILE": "import"},
    ],
    ids=lambda variables: next(iter(variables)),
)
def test_s3_variables(variables, tmp_path, monkeypatch):
    require_module("botocore")
    profile = "[import]\naws_access_key_id = KEY\naws_secret_access_key = secret\n"
    write_files(tmp_path, {".aws/credentials": profile})
    with serve_http(status=403) as (url, requests):
        set_environment(
            monkeypatch, {"AWS_ENDPOINT_URL": url, "AWS_REGION": "eu-west-9", **variables}
        )
        assert_source_is_refused("s3://imports/scans")
    assert requests[0].path.startswith("/imports")
    assert "Credential=KEY/" in requests[0].headers["authorization"]
    assert "/eu-west-9/" in requests[0].headers["authorization"]


def test_s3_proxy_and_certificate_variables(tcp_server, tmp_path, monkeypatch):
    require_module("botocore")
    address, clients = tcp_server
    endpoint = f"https://{address}"
    with serve_http(status=403) as (proxy_url, requests):
        monkeypatch.setenv("HTTPS_PROXY", proxy_url)
        assert_source_is_refused("s3://imports/scans", endpoint=endpoint)
        assert (requests[0].method, requests[0].path, clients) == ("CONNECT", address, [])

        set_environment(
            monkeypatch, {"NO_PROXY": "127.0.0.1", "AWS_CA_BUNDLE": tmp_path / "no.pem"}
        )
        assert_source_is_refused("s3://imports/other", endpoint=endpoint)
        assert not clients

        monkeypatch.delenv("AWS_CA_BUNDLE")
        assert_source_is_refused("s3://imports/scans", endpoint=endpoint)
        assert clients


@pytest.fixture
def sftp_port(tmp_path):
    """The port of an SFTP server for `pat`, who has the password `secret` and the key `user`."""
    require_module("paramiko")
    if not (shutil.which("rclone") and shutil.which("ssh-keygen")):
        pytest.skip("rclone or ssh-keygen is not installed")
    write_files(tmp_path, {"root/scans/a.txt": "a"})
    for name in ("host", "user"):
        subprocess.run(
            ["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", tmp_path / name], check=True
        )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--addr=127.0.0.1:{port} --key=host --user=pat --pass=secret --config="
    command = ["rclone", "serve", "sftp", "root", "--authorized-keys=user.pub", *options.split()]
    with subprocess.Popen(command, cwd=tmp_path) as server:
        try:
            deadline = time.monotonic() + 30
            while server.poll() is None and time.monotonic() < deadline:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.02)
            yield port
        finally:
            server.kill()


@pytest.mark.parametrize("login", ["password", "key"])
def test_sftp_variables(login, sftp_port, tmp_path, monkeypatch):
    host_key = " ".join((tmp_path / "host.pub").read_text().split()[:2])
    write_files(tmp_path, {"hosts": f"[127.0.0.1]:{sftp_port} {host_key}\n"})
    variables = {
        "password": {"RESHELVE_SFTP_PASSWORD": "secret", "RESHELVE_SFTP_HOST_KEY": host_key},
        "key": {
            "RESHELVE_SFTP_KEY_FILE": tmp_path / "user",
            "RESHELVE_SFTP_KNOWN_HOSTS": tmp_path / "hosts",
        },
    }
    set_environment(monkeypatch, {"RESHELVE_SFTP_USER": "pat", **variables[login]})
    run = reshelve.Job(f"sftp://127.0.0.1:{sftp_port}/scans").run(workers=1)
    assert run.documents["source_path"].to_list() == ["a.txt"]
