"""A forked child is not left waiting for a thread that it has not inherited."""

import threading

from monai_fgbg._core.forks import GlobalLock
from tests.helpers import in_children


def test_a_child_finds_a_lock_free_that_another_thread_holds():
    lock, is_held, is_done = GlobalLock(), threading.Event(), threading.Event()

    def hold():
        with lock.held():
            is_held.set()
            is_done.wait()

    def take():
        with lock.held():
            pass

    (holder := threading.Thread(target=hold)).start()
    is_held.wait()
    try:
        assert in_children(take) == [0]
    finally:
        is_done.set()
        holder.join()
