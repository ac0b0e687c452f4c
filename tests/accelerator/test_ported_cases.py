"""PyTorch's cases, ported line for line to the simulated device, have the answers that they have on the CPU."""

import json
import re

import pytest
from harness import CASES, run_preloaded
from test_cases import MODES, assert_right

LEFT_OUT = {
    "PyTorch refuses a backward pass in a child that is forked after one on a device": """forked_child process_child
        sweep_worker""",
    "NumPy cannot share a device's memory": "numpy_compress numpy_write",
    "PyTorch allows flex_attention only on devices that it lists": "flex_merge",
    "the simulated device has no sparse tensors": "graph_degree hook_sparse_rescale sparse_poincare",
}
IN_CI = {
    "trace": "func_kernel grad_scaler gradient_penalty inplace_view rollout_break worker_standardise",
    "guard": "adam_half custom_function fused_scaler_norm gan_saturation pinn_second_derivative",
}
CHANGES = {
    r"(?m)^import torch$": "import torch, simdevice; simdevice.as_default()",
    r'"cpu"': '"sim"',
    r"torch\.from_numpy\(([^()]|\([^()]*\))*\)": r'\g<0>.to("sim")',
    r"(ThreadPoolExecutor\([^()]+)\)": r"\1, initializer=simdevice.as_default)",
    r"\.numpy\(\)": ".cpu().numpy()",
}
CHANGES_WITH_WORKERS = {
    r"(?m)^from torch.utils.data import .*": r"\g<0>; import simdevice; DataLoader = simdevice.moving(DataLoader)",
    r"(?m)^ +model = .*": r'\g<0>.to("sim")',
}


def short(name):
    return name.removeprefix("torch_").removesuffix(".py")


PORTED = [
    pytest.param(
        CASES / "torch" / name,
        case,
        mode,
        id=f"{short(name)}-{mode}",
        marks=[] if short(name) in IN_CI[mode].split() else [pytest.mark.thorough],
    )
    for name, case in json.loads((CASES / "torch" / "expected.json").read_text()).items()
    for mode in case.get("modes", MODES)
    if short(name) not in " ".join(LEFT_OUT.values()).split()
]


@pytest.mark.slow
@pytest.mark.parametrize(("script", "expected", "mode"), PORTED)
def test_ported_case(script, expected, mode, tmp_path):
    text = script.read_text()
    for pattern, replacement in (CHANGES_WITH_WORKERS if "num_workers" in text else CHANGES).items():
        text = re.sub(pattern, replacement, text)
    assert "simdevice" in text
    (tmp_path / script.name).write_text(text)

    run = run_preloaded(tmp_path / script.name, tmp_path / "recording", "--mode", mode, framework="simdevice")

    assert_right(run, expected, mode)
