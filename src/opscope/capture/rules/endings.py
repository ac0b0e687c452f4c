"""Whether a program ended because of a non-finite value."""

import dis

from opscope.capture.lineage import Flow
from opscope.recording.vocabulary import Cause


def was_deliberate(failure: BaseException) -> bool:
    """Whether a `raise`, an `assert` or `sys.exit` ended the program, rather than an operation that failed."""
    last = failure.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    is_raised = last is not None and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return is_raised or isinstance(failure, SystemExit)


def is_unintended(flow: Flow) -> bool:
    return not flow.source.is_deliberate or flow.source.cause in (Cause.DATA, Cause.UNINITIALISED)
