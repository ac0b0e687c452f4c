"""A healthy PyTorch program behaves as it does under `python`."""

import pytest
from harness import line_of

MODES = pytest.mark.parametrize("mode", ["trace", "guard"])


@MODES
def test_memory_that_the_program_has_unmapped_or_that_never_existed_is_not_read(mode, run):
    source = """
        import mmap, numpy as np, torch
        from torch._subclasses import FakeTensorMode
        from torch.func import hessian, vmap

        def train(batches):
            model = torch.nn.Linear(8, 2)
            optimizer = torch.optim.AdamW(model.parameters())
            for batch in batches:
                optimizer.zero_grad(); model(batch).square().mean().backward(); optimizer.step()

        def mapped(view, keeps_tensor):
            for _ in range(3):
                memory = mmap.mmap(-1, 4096 * 32)
                tensor = torch.from_numpy(view(memory).reshape(-1, 8))
                tensor += 1
                batch = tensor.clone()
                if not keeps_tensor:
                    del tensor
                memory.close()  # which raises if anything still holds an array from frombuffer
                yield batch

        train(mapped(lambda memory: np.ndarray(4096 * 8, "f", memory), keeps_tensor=True))
        train(mapped(lambda memory: np.frombuffer(memory, "f"), keeps_tensor=False))
        with FakeTensorMode():
            train(torch.randn(6, 8) for _ in range(3))
        weight = torch.ones((), requires_grad=True)
        for _ in range(2):
            vmap(hessian(lambda x: (x * weight).abs().pow(3).sum()))(torch.ones(5, 2)).square().mean().backward()
        print(weight.grad.item())
    """
    done = run(source, "--mode", mode)
    assert (done.status, done.stdout) == (0, "216.0\n"), done.stderr


def test_guard_mode_names_bad_data_whose_memory_has_gone_by_the_check(run):
    done = run(
        """
        import mmap, numpy as np, torch
        model = torch.nn.Linear(8, 2)
        for step in range(4):
            memory = mmap.mmap(-1, 4096 * 32)
            array = np.frombuffer(memory, "f")
            array[5] = np.nan if step == 2 else 1
            batch = torch.from_numpy(array).view(-1, 8).clone()  # enters
            del array
            memory.close()
            model(batch).sum().backward()
        """,
        "--mode",
        "guard",
    )
    origin = done.json("why")["origin"]
    assert (origin["line"], origin["step"], origin["phase"]) == (line_of(done.script, "# enters"), 2, "input")


def test_guard_mode_keeps_no_file_and_a_bounded_part_of_the_inputs_of_a_loop_without_a_model(run):
    source = """
        import os, numpy as np, torch
        from torch.utils.data import DataLoader
        files = []
        for batch in DataLoader(torch.randn(200, 8), batch_size=2, num_workers=1, multiprocessing_context="fork"):
            batch.mean(0)
            files.append(len(os.listdir("/proc/self/fd")))
        def megabytes():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE") >> 20
        before, growth = megabytes(), []
        for make, size in ((torch.from_numpy, 16_000), (torch.tensor, 16_000), (torch.tensor, 2**20)):
            for _ in range(2**26 // size):
                make(np.ones(size, "f")).sum().item()
            growth.append(megabytes() - before)
        print(max(files) - files[0], max(growth))
    """
    files, megabytes = map(int, run(source, "--mode", "guard").stdout.split())
    assert (files < 10, megabytes < 160) == (True, True), (files, megabytes)  # each loop reads over 250 MB


@MODES
def test_what_a_signal_handler_raises_reaches_the_program_and_a_later_fault_is_still_found(mode, run):
    source = """
        import gc, random, signal, traceback, torch
        class Preempted(Exception): pass
        raised = caught = left_off = 0
        def handler(*_):
            global raised
            raised += 1
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            raise Preempted
        model = torch.nn.Linear(8, 8)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        def step(factor=1):
            optimizer.zero_grad()
            (model(torch.randn(4, 8)).square().mean() * factor).log().mul(1e-3).backward()  # born
            optimizer.step()
        step()
        random.seed(0)
        for number in range(1, COUNT):
            try:
                signal.signal(signal.SIGALRM, handler)
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 4e-3))
                while raised < number:
                    step()
            except Preempted as error:
                caught += 1
                in_update = "_use_grad" in [frame.name for frame in traceback.extract_tb(error.__traceback__)]
            gc.collect(1)  # which closes whatever the exception left open
            left_off += not (torch.is_grad_enabled() or in_update)
            torch.set_grad_enabled(True)  # PyTorch's own update may have been cut short between two switches
        print(raised - caught + left_off)
        step(); step(); step(0)
    """
    done = run(source.replace("COUNT", "300"), "--mode", mode, env={"OPSCOPE_DEBUG": "0"})
    assert (done.stdout, done.status) == ("0\n", 3), done.stderr
    assert done.json("why")["origin"]["line"] == line_of(done.script, "# born")


@MODES
def test_a_deep_recursion_stores_a_bounded_number_of_frames_and_its_fault_has_its_line(mode, run):
    source = """
        import sys, torch
        sys.setrecursionlimit(50_000)
        weight = torch.ones(2, requires_grad=True)
        def walk(depth, factor):
            return (weight.sum() * factor).log() if depth == 0 else walk(depth - 1, factor) + 1  # born
        for factor in (1, 1, 0):
            walk(1500, factor).backward()
    """
    done = run(source, "--mode", mode)
    origin = done.json("why")["origin"]
    assert (origin["line"], origin["step"]) == (line_of(done.script, "# born"), 2)
    (row,) = done.json("sql", "SELECT sum(len(frames)) AS frames FROM stacks")
    assert row["frames"] < 100_000  # whole stacks would have over a million


@MODES
def test_lazy_and_batched_tensors_are_no_failure_and_a_function_mode_sees_none_of_our_calls(mode, run):
    source = """
        import torch
        from torch import nn
        model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d(), nn.Linear(3, 1))
        optimizer = torch.optim.Adam(model.parameters())
        def step():
            model(torch.randn(3, 4)).abs().sum().backward(); optimizer.step()
        step()
        torch.autograd.functional.jacobian(torch.sin, torch.ones(2), vectorize=True)
        seen = set()
        class Watching(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                seen.add(func.__name__)
                return func(*args, **(kwargs or {}))
        with Watching():
            step(); step()
        print(seen & {"untyped_storage", "aminmax", "stride", "clone"})
    """
    done = run(source, "--mode", mode)
    assert (done.status, done.stdout) == (0, "set()\n"), done.stderr
