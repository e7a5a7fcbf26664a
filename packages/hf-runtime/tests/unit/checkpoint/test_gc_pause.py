"""The cycle collector is left as the script had it."""

import gc
import os

import pytest

from hf_runtime._checkpoint.gc_pause import gc_paused


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("is_enabled", [True, False])
def test_neither_an_error_nor_a_fork_leaves_the_collector_changed(is_enabled):
    def fork_and_fail():
        with gc_paused():
            assert not gc.isenabled()
            if not (child := os.fork()):
                os._exit(gc.isenabled())
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == is_enabled
            raise KeyError

    gc.enable() if is_enabled else gc.disable()
    try:
        with pytest.raises(KeyError):
            fork_and_fail()
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()
