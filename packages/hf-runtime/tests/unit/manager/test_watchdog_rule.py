from hf_runtime._manager.watchdog import AwakeClock, Watchdog


def verdicts(*looks):
    watchdog = Watchdog()
    return [watchdog.verdict(*each) for each in looks]


def test_the_limit_counts_from_the_last_sign_of_life():
    assert verdicts((0, "a", 10), (9, "b", 10), (19, "b", 10), (20, "b", 10)) == [
        *[None] * 3,
        "no output for 10 s",
    ]


def test_a_shorter_limit_counts_from_when_it_is_set():
    assert verdicts((0, "a", 99), (50, "a", 3), (53, "a", 3), (54, "a", 3)) == [
        *[None] * 3,
        "no output for 3 s",
    ]


def test_a_declared_task_lengthens_the_limit_and_never_shortens_it():
    assert verdicts((0, "a", 10), (300, "a", 10, 300), (301, "a", 10, 300)) == [
        None,
        None,
        "no output for 300 s",
    ]
    assert verdicts((0, "a", 999), (400, "a", 999, 300)) == [None, None]


def test_a_pause_of_the_whole_job_is_not_counted():
    clock = AwakeClock(iter([100, 100.25, 7000, 7000.25]).__next__)
    assert [clock(), clock(), clock()] == [0.25, 0.75, 1.0]
