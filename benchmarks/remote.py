"""Time migrations from Samba and SeaweedFS beside `rclone copy`, with and without latency.

    python benchmarks/remote.py --directory /dev/shm/remote [smb] [s3]

It needs smbd, weed and rclone, and starts the servers on 127.0.0.1. Latency comes from a relay in
this process. Servers, relay and client share the machine's cores. rclone runs with its defaults,
and with as many transfers as reshelve has requests in flight on two cores. reshelve also hashes,
reads access control lists, and writes sidecars and history.
"""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

from share import make_share

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from fixtures.servers import LOOPBACK, PASSWORD, USER, Relay, Samba, Seaweed, Server

RESHELVE = str(Path(sys.executable).with_name("reshelve"))
#: Seconds added to each round trip, and files.
CASES = ((0.0, 15_000), (0.02, 2_500))
TUNED = ["--transfers=64", "--checkers=64"]


def count_content_hashes(directory: Path) -> Counter[bytes]:
    files = (path for path in directory.rglob("*") if path.is_file() and path.suffix != ".xml")
    return Counter(hashlib.sha256(path.read_bytes()).digest() for path in files)


def upload_share(server: Seaweed, share: Path) -> None:
    def upload_file(path: Path) -> None:
        key = server.get_relative_path(path)
        server.client.put_object(Bucket=server.bucket, Key=key, Body=path.read_bytes())

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(upload_file, filter(Path.is_file, share.rglob("*"))))


def build_environment(server: Server, port: int) -> dict[str, str]:
    """Return the environment with both programs' credentials. rclone's remote is called `far`."""
    if server.scheme == "smb":
        obscured = subprocess.check_output(["rclone", "obscure", PASSWORD], text=True).strip()
        reshelve_settings = {"RESHELVE_SMB_USER": USER, "RESHELVE_SMB_PASSWORD": PASSWORD}
        rclone_settings = {"HOST": LOOPBACK, "PORT": str(port), "USER": USER, "PASS": obscured}
    else:
        endpoint = f"http://{LOOPBACK}:{port}"
        keys = {"ACCESS_KEY_ID": "tester", "SECRET_ACCESS_KEY": PASSWORD}
        reshelve_settings = {"AWS_ENDPOINT_URL": endpoint} | {
            f"AWS_{name}": keys[name] for name in keys
        }
        rclone_settings = {
            "PROVIDER": "SeaweedFS",
            "ENDPOINT": endpoint,
            "ENV_AUTH": "false",
            **keys,
        }
    rclone_settings["TYPE"] = server.scheme
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "RESHELVE_"))}
    inherited["AWS_EC2_METADATA_DISABLED"] = "true"
    return (
        inherited
        | reshelve_settings
        | {f"RCLONE_CONFIG_FAR_{name}": value for name, value in rclone_settings.items()}
    )


def compare_with_rclone(server: Server, share: Path, delay: float, directory: Path) -> None:
    output_directory, history, expected = (
        directory / "out",
        directory / "history",
        count_content_hashes(share),
    )
    file_count = expected.total()
    with Relay(server.port, delay) if delay else nullcontext() as relay:
        port = (relay or server).port
        copy = [
            "rclone",
            "copy",
            "--config=",
            f"far:docs/{server.get_relative_path(share)}",
            output_directory,
        ]
        url = server.build_options(share, port)["path"]
        commands = {
            "reshelve": [RESHELVE, "migrate", url, output_directory, "--history", history],
            "rclone": copy,
            "rclone, 64 transfers": [*copy, *TUNED],
        }
        print(f"{server.scheme}, {file_count:,} files, {delay * 1000:.0f} ms added")
        environment, reshelve_seconds = build_environment(server, port), None
        for name, command in commands.items():
            start_time = time.perf_counter()
            result = subprocess.run(command, env=environment, capture_output=True, text=True)
            seconds = time.perf_counter() - start_time
            if result.returncode or count_content_hashes(output_directory) != expected:
                sys.exit(f"{name} did not copy the share:\n{result.stdout}{result.stderr}")
            reshelve_seconds = reshelve_seconds or seconds
            print(
                f"  {name:22}{seconds:7.1f} s{file_count / seconds:8,.0f} "
                f"files/s{seconds / reshelve_seconds:6.1f}x"
            )
            shutil.rmtree(output_directory)
        shutil.rmtree(history)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="smb|s3", default=["smb", "s3"])
    parser.add_argument("--directory", type=Path, required=True, help="new; deleted afterwards")
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    directory = arguments.directory.resolve()
    directory.mkdir(parents=True)
    try:
        root = directory / "served"
        shares = {delay: root / f"share-{n}" for n, (delay, _) in enumerate(CASES)}
        for delay, files in CASES:
            make_share(shares[delay], round(files * arguments.scale), 8_000, arguments.seed)
        for kind in arguments.kinds:
            server_class, program = {"smb": (Samba, "smbd"), "s3": (Seaweed, "weed")}[kind]
            program_path = shutil.which(program) or sys.exit(f"{program} is not installed")
            with server_class(program_path, directory / kind, root) as server:
                for delay, share in shares.items():
                    if isinstance(server, Seaweed):
                        upload_share(server, share)
                    compare_with_rclone(server, share, delay, directory)
    finally:
        shutil.rmtree(directory)


if __name__ == "__main__":
    main()
