import threading
import time

import pytest

from reshelve.storage.retry import map_with_threads

pytestmark = pytest.mark.quick


def test_io_bound_function_runs_on_many_threads():
    def sleep_and_get_thread_id(item):
        time.sleep(0.01)
        return item, threading.get_ident()

    items, thread_ids = zip(*map_with_threads(sleep_and_get_thread_id, range(100)), strict=True)
    assert list(items) == list(range(100))
    assert len(set(thread_ids)) > 8
