import subprocess
import sys
import threading
import time

import pytest

from hitmill.kernels.targets.cpu import parallel_map


def test_results_keep_their_order_even_when_calls_nest():
    assert parallel_map(lambda a: sum(parallel_map(lambda b: a * b, range(5), 8)), range(30), 8) == [
        *range(0, 300, 10)
    ]


def test_failure_on_any_thread_reaches_caller():
    with pytest.raises(ZeroDivisionError):
        parallel_map(lambda item: 1 / (item - 70), range(100), 3)


def test_thread_that_outlives_main_one_still_completes_its_work():
    script = """
import threading
from hitmill.kernels.targets.cpu import parallel_map
def map_after_exit():
    threading.main_thread().join()
    print(parallel_map(abs, [-1, -2], 2))
threading.Thread(target=map_after_exit).start()
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[1, 2]\n"


def test_earliest_failure_is_raised_after_all_running_calls_have_ended():
    started, ended = threading.Barrier(3, timeout=30), []

    def fail(index):
        started.wait()
        time.sleep(0.02 * (index != 2))
        ended.append(index)
        raise ValueError(index)

    with pytest.raises(ValueError, match="0"):
        parallel_map(fail, range(50), 3)
    assert sorted(ended) == [0, 1, 2]


def test_pool_threads_end_with_their_owner():
    barrier, threads = threading.Barrier(3, timeout=30), []

    def record_thread(_):
        barrier.wait()
        threads.append(threading.current_thread())

    owner = threading.Thread(target=parallel_map, args=(record_thread, range(3), 3))
    owner.start()
    owner.join()
    for thread in threads:
        thread.join(30)
    assert [thread.is_alive() for thread in threads] == [False] * 3


def test_pool_starts_no_more_threads_than_items_need():
    before = set(threading.enumerate())
    parallel_map(abs, range(3), 97)
    assert len(set(threading.enumerate()) - before) == 2
