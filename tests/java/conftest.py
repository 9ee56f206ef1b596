import base64
import json
import subprocess
from pathlib import Path

import pytest

from fixtures.support import find_java_17


@pytest.fixture
def java():
    """A function that runs queries of the form (kind, pattern, option, values) in one JVM.

    For each query it returns a list with one result per value, or None if Java rejects the query.
    """

    def run_queries(queries):
        lines = (
            b",".join(base64.b64encode(str(field).encode()) for field in (*parameters, *values))
            for *parameters, values in queries
        )
        command = [find_java_17(), "-XX:TieredStopAtLevel=1", Path(__file__).parent / "Oracle.java"]
        process = subprocess.run(command, input=b"\n".join(lines), capture_output=True, timeout=300)
        assert process.returncode == 0, process.stderr.decode()
        version, *results = map(json.loads, process.stdout.splitlines())
        assert version == 17
        return results

    return run_queries
