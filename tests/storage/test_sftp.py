"""Host keys, user keys and modes, against OpenSSH."""

import os
import random

import paramiko
import pytest

import reshelve
from fixtures.remote_shares import create_remote_share
from fixtures.servers import LOOPBACK, RcloneSftp
from fixtures.support import get_column_by_path, require_program
from reshelve.storage.remote.sftp import wire


@pytest.fixture
def remote(openssh, tmp_path):
    return create_remote_share(openssh, tmp_path)


def test_owners_modes_dates_links_and_non_utf8_names_are_preserved(remote):
    non_utf8_name = os.fsdecode(b"caf\xe9")
    remote.put(
        {"d/a": "1", non_utf8_name: "2", **{f"many/{n}": "" for n in range(350)}}, date=(2001, 2, 3)
    )
    (remote.source / "d/a").chmod(0o640)
    (remote.source / "link").symlink_to("d")
    os.mkfifo(remote.source / "pipe")
    run = remote.run(output={"type": "filesystem"})
    assert (get_column_by_path(run, "mode")["d/a"], get_column_by_path(run, "created")["d/a"]) == (
        "0640",
        None,
    )
    assert get_column_by_path(run, "owner")["d/a"] == (remote.source / "d/a").owner()
    assert get_column_by_path(run, "reason", "link") == {
        "link": "a link to d; links are not followed"
    }
    assert get_column_by_path(run, "outcome", "other") == {"pipe": "skipped"}
    copies = remote.delivered()
    assert (len(copies), copies[get_column_by_path(run, "target")["caf\ufffdE9"]]) == (352, b"2")
    copy, original = ((directory / "d/a").stat() for directory in (remote.out, remote.source))
    assert (copy.st_mode & 0o777, copy.st_mtime) == (0o600, original.st_mtime)
    remote.put({"d/a": "edited"}).run(output={"type": "filesystem"})
    assert remote.delivered()["d/a"] == b"edited"


def test_short_reads_are_continued(remote, monkeypatch):
    send = wire.Wire.send

    def send_short_reads(connection, *requests):
        def limit_read_length(body):
            return body[:-4] + min(int.from_bytes(body[-4:]), 5_000).to_bytes(4)

        return send(
            connection,
            *((k, limit_read_length(body) if k == wire.READ else body) for k, body in requests),
        )

    monkeypatch.setattr(wire.Wire, "send", send_short_reads)
    files = {str(size): random.Random(1).randbytes(size) for size in (6_000, 100_000)}
    assert (remote.put(files).run().ok, remote.delivered()) == (True, files)


def test_symlink_in_the_output_is_not_followed(remote):
    remote.put({"d/a": "1"}).out.mkdir()
    (outside := remote.folder / "outside").mkdir()
    (remote.out / "d").symlink_to(outside)
    assert (get_column_by_path(remote.run()), os.listdir(outside)) == ({"d/a": "failed"}, [])


def test_only_a_known_host_is_trusted(remote, openssh):
    known_hosts, other_key = remote.folder / "known_hosts", openssh.make_key("stranger")
    name = f"[{LOOPBACK}]:{openssh.port}"

    def check_host(*lines, **options):
        # A new file for each call, since connections are cached by their options.
        path = known_hosts.with_name(os.urandom(4).hex())
        path.write_text("\n".join(["# a comment", f"@cert-authority * {other_key}", *lines]))
        try:
            remote.job(source={"host_key": None, "known_hosts": path, **options}, output=False)
        except reshelve.Refused as error:
            return str(error)
        return "trusted"

    unknown_host_message = check_host(f"{LOOPBACK} {openssh.host_key}")
    assert "is not in known_hosts" in unknown_host_message
    (fingerprint,) = (
        word.strip(",") for word in unknown_host_message.split() if word.startswith("SHA256:")
    )
    assert fingerprint == paramiko.PKey.from_path(openssh.home / "host").fingerprint
    assert check_host(host_key=fingerprint) == "trusted"
    assert check_host(f"{paramiko.HostKeys.hash_host(name)} {openssh.host_key}") == "trusted"
    valid_line = f"other,{name} {openssh.host_key}"
    assert check_host(valid_line) == "trusted"
    assert "not the one expected" in check_host(f"{name} {other_key}")
    assert "not the one expected" in check_host(valid_line, host_key=other_key)
    assert "not the one expected" in check_host(valid_line, f"@revoked * {openssh.host_key}")


def test_a_wrong_key_or_passphrase_is_refused(remote, openssh):
    openssh.make_key("other")
    with pytest.raises(reshelve.Refused, match="takes no key"):
        remote.job(source={"key_file": openssh.home / "other", "password": None}, output=False)
    with pytest.raises(reshelve.Refused, match="cannot use the key"):
        remote.job(source={"password": "wrong"}, output=False)


def test_server_without_modes_requires_keep_private_false(tmp_path):
    server = RcloneSftp(require_program("rclone"), tmp_path / "rclone", tmp_path)
    server.umask = 0o022
    with server:
        remote = create_remote_share(server, tmp_path).put({"a": "1"})
        with pytest.raises(reshelve.Stopped, match="keep_private = false"):
            remote.run()
        assert not remote.out.exists()
        assert get_column_by_path(remote.run(output={"keep_private": False})) == {"a": "written"}


def test_write_does_not_overwrite_an_existing_file(remote):
    source = remote.put({"a": "first"}).job().source
    with pytest.raises(FileExistsError):
        source.storage().write(source.locations()[0] + "a", [b"second"], 0o600)
    assert (remote.source / "a").read_text() == "first"
