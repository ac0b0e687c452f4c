import sys

from harness import execute, write_script

PROGRAM = """
    import signal, sys
    from opscope.recording.locks import RLock
    signal.signal(signal.SIGALRM, lambda *_: sys.exit())
    lock, holds = RLock(), set()
    with lock:
        for _ in range(500):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-4)
                while True:
                    with lock:
                        abs(0)
            except SystemExit:
                holds.add(repr(lock).partition("count=")[2].split()[0])
    print(*holds)
"""


def test_a_signal_handler_that_raises_leaves_the_lock_as_it_was(tmp_path):
    done = execute(sys.executable, write_script(tmp_path, PROGRAM))
    assert done.stdout == "1\n", done.stderr
