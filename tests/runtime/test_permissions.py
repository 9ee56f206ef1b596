import os
import subprocess

import pytest

import reshelve
from fixtures.support import SKIP_DUPLICATES, TINY_LIMITS, get_column_by_path, require_program

pytestmark = pytest.mark.quick


def run_setfacl(path, *arguments):
    subprocess.run([require_program("setfacl"), *arguments, path], check=True)


def run_named_query(share, name, *columns):
    return reshelve.History(share.history).query(name).select(columns).rows()


def create_files_with_acls(share):
    share.put({"hr": None, "plain": "p"})
    run_setfacl(share.source / "hr", "-d", "-m", "u:1234:r--")
    share.put({"hr/pay": "x"})
    run_setfacl(share.source / "hr/pay", "-m", "g:4321:rw-")
    return share


def test_owner_group_mode_and_acls_are_fields(share):
    run = create_files_with_acls(share).tag(sizes=TINY_LIMITS)
    assert get_column_by_path(run, "mode") == {"hr/pay": "0674", "plain": "0644"}
    assert set(get_column_by_path(run, "group").values()) == {(share.source / "plain").group()}
    assert get_column_by_path(run, "acl") == {"hr/pay": ["group:4321:rw-"], "plain": None}
    assert get_column_by_path(run, "inheritedAcl")["hr/pay"] == ["user:1234:r--", "group::r-x"]
    assert "default:user:1234:r--" in get_column_by_path(run, "acl", "folder")["hr"]


def test_inherited_entries_are_in_sidecars_only_with_inherit_acls(share):
    create_files_with_acls(share).run(output={"include_unmapped": True})
    assert share.sidecar("hr/pay")["acl"] == "group:4321:rw-"
    assert "inheritedAcl" not in share.sidecar("hr/pay")
    assert not share.run(output={"inherit_acls": True}).warnings
    assert share.sidecar("hr/pay")["inheritedAcl"] == "user:1234:r--,group::r-x"


def test_denying_acl_entry_makes_copy_private(share):
    share.put({"denied": "1", "open": "2", "d/below": "3"})
    run_setfacl(share.source / "denied", "-m", "u:1234:---")
    run_setfacl(share.source / "open", "-m", "u:1234:rw-")
    run_setfacl(share.source / "d", "-m", "g:1234:---")
    share.run()
    modes = {name: (share.out / name).stat().st_mode & 0o777 for name in share.delivered()}
    assert modes == {"denied": 0o600, "open": 0o644, "d/below": 0o600}


def test_permissions_query_returns_one_row_per_entry(share):
    create_files_with_acls(share).run()
    owner, group = (share.source / "plain").owner(), (share.source / "plain").group()
    rows = run_named_query(
        share, "permissions", "target", "principal_type", "principal", "rights", "inherited"
    )
    assert {row[1:] for row in rows if row[0] == "hr/pay"} == {
        ("user", owner, "rw-", False),
        ("user", "1234", "r--", True),
        ("group", group, "r-x", True),
        ("group", "4321", "rw-", False),
        ("other", None, "r--", False),
    }
    assert [row[3] for row in rows if row[0] == "plain"] == ["rw-", "r--", "r--"]


def test_access_widened_lists_files_with_additional_readers(share):
    names = [
        "hr/stays",
        "hr/sub/stays",
        "hr/moved",
        "hr/filed",
        "public/own",
        "public/moved",
        "public/x",
    ]
    share.put({name: name for name in names}).put(
        {"hr/copy": "same", "public/c": "same"}, date=(2020, 1, 1)
    )
    os.chmod(share.source / "hr", 0o750)
    os.chmod(share.source / "hr/stays", 0o640)
    os.chmod(share.source / "public/own", 0o600)
    share.put({"home/letter": "l"})
    os.chmod(share.source / "home", 0o700)
    os.chmod(share.source / "home/letter", 0o640)
    move_stages = [
        {"type": "override_path", "pattern": f"'{target_path}'", "when": f"'#{{name}}' == '{name}'"}
        for name, target_path in (("moved", "/all"), ("filed", "/hr/2020"))
    ]
    share.run({**SKIP_DUPLICATES, "prefer": "public"}, *move_stages)
    hr_group, owner_user = f"group:{share.source.group()}", f"user:{share.source.owner()}"
    assert run_named_query(
        share, "access_widened", "source_path", "how", "readers", "readers_there"
    ) == [
        ("hr/copy", "replaced by", hr_group, "everybody"),
        ("hr/moved", "placed with", hr_group, "everybody"),
        ("public/own", "placed with", owner_user, "everybody"),
    ]
