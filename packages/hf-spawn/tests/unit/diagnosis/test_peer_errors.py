import pytest

from hf_spawn import is_peer_error
from hf_spawn._diagnosis.peer_errors import abort_for_a_peer

CLOSED = "[gloo] Connection closed by peer"
OPERATOR = "RuntimeError: the current working operator name is HcclAllreduce.\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:4242", True),
        ("RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 2000ms for recv", True),
        (
            "torch.distributed.DistNetworkError: Failed to recv, got 0 bytes. Connection was likely closed.",
            True,
        ),
        ("torch.distributed.DistBackendError: ncclRemoteError: A call failed", True),
        ("torch.distributed.DistNetworkError: The server socket has failed to listen: address in use", False),
        ("ConnectionResetError: [Errno 104] Connection reset by peer", False),
        (OPERATOR + "rtStreamSynchronizeWithTimeout execute failed, reason=[aicore exception]", False),
        (OPERATOR + "rtStreamSynchronize execute failed, reason=[aicore timeout]", False),
        (OPERATOR + "rtStreamSynchronizeWithTimeout execute failed", False),
        ("RuntimeError: ACL stream synchronize failed, error code:507048", True),
        ("RuntimeError: size mismatch, got 507048", False),
        ("undeclared.PeerError: timed out waiting for rank 3", False),
        ("RuntimeError: the download timed out", False),
        ("AssertionError: assert 'nccl' == 'timeout'", False),
    ],
)
def test_only_a_collective_librarys_word_of_a_lost_rank_counts(text, expected):
    assert is_peer_error(text) is expected


def test_an_exception_counts_by_its_causes_too():
    wrapped = ValueError("the step failed")
    assert not is_peer_error(wrapped)
    wrapped.__cause__ = RuntimeError("[gloo] Read error: Connection reset by peer")
    assert is_peer_error(wrapped)


def collective():
    raise RuntimeError(CLOSED)


def in_finally():
    try:
        raise ValueError
    finally:
        collective()


def before_raising_again():
    try:
        raise ValueError
    except ValueError:
        collective()
        raise


def in_a_catch_all():
    try:
        raise ValueError
    except Exception:  # noqa: BLE001
        collective()


def in_an_expected_case():
    try:
        raise FileNotFoundError
    except FileNotFoundError:
        collective()


def in_other_words():
    try:
        raise ConnectionResetError
    except OSError:
        raise RuntimeError(CLOSED)  # noqa: B904


def before_a_failed_clean_up():
    try:
        collective()
    finally:
        raise KeyError


@pytest.mark.parametrize(
    ("fails", "expected"),
    [
        (in_finally, False),
        (before_raising_again, False),
        (in_a_catch_all, False),
        (in_an_expected_case, True),
        (in_other_words, True),
        (before_a_failed_clean_up, True),
    ],
)
def test_a_chain_counts_by_what_was_ending_the_rank(fails, expected):
    with pytest.raises((RuntimeError, KeyError)) as caught:
        fails()
    assert is_peer_error(caught.value) is expected


WATCHDOG = "  what():  [PG ID 0 Rank 0] Process group watchdog thread terminated with exception: "
TIMEOUT = "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1)\n"
FRAMES = "Exception raised from run at ProcessGroupNCCL.cpp:1\nframe #0: c10d::ProcessGroupNCCL::watchdog\n"


@pytest.mark.parametrize(
    ("stderr", "expected"),
    [
        (WATCHDOG + TIMEOUT + FRAMES, True),
        (TIMEOUT + "To avoid data inconsistency, we are taking the entire process down.", True),
        (WATCHDOG + "NCCL error: remote process exited or there was a network error\n" + FRAMES, True),
        (WATCHDOG + "CUDA error: the launch timed out and was terminated\n" + FRAMES, False),
        (TIMEOUT + "  what():  std::bad_alloc", False),
        ("NCCL INFO timeout set to 22\nfree(): invalid pointer", False),
    ],
)
def test_only_an_abort_that_blames_a_peer_marks_a_victim(stderr, expected):
    assert bool(abort_for_a_peer(stderr)) is expected
