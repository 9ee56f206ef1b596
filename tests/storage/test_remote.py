"""Behaviour common to all remote protocols, beyond the conformance suite."""

import random
import sys
import threading
from contextlib import nullcontext

import pytest

import reshelve
from fixtures.remote_shares import SERVERS, create_remote_share
from fixtures.servers import LOOPBACK, PASSWORD, Gateway, Relay, find_free_ports
from fixtures.support import TINY_LIMITS, get_column_by_path, read_file_tree, run_cli
from reshelve.storage.remote import connection_pool

RANDOM_BYTES = random.Random(1).randbytes(3_000_000)
FILES = {f"d{n % 3}/f{n}": RANDOM_BYTES[n : n + 20_000] for n in range(24)} | {
    "large": RANDOM_BYTES
}


@pytest.fixture(params=SERVERS)
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def remote(server, tmp_path):
    return create_remote_share(server, tmp_path)


@pytest.fixture
def relay(server):
    with Relay(server.port) as relay:
        yield relay


def trigger_at_offsets(relay, offsets, action):
    """Call `action` as the relayed byte count passes each of `offsets`, relative to now."""
    offsets, lock = [relay.byte_count + offset for offset in offsets], threading.Lock()

    def check_offset(total):
        with lock:
            if offsets and total > offsets[0]:
                del offsets[0]
                action()

    relay.on_traffic = check_offset
    return offsets


def dump_history(history):
    frames = (reshelve.History(history).sql(f"FROM {view}") for view in ("runs", "documents"))
    return repr([frame.rows() for frame in frames]).encode() + b"".join(
        read_file_tree(history).values()
    )


def get_refusal_message(source, output=None):
    with pytest.raises(reshelve.Refused) as refused:
        reshelve.Job({"type": "filesystem", **source}, output and {"type": "bfs", **output})
    return str(refused.value)


def test_cli_accepts_urls_and_credentials_from_the_environment(remote, server):
    remote.put({"d/a": "1", "b": "2"}).run(output=False, name="fill")
    options = server.build_options(remote.source)
    environment = {
        "smb": {"RESHELVE_SMB_USER": options.get("user"), "RESHELVE_SMB_PASSWORD": PASSWORD},
        "s3": {"AWS_ACCESS_KEY_ID": options.get("user"), "AWS_SECRET_ACCESS_KEY": PASSWORD},
        "sftp": {
            "RESHELVE_SFTP_PASSWORD": PASSWORD,
            "RESHELVE_SFTP_HOST_KEY": options.get("host_key"),
        },
    }[server.scheme]
    source, output_url = options["path"], server.build_options(remote.out)["path"]
    migrate_environment = environment | {"AWS_ENDPOINT_URL": options.get("endpoint", "")}
    result = run_cli("migrate", source, output_url, env=migrate_environment)
    assert (result.status, PASSWORD in result.out + result.err) == (0, False), result.err
    assert run_cli("verify", "--source", env=environment).status == 0
    history = reshelve.History(remote.history)
    (location,) = history.explain(source + "/d/a")["id"].unique()
    assert (location.startswith(server.scheme), "@" in location) == (True, False)
    assert PASSWORD.encode() not in dump_history(remote.history)


def test_remote_output_written_by_workers_is_readable_as_a_source(remote, server):
    remote.starts_workers = True
    remote.put({"d/a.txt": "one", "e/b.txt": "two", "e/c.txt": "two", "hollow": None})
    stages = {"type": "duplicates", "action": "skip"}, {"type": "extract_text"}
    first_run = remote.run(*stages, output={"batch_size": 1}, sizes=TINY_LIMITS, workers=1)
    assert get_column_by_path(first_run) == {
        "d/a.txt": "written",
        "e/b.txt": "written",
        "e/c.txt": "skipped",
    }
    second_output = remote.folder / "again"
    source = {"type": "bfs", **server.build_options(remote.out)}
    assert reshelve.Job(source, {"type": "filesystem", "path": second_output}).run().ok
    assert read_file_tree(second_output) == {"d/a.txt": b"one", "e/b.txt": b"two"}
    assert (second_output / "hollow").is_dir()


def test_wrong_password_is_refused_and_not_echoed(remote, server, monkeypatch):
    remote.put({"a": "1"}).run()
    monkeypatch.setenv("TEST_PASSWORD", "n0t-the-0ne")
    message = get_refusal_message(server.build_options(remote.source))
    assert ("refused the login" in message, "wrong" in message, "n0t" in message) == (
        True,
        True,
        False,
    )
    with pytest.raises(reshelve.Refused, match="refused the login"):
        remote.verify()
    monkeypatch.delenv("TEST_PASSWORD")
    assert "TEST_PASSWORD is not set" in get_refusal_message(server.build_options(remote.source))
    assert reshelve.History(remote.history).explain("a").height == 1


def test_invalid_locations_are_refused(remote, server):
    remote.put({"a": "1"}).run(output=False)
    source, file = server.build_options(remote.source), server.build_options(remote.source / "a")
    assert "does not exist" in get_refusal_message(server.build_options(remote.folder / "nothing"))
    assert "is not a directory" in get_refusal_message(file)
    assert "is inside the source" in get_refusal_message(
        source, server.build_options(remote.source / "out")
    )
    assert "cannot reach" in get_refusal_message(
        server.build_options(remote.source, *find_free_ports(1))
    )
    if server.scheme != "s3":
        alias = {**source, "path": source["path"].replace(LOOPBACK, "localhost")}
        assert "is the source" in get_refusal_message(source, alias)


def test_run_recovers_from_dropped_connections(remote, relay):
    remote.ports = {"source": relay.port, "output": relay.port}
    offsets = trigger_at_offsets(
        relay, [30_000, 400_000, 2_000_000, 5_000_000], relay.drop_connections
    )
    run = remote.put(FILES).run()
    assert (offsets, set(run.record.outcomes), remote.delivered()) == ([], {"written"}, FILES)
    offsets = trigger_at_offsets(relay, [2_500], relay.drop_connections)
    assert set(remote.run(prune=True).record.outcomes) == {"unchanged"}
    assert (offsets, remote.changes(), remote.delivered()) == ([], [], FILES)


def test_unreachable_server_stops_the_run_and_a_rerun_resumes(server, tmp_path):
    server_context = (
        Gateway(server, tmp_path / "s3") if server.scheme == "s3" else nullcontext(server)
    )
    with server_context as server, Relay(server.port) as relay:
        remote = create_remote_share(server, tmp_path).put(FILES)
        remote.ports = {"source": relay.port, "output": relay.port}
        trigger_at_offsets(relay, [1_000_000], server.stop)
        try:
            with pytest.raises(
                reshelve.Stopped, match=r"been unreachable.*run the job again"
            ) as stopped:
                remote.run(source={"timeout": 0.3}, output={"timeout": 0.3})
        finally:
            server.stop()
            server.start()
        assert set(stopped.value.run.record.outcomes) == {"pending"}
        assert PASSWORD.encode() not in dump_history(remote.history)
        assert (remote.run().ok, remote.delivered()) == (True, FILES)
        assert remote.verify(source=True).problems.rows() == []


def test_server_outage_during_crawl_prunes_nothing(remote, server, relay):
    remote.ports = {"source": relay.port}
    remote.put({"a/b/c/d/e/f": "1", "g": "2"}).run()
    job = remote.job(source={"timeout": 0.1})
    storage, listed_directories = type(job.source.storage()), []

    def list_and_disconnect(self, folder, only=None):
        listed_directories.append(folder)
        if len(listed_directories) == 3:
            relay.close()
        return original(self, folder, only)

    original = storage.list
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(reshelve.Stopped, match="unreachable"),
    ):
        patch.setattr(storage, "list", list_and_disconnect) or job.run(prune=True)
    assert set(remote.delivered()) == {"a/b/c/d/e/f", "g"}


def test_file_changed_after_crawl_fails_and_succeeds_on_retry(remote, monkeypatch):
    from reshelve.engine import run

    def edit_then_plan(*arguments):
        with remote.put({"d/a": "newer"}, date=(2001, 1, 1)).synchronize():
            return plan(*arguments)

    del remote.ports["output"]
    plan = run.make_plan
    with remote.put({"d/a": "older", "b": "same"}).synchronize():
        job = remote.job()
    with monkeypatch.context() as patch:
        patch.setattr(run, "make_plan", edit_then_plan)
        assert "changed after" in get_column_by_path(job.run(), "reason")["d/a"]
    assert get_column_by_path(remote.run(retry_failed=True)) == {"d/a": "written", "b": "unchanged"}
    assert remote.delivered() == {"d/a": b"newer", "b": b"same"}
    assert {path.stat().st_mode & 0o77 for path in remote.out.rglob("*")} == {0}


def test_small_file_needs_few_round_trips(remote, server, relay):
    remote.ports = {"source": relay.port, "output": relay.port}
    with remote.put({"a": "small"}).synchronize():
        source = remote.job().source
    storage, root = source.storage(), source.locations()[0]
    file_stat = storage.stamp(root + "a")
    storage.write(root + "first", [b"small"], 0o600, 10**18)
    before = relay.round_trips, relay.connection_count
    for number in range(10):
        assert b"".join(storage.read(root + "a", file_stat)) == b"small"
        storage.write(root + str(number), [b"small"], 0o600, 10**18)
    # SFTP takes two each way, and a reply may fall between requests that do not wait for it.
    assert relay.round_trips - before[0] <= 10 * (8 if server.scheme == "sftp" else 2)
    assert relay.connection_count == before[1]


@pytest.mark.parametrize("kind", ["idx", "xml", "redact", "filesystem"])
def test_every_output_type_supports_remote_storage(samba, tmp_path, kind):
    remote = create_remote_share(samba, tmp_path).put({"d/a.txt": "write to pat@example.org"})
    remote.starts_workers = kind == "redact"
    terms = {"type": "redaction_terms", "codes": [], "terms": ["pat@example.org"]}
    stages = [terms] if kind == "redact" else []
    target = get_column_by_path(remote.run(*stages, output={"type": kind}), "target")["d/a.txt"]
    assert (b"pat@" in (remote.out / target).read_bytes()) == (kind == "filesystem")
    assert remote.verify(source=True).problems.rows() == []


def test_multiple_directories_and_excludes_work_remotely(samba, tmp_path, monkeypatch):
    remote = create_remote_share(samba, tmp_path).put(
        {"x/a": "1", "x/old/b": "2", "y/c": "3", "z/d": "4"}
    )
    options = [samba.build_options(remote.source / name) for name in "xy"]
    roots = {**options[0], "path": [root_options["path"] for root_options in options]}
    run = remote.run(source={**roots, "exclude": options[0]["path"] + "/old"})
    assert get_column_by_path(run) == {"x/a": "written", "y/c": "written"}
    monkeypatch.setenv("RESHELVE_SMB_USER", roots["user"])
    monkeypatch.setenv("RESHELVE_SMB_PASSWORD", PASSWORD)
    (remote.out / "x/a.metadata.properties.xml").write_text("<properties")
    result = reshelve.check(samba.build_options(remote.out)["path"])
    assert set(result.problems["path"]) == {"x/a.metadata.properties.xml"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"path": f"smb://pat:hunter2@{LOOPBACK}/docs"}, "contains a password"),
        ({"path": f"smb://pat:hunter2/x@{LOOPBACK}/docs"}, "should have the form"),
        ({"path": f"ftp://pat:hunter2@{LOOPBACK}/docs"}, "unsupported URL scheme"),
        ({"path": f"smb://{LOOPBACK}"}, "smb://host/share/directory"),
        ({"path": f"sftp://{LOOPBACK}/a/../b"}, 'no "//", "." or ".."'),
        ({"path": f"sftp://{LOOPBACK}:99999/a"}, "port"),
        ({"path": "s3://docs:9000/a"}, "option endpoint"),
        (
            {"path": "s3://docs", "endpoint": f"http://pat:hunter2@{LOOPBACK}"},
            "without credentials",
        ),
        ({"path": f"smb://{LOOPBACK}/docs", "region": "x"}, "smb:// does not support region"),
        ({"path": ".", "password": "hunter2"}, "a local directory does not support password"),
        ({"path": [".", f"smb://{LOOPBACK}/docs"]}, "all be local"),
    ],
)
def test_url_error_message_omits_the_password(options, expected):
    message = get_refusal_message(options)
    assert (expected in message, "hunter2" in message) == (True, False), message


def test_zips_require_a_local_directory(samba, tmp_path):
    remote = create_remote_share(samba, tmp_path).put({"batch-00001.zip": "x"})
    with pytest.raises(reshelve.Refused) as refused:
        remote.job(source={"type": "bfs"}, output={"zip": True, "batch_size": 5})
    assert ["local directory" in error.message for error in refused.value.errors] == [True, True]


@pytest.mark.parametrize(
    ("scheme", "library"), [("smb", "smbprotocol"), ("s3", "botocore"), ("sftp", "paramiko")]
)
def test_missing_library_error_includes_the_install_command(monkeypatch, scheme, library):
    backend_module = f"{connection_pool.__package__}.{scheme}"
    for name in [name for name in sys.modules if name.startswith((backend_module, library))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, library, None)
    closed_address = f"{LOOPBACK}:{find_free_ports(1)[0]}"
    options = {"path": f"{scheme}://{closed_address}/docs"}
    if scheme == "s3":
        options = {"path": "s3://docs", "endpoint": f"http://{closed_address}"}
    assert f'pip install ".[{scheme}]"' in get_refusal_message(options)
