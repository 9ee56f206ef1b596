"""The lower bound on the cost of some work: its system calls alone, on two processes.

    python benchmarks/floor.py SHARE           list, examine and ask for access lists
    python benchmarks/floor.py SHARE OUTPUT    copy, hash and write a fixed sidecar

It plans, checks and records nothing, and the time to find the directories is left out.
"""

import hashlib
import os
import sys
import time
from multiprocessing import Pool

from reshelve.storage.local import LocalStorage


def list_directory(directories: tuple[str, str]) -> None:
    LocalStorage().list(directories[0] + "/")


def copy_directory(directories: tuple[str, str]) -> None:
    source, output = directories
    os.makedirs(output, exist_ok=True)
    for entry in os.scandir(source):
        if entry.is_file():
            descriptor = os.open(entry.path, os.O_RDONLY)
            content = os.read(descriptor, os.fstat(descriptor).st_size)
            os.close(descriptor)
            hashlib.sha256(content).hexdigest()
            for suffix, data in (("", content), (".metadata.properties.xml", bytes(330))):
                descriptor = os.open(f"{output}/{entry.name}{suffix}", os.O_WRONLY | os.O_CREAT)
                os.write(descriptor, data)
                os.close(descriptor)


if __name__ == "__main__":
    share, output_root = [*sys.argv[1:], ""][:2]
    directories = [
        (directory, output_root + directory[len(share) :]) for directory, _, _ in os.walk(share)
    ]
    start_time = time.perf_counter()
    with Pool(2) as pool:
        pool.map(copy_directory if output_root else list_directory, directories, 25)
    os.sync()
    print(f"{time.perf_counter() - start_time:.2f} s")
