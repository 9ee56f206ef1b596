"""Windows ACLs, links and SMB dialects. Setup uses smbprotocol's own client."""

import os
import random
from datetime import UTC, datetime
from queue import SimpleQueue

import pytest
import smbclient
from smbclient._io import SMBFileTransaction, set_info
from smbprotocol import security_descriptor as windows
from smbprotocol.file_info import FileBasicInformation
from smbprotocol.open import SMB2SetInfoRequest

import reshelve
from fixtures.remote_shares import create_remote_share, get_non_owner_permissions
from fixtures.servers import LOOPBACK, PASSWORD, USER, Samba
from fixtures.support import get_column_by_path, require_program
from reshelve.errors import DocumentError
from reshelve.storage.remote import connection_pool
from reshelve.storage.remote.client import ConnectionLostError
from reshelve.storage.remote.smb import messages, security_descriptor, statuses
from reshelve.storage.remote.smb.crypto import CMAC, GMAC, HMAC, Signing
from reshelve.storage.remote.smb.transport import Wire

EVERYONE, USERS, GUESTS, AUTHENTICATED_USERS = "S-1-1-0", "S-1-5-32-545", "S-1-5-32-546", "S-1-5-11"
UNKNOWN_SID = "S-1-5-21-1-2-3-4444"
READ, CHANGE, FULL = 0x12_00A9, 0x13_01BF, 0x1F_01FF
OBJECT_INHERIT, CONTAINER_INHERIT, INHERIT_ONLY, INHERITED = 0x1, 0x2, 0x8, 0x10


@pytest.fixture
def remote(samba, tmp_path):
    cache = {}
    remote = create_remote_share(samba, tmp_path)
    remote.login = {
        "username": USER,
        "password": PASSWORD,
        "port": samba.port,
        "connection_cache": cache,
    }
    yield remote
    smbclient.reset_connection_cache(connection_cache=cache)


def to_unc_path(remote, path):
    return rf"\\{LOOPBACK}\docs" + "\\" + remote.server.get_relative_path(path).replace("/", "\\")


def set_acl(remote, path, *rules):
    """Set the ACL of `path`. Each of `rules` is a SID, an access mask, flags and a deny flag."""
    aces = []
    for sid_string, mask, flags, denies in rules:
        ace, sid = (
            (windows.AccessDeniedAce if denies else windows.AccessAllowedAce)(),
            windows.SIDPacket(),
        )
        sid.from_string(sid_string)
        ace["sid"], ace["mask"], ace["ace_flags"] = sid, mask, flags
        aces.append(ace)
    acl, descriptor = windows.AclPacket(), windows.SMB2CreateSDBuffer()
    acl["aces"] = aces
    descriptor["control"].set_flag(windows.SDControl.SELF_RELATIVE)
    descriptor.set_dacl(acl)
    kind = "dir" if path.is_dir() else "file"
    with smbclient.open_file(
        to_unc_path(remote, path), "rb", 0, desired_access=0x4_0000, file_type=kind, **remote.login
    ) as file:
        request, opened = SMB2SetInfoRequest(), file.fd
        request["info_type"], request["additional_information"] = 3, 4
        request["file_id"], request["buffer"] = opened.file_id, descriptor
        tree = opened.tree_connect
        sent = opened.connection.send(request, tree.session.session_id, tree.tree_connect_id)
        opened.connection.receive(sent)


def test_owner_creation_time_and_acls_are_fields_and_rows(remote):
    remote.put({"hr/pay": "1"})
    set_acl(
        remote,
        remote.source / "hr",
        (USERS, FULL, OBJECT_INHERIT | CONTAINER_INHERIT, 0),
        (UNKNOWN_SID, READ, OBJECT_INHERIT | INHERIT_ONLY, 0),
    )
    rules = (GUESTS, READ, 0, 1), (AUTHENTICATED_USERS, CHANGE, 0, 0), (USERS, FULL, INHERITED, 0)
    set_acl(remote, remote.source / "hr/pay", *rules)
    created = datetime(1965, 4, 3, 2, 1, tzinfo=UTC)
    with smbclient.open_file(
        to_unc_path(remote, remote.source / "hr/pay"), "r+b", 0, **remote.login
    ) as file:
        times = FileBasicInformation()
        times["creation_time"] = (int(created.timestamp()) + 11_644_473_600) * 10**7
        with SMBFileTransaction(file) as change:
            set_info(change, times)
    run = remote.run()
    assert (get_column_by_path(run, "created"), get_column_by_path(run, "mode")) == (
        {"hr/pay": created},
        {"hr/pay": None},
    )
    assert get_column_by_path(run, "owner")["hr/pay"].endswith("\\" + USER)
    assert get_column_by_path(run, "acl", None) == {
        "hr": [
            "group:BUILTIN\\Users:rwxdpo",
            "default:group:BUILTIN\\Users:rwxdpo",
            f"default:files:sid:{UNKNOWN_SID}:r-x---",
        ],
        "hr/pay": [
            "deny:group:BUILTIN\\Guests:r-x---",
            "group:NT Authority\\Authenticated Users:rwxd--",
        ],
    }
    assert get_column_by_path(run, "inheritedAcl")["hr/pay"] == ["group:BUILTIN\\Users:rwxdpo"]
    rows = reshelve.History(remote.history).query("permissions")
    permissions = rows.select(
        "principal", "rights", "inherited", "for_new_items", "only_for", "denies"
    )
    assert set(permissions.rows()) >= {
        (UNKNOWN_SID, "r-x---", False, True, "files", False),
        ("BUILTIN\\Guests", "r-x---", False, False, None, True),
        ("BUILTIN\\Users", "rwxdpo", True, False, None, False),
    }
    assert rows.height == 6
    assert get_column_by_path(remote.tag(source={"acls": False}), "acl") == {"hr/pay": None}


def test_document_more_restricted_than_its_directory_is_reported(remote):
    remote.put({"all/open": "1", "all/few": "2", "all/barred": "3", "staff/same": "4"})
    for name in ("all", "all/open"):
        set_acl(remote, remote.source / name, (EVERYONE, FULL, 0, 0))
    for name in ("all/few", "staff", "staff/same"):
        set_acl(remote, remote.source / name, (AUTHENTICATED_USERS, FULL, 0, 0))
    set_acl(remote, remote.source / "all/barred", (GUESTS, READ, 0, 1), (EVERYONE, FULL, 0, 0))
    remote.run()
    results = reshelve.History(remote.history).query("access_widened")
    assert results.select("source_path", "readers", "readers_there").rows() == [
        ("all/barred", "all but group:BUILTIN\\Guests", "everybody"),
        ("all/few", "group:NT Authority\\Authenticated Users", "everybody"),
    ]


def test_private_copy_has_explicit_acl_and_public_copy_inherits(remote, monkeypatch):
    # Temporary directories are private, which would make everything under them private.
    monkeypatch.setattr(
        "reshelve_connectors.filesystem.source.has_private_ancestor", lambda *_: False
    )
    del remote.ports["source"]
    remote.put({"d/open": "1", "d/shut": "2", "d/later": "3", "closed/x": "4"}).out.mkdir()
    set_acl(remote, remote.out, (EVERYONE, FULL, OBJECT_INHERIT | CONTAINER_INHERIT, 0))
    (remote.source / "d/shut").chmod(0o600)
    (remote.source / "closed").chmod(0o700)
    remote.run()
    (remote.source / "d/later").chmod(0o600)
    remote.run()
    run = remote.tag(source=remote.server.build_options(remote.out), name="look")
    acls_by_path = {
        name: " ".join(
            [*(explicit or []), *(get_column_by_path(run, "inheritedAcl", None)[name] or [])]
        )
        for name, explicit in get_column_by_path(run, "acl", None).items()
    }
    public = {name for name, entries in acls_by_path.items() if "other::r" in entries}
    assert public == {"d", "d/open", "d.metadata.properties.xml", "d/open.metadata.properties.xml"}
    assert get_non_owner_permissions(remote.out / "d/later") == 0


def test_share_without_acls_requires_keep_private_false(remote):
    no_acl_options = remote.put({"a": "1"}).server.build_options(remote.out, share="careless")
    remote.out.mkdir()
    with pytest.raises(reshelve.Stopped, match="keep_private = false"):
        remote.run(output=no_acl_options)
    assert os.listdir(remote.out) == []
    assert get_column_by_path(remote.run(output={**no_acl_options, "keep_private": False})) == {
        "a": "written"
    }


def test_links_are_listed_and_not_followed(remote):
    remote.put({"d/a": "1"})
    (remote.source / "elsewhere").symlink_to(f"msdfs:{LOOPBACK}\\other")
    (remote.source / "d/d").symlink_to(".")
    run = remote.run()
    assert get_column_by_path(run, "outcome", "link") == {"elsewhere": "skipped", "d/d": "skipped"}
    assert remote.delivered() == {"d/a": b"1"}


def test_locked_file_fails_only_itself(remote, monkeypatch):
    monkeypatch.setattr("reshelve.storage.retry.RETRY_DELAYS_SECONDS", (0,))
    remote.put({"held": "1", "free": "2"})
    with smbclient.open_file(to_unc_path(remote, remote.source / "held"), "r+b", **remote.login):
        reasons = get_column_by_path(remote.run(), "reason")
    assert reasons == {"held": "cannot copy the file: another program has it locked", "free": None}


def test_multi_page_directory_is_listed_completely(remote):
    names = {f"{n:04}" + "n" * 200 for n in range(1500)}
    assert set(get_column_by_path(remote.put(dict.fromkeys(names, "")).tag())) == names


def test_path_traversal_and_stream_names_are_rejected(remote):
    source = remote.put({"a": "1"}).job().source
    for name in ("..\\escaped", "a:stream"):
        with pytest.raises(OSError, match="no such name"):
            source.storage().write(source.locations()[0] + name, [b"x"], 0o644)


@pytest.fixture
def isolated_sessions(monkeypatch):
    """Give the test its own connection pool."""
    monkeypatch.setattr(connection_pool, "_sessions", {})
    monkeypatch.setattr(connection_pool, "_sessions_by_directory", {})


def inject_failure(monkeypatch, should_fail, status):
    """Fail one request of a compound with `status` and execute the rest, as Windows does."""
    send, failed = Wire.send, []

    def send_with_failure(wire, *requests, **options):
        index = next((n for n, request in enumerate(requests[:-1]) if should_fail(request)), None)
        if index is None:
            return send(wire, *requests, **options)
        failed.append(
            no_op_request := messages.FILE_ID if index else messages.opening(b"no such file", 0)
        )
        chain = send(wire, *requests[:index], no_op_request, *requests[index + 1 :], **options)
        reply, chain.pending[index] = wire.wait(chain.pending[index]), SimpleQueue()
        chain.pending[index].put(reply._replace(status=status))
        return chain

    monkeypatch.setattr(Wire, "send", send_with_failure)
    return failed


def is_set_security_request(request):
    return request.before[:3] == messages.securing(b"").before[:3]


@pytest.mark.parametrize(
    "should_fail",
    [
        pytest.param(lambda r: r.command == messages.opening(b"", 0).command, id="open"),
        pytest.param(lambda r: r.command == messages.listing(1).command, id="list"),
        pytest.param(lambda r: r is messages.SECURITY, id="access"),
        pytest.param(lambda r: r.command == messages.reading(0, 1).command, id="read"),
        pytest.param(lambda r: r.command == messages.WRITE, id="write"),
        pytest.param(is_set_security_request, id="hide"),
        pytest.param(lambda r: r.before[:4] == messages.renaming(b"", 0).before[:4], id="rename"),
    ],
)
def test_failed_compound_request_falls_back_to_single_requests(
    remote, isolated_sessions, monkeypatch, should_fail
):
    files = {"a": b"1", "d/b": b"2"}
    failed = inject_failure(monkeypatch, should_fail, statuses.INTERNAL_ERROR)
    assert (remote.put(files).run().ok, remote.delivered()) == (True, files)
    assert {get_non_owner_permissions(path) for path in remote.out.rglob("*")} == {0}
    count = len(failed)
    assert (count > 0, remote.run(full=True).ok, len(failed)) == (True, True, count)


def test_private_directory_is_never_left_accessible(remote, isolated_sessions, monkeypatch):
    source = remote.put({"a": "1"}).job().source
    set_acl(remote, remote.source, (EVERYONE, FULL, OBJECT_INHERIT | CONTAINER_INHERIT, 0))
    storage, root, send_one = source.storage(), source.locations()[0], Wire.one

    def send_and_disconnect(wire, request, *arguments, **options):
        if is_set_security_request(request):
            monkeypatch.setattr(Wire, "one", send_one)
            wire.close()
        return send_one(wire, request, *arguments, **options)

    monkeypatch.setattr(Wire, "one", send_and_disconnect)
    storage.make_folder(root + "cut/", 0o700)
    assert get_non_owner_permissions(remote.source / "cut") == 0
    inject_failure(monkeypatch, is_set_security_request, statuses.DENIED)
    storage.make_folder(root + "again/", 0o700)
    assert get_non_owner_permissions(remote.source / "again") == 0
    monkeypatch.setattr(security_descriptor, "only_for", lambda *_: b"no list")
    with pytest.raises(DocumentError, match="keep_private = false"):
        storage.make_folder(root + "refused/", 0o700)
    assert not (remote.source / "refused").exists()


def test_unreadable_acl_fails_one_document(remote, isolated_sessions, monkeypatch):
    replies = Wire.replies

    def get_empty_replies(wire, chain):
        results = replies(wire, chain)
        if chain.requests[0].before.endswith("odd".encode("utf-16-le")):
            results[1] = results[1]._replace(data=bytes(messages.BODY + 8))
        return results

    monkeypatch.setattr(Wire, "replies", get_empty_replies)
    assert get_column_by_path(remote.put({"odd": "1", "b": "2"}).run()) == {
        "odd": "failed",
        "b": "written",
    }


def test_short_reads_are_continued(remote, monkeypatch):
    reading = messages.reading
    monkeypatch.setattr(
        messages, "reading", lambda index, length: reading(index, min(length, 300_000))
    )
    files = {str(size): random.Random(1).randbytes(size) for size in (400_000, 2_500_000)}
    assert (remote.put(files).run().ok, remote.delivered()) == (True, files)


@pytest.mark.parametrize("algorithm", [HMAC, CMAC, GMAC])
def test_only_an_interim_reply_may_lack_its_signature(algorithm):
    def build_reply(status, next_offset=0):
        head = b"\xfeSMB" + bytes(4) + status.to_bytes(4, "little") + bytes(4) + b"\x09\0\0\0"
        return (head + next_offset.to_bytes(4, "little")).ljust(72, b"\0")

    signing = Signing(bytes(16), algorithm)
    chain = build_reply(statuses.PENDING, 72) + signing.sealed([build_reply(0, 72), build_reply(0)])
    assert len(list(signing.opened(chain))) == 3
    for forged in (build_reply(0), chain[:-1] + b"!", chain[:143] + b"!" + chain[144:]):
        with pytest.raises(ConnectionLostError, match="wrong signature"):
            list(signing.opened(forged))


@pytest.mark.parametrize(
    "settings",
    [
        "server max protocol = SMB2_02",
        "server max protocol = SMB3_00",
        "server max protocol = SMB3_02\nserver smb encrypt = off",
        "server smb encrypt = off\nserver signing = mandatory\nsmb2 max credits = 64",
        "smb2 max credits = 2",
    ],
)
def test_older_dialects_and_signing_work(tmp_path, settings):
    files = {"small": b"1", "large": random.Random(1).randbytes(1_500_000)}
    with Samba(require_program("smbd"), tmp_path / "smb", tmp_path, settings) as server:
        remote = create_remote_share(server, tmp_path).put(files)
        assert (remote.run(source={"acls": False}).ok, remote.delivered()) == (True, files)
