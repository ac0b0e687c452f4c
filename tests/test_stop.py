"""A stop costs the program nothing: it comes once, cuts nothing short, and its answer is always given."""

import sys

import pytest
from harness import execute, line_of, run_preloaded, write_script

MODES = pytest.mark.parametrize("mode", ["trace", "guard"])
TRAINING = """
    import atexit, os, queue, shutil, signal, sys, threading, time, torch
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    def train(steps=5, bad=3):
        for step in range(steps):
            optimizer.zero_grad()
            (model(torch.randn(4, 4)).square().mean() * (step != bad)).log().backward()  # born
            optimizer.step()
    def save(name):
        score = model(torch.ones(4)).sum()
        torch.save({"model": model.state_dict(), "score": score.item()}, name)
        print(name, bool(torch.load(name)["model"]["weight"].isfinite().all()), flush=True)
"""


def is_named(done):
    return done.status == 3 and done.stderr.count(f"train.py:{line_of(done.script, '# born')} in train") == 1


@MODES
def test_clean_up_exit_handlers_and_threads_may_run_any_op(mode, run):
    ending = """
    atexit.register(save, "handler")
    ended = threading.Event()
    thread = threading.Thread(target=lambda: ended.wait() and save("thread"))
    thread.start()
    try:
        train()
    finally:
        train(2, bad=None)
        save("finally")
        ended.set()
    """
    done = run(TRAINING + ending, "--mode", mode)
    assert (is_named(done), done.stdout) == (True, "finally True\nthread True\nhandler True\n")


@pytest.mark.parametrize(
    "ending",
    [
        "try:\n        by_hand()\n    finally:\n        save('last')",
        "try:\n        by_hand(); raise KeyError\n    except KeyError:\n        save('last')",
        "signal.signal(signal.SIGTERM, lambda *_: save('last')); by_hand(); signal.raise_signal(signal.SIGTERM)",
        "atexit.register(save, 'last'); by_hand()",
    ],
    ids=["finally", "except", "signal", "atexit"],
)
def test_harm_that_is_found_only_during_clean_up_is_undone_and_does_not_cut_it_short(ending, run):
    by_hand = """
    def by_hand():
        (model(torch.ones(4)) * 0).sqrt().sum().backward()
        model.weight.data -= model.weight.grad
    """
    done = run(TRAINING + by_hand + ending, "--mode", "guard")
    assert (done.status, done.stdout) == (3, "last True\n")


def test_a_program_that_catches_the_stop_is_not_stopped_again(run):
    ending = """
    for attempt in range(3):
        try:
            train()
        except BaseException:
            print("caught")
    print("finished")
    """
    done = run(TRAINING + ending)
    assert (is_named(done), done.stdout) == (True, "caught\nfinished\n")


@MODES
def test_a_stop_that_a_pool_hands_on_is_the_only_one(mode, run):
    ending = """
    from concurrent.futures import ThreadPoolExecutor
    try:
        ThreadPoolExecutor().submit(train).result()
    finally:
        save("last")
    print("went on")
    """
    done = run(TRAINING + ending, "--mode", mode)
    assert (is_named(done), done.stdout) == (True, "last True\n")


def test_a_slow_thread_is_named_and_awaited_after_the_answer_and_one_that_it_left_blocked_is_not(run):
    ending = """
    def write():
        while "waiting for" not in open("/dev/stderr").read(): time.sleep(0.1)  # slow
        time.sleep(5)
        print("whole", file=sys.stderr)
    threading.Thread(target=write, name="Saver").start()
    threading.Thread(target=queue.Queue().get, name="Feeder").start()
    train()
    """
    done = run(TRAINING + ending)
    waiting = f"waiting for its thread Saver at train.py:{line_of(done.script, '# slow')}"
    places = [done.stderr.index(text) for text in ("It was born", waiting, "whole", "gave up on its thread Feeder")]
    assert (is_named(done), places) == (True, sorted(places))


def test_a_rank_that_was_blocked_in_a_collective_still_writes_its_slow_checkpoint(tmp_path):
    source = """
        import os, time, torch
        torch.distributed.init_process_group("gloo")
        rank, model = torch.distributed.get_rank(), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        try:
            for step in range(4):
                (model(torch.ones(2)).square().sum() * ((step, rank) != (2, 1))).log().backward()
        finally:
            if rank == 0:
                time.sleep(7)
                print("saved", flush=True)
    """
    launcher = """
        import os, subprocess, sys
        port = str(20000 + os.getpid() % 20000)
        job = os.environ | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        ranks = [subprocess.Popen(sys.argv[1:], env=job | {"RANK": rank}) for rank in "01"]
        # Like torchrun and srun, it ends the job as soon as one rank has exited.
        status = os.waitstatus_to_exitcode(os.wait()[1])
        for rank in ranks:
            rank.kill()
        sys.exit(status)
    """
    script = write_script(tmp_path, source)
    command = [sys.executable, write_script(tmp_path, launcher, "launch.py"), sys.executable, "-m", "opscope", "run"]
    done = execute(*command, "-o", tmp_path / "job", script, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert (done.returncode, done.stdout, done.stderr.count("It was born on rank 1")) == (3, "saved\n", 1)
    assert "rank 1: waiting for rank 0, which is still at work" in done.stderr


def test_a_rank_that_no_peer_can_wake_is_ended(tmp_path):
    ending = """
    try:
        train()
    finally:
        torch.futures.Future().wait()
    """
    script = write_script(tmp_path, TRAINING + ending)
    done = run_preloaded(script, tmp_path / "job", env={"RANK": "0", "WORLD_SIZE": "2"})
    assert (is_named(done), "rank 0: gave up on the program" in done.stderr) == (True, True)


@MODES
@pytest.mark.parametrize(
    "trouble",
    [
        "shutil.rmtree('recording0')",
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2500, 2500))",
    ],
    ids=["vanished", "full"],
)
def test_the_answer_is_given_though_the_recording_cannot_be_written(trouble, mode, run):
    done = run(TRAINING + f"    train(2); time.sleep(1); {trouble}; train(300, bad=290)", "--mode", mode)
    assert (is_named(done), "log of zero" in done.stderr, "at step 292" in done.stderr) == (True, True, True)
    assert ("is not whole" in done.stderr, "To see this again" in done.stderr) == (True, False)


def test_a_healthy_run_whose_folder_has_gone_does_not_say_that_it_was_recorded(run):
    done = run(TRAINING + "    shutil.rmtree('recording0'); train(bad=None)")
    assert (done.status, "recorded in" in done.stderr, "could not be written" in done.stderr) == (0, False, True)


def test_a_look_at_the_threads_survives_a_collection_that_is_due(tmp_path):
    source = """
    import faulthandler, gc, threading
    from opscope.capture.threads import current_frames
    faulthandler.dump_traceback_later(60, exit=True)
    for threshold in range(1, 20):
        gc.collect()
        gc.set_threshold(10**6)
        garbage = [threading.local()]  # whose end takes the lock that the look holds
        garbage.append(garbage)
        del garbage
        gc.set_threshold(threshold)
        assert threading.get_ident() in current_frames() and gc.isenabled()
    """
    done = execute(sys.executable, write_script(tmp_path, source))
    assert done.returncode == 0, done.stderr
