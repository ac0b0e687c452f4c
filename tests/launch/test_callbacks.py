"""`record()` entered from a trainer's callback, which a stop passes without a call of the one that would leave it."""

import sys
from pathlib import Path

import pytest
from harness import execute, fork, line_of, write_script
from launched import FAULTY_LINE, PROGRAMS, born

LIGHTNING = Path(__file__).parent.parent / "real" / "lightning_model.py"
# The fork server leaves without Python's own ending.
WITH_EXIT_HANDLERS = """
    import atexit, runpy, sys
    sys.argv = sys.argv[1:]
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()
"""
TRAINER = """
    import sys
    from contextlib import ExitStack
    import opscope
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

    class Recorded(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == int(sys.argv[2]):
                self.recording = ExitStack()
                self.recording.enter_context(opscope.record("recording", mode=sys.argv[1]))
        def on_train_begin(self, *args, **kwargs):
            if sys.argv[2] == "-1":
                self.block = opscope.record("recording", mode=sys.argv[1])
                self.block.__enter__()

    class Ordered(Trainer):
        def _get_train_sampler(self, *args): return range(8)

    config = LlamaConfig(vocab_size=64, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    rows = [{"input_ids": [i + 1] * 4, "labels": [-100 if i == 5 else i + 1] * 4} for i in range(8)]
    args = TrainingArguments("out", per_device_train_batch_size=1, use_cpu=True, save_strategy="no", report_to=[])
    Ordered(LlamaForCausalLM(config), args, train_dataset=rows, callbacks=[Recorded()]).train()
"""
LIGHTNING_CALLBACK = """
import opscope
from contextlib import ExitStack
class Recorded(lightning.Callback):
    def on_train_start(self, trainer, module):
        self.recording = ExitStack()
        self.recording.enter_context(opscope.record("recording"))
    def on_train_end(self, trainer, module):
        self.recording.close()
callbacks.append(Recorded())
trainer = """


def run_to_exit(folder, script, *arguments):
    return fork("trainers", [str(write_script(folder, WITH_EXIT_HANDLERS, "main.py")), script, *arguments], folder)


@pytest.mark.torch
@pytest.mark.parametrize(("mode", "first_step"), [("guard", -1), ("trace", 2)])
def test_the_hugging_face_trainer(tmp_path, mode, first_step):
    status, _, stderr = run_to_exit(tmp_path, write_script(tmp_path, TRAINER), mode, str(first_step))

    assert (status, stderr.count("division by zero (0 / 0)")) == (3, 1), stderr
    assert born(tmp_path / "recording")[2] == 5 - max(first_step, 0)


@pytest.mark.torch
def test_lightning(tmp_path):
    script = write_script(tmp_path, LIGHTNING.read_text().replace("\ntrainer = ", LIGHTNING_CALLBACK))
    status, _, stderr = run_to_exit(tmp_path, script, "bug")

    assert (status, stderr.count("singular gradient")) == (3, 1), stderr
    assert born(tmp_path / "recording") == ("train.py", line_of(script, "# planted"), 5)


@pytest.mark.torch
def test_a_block_that_is_never_left_answers_after_its_cell_or_at_the_exit(tmp_path):
    source = f"""
        import sys, opscope
        from IPython.core.interactiveshell import InteractiveShell
        sys.path.insert(0, {str(PROGRAMS)!r})
        from train import train
        InteractiveShell.instance(user_ns=dict(globals())).run_cell("opscope.record('cell').__enter__(); train(1.0)")
        print("next cell", file=sys.stderr)
        opscope.record("script").__enter__()
        train(0.5)
    """
    done = execute(sys.executable, write_script(tmp_path, source, "kernel.py"), cwd=tmp_path, env={"IPYTHONDIR": "."})
    in_cell, _, at_exit = done.stderr.partition("next cell")

    assert (done.returncode, "log of zero" in in_cell, "log of a negative" in at_exit) == (3, True, True)
    assert born(tmp_path / "cell") == born(tmp_path / "script") == ("train.py", FAULTY_LINE, 2)
