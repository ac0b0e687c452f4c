"""Loads a framework's adapter once the program has imported that framework."""

from types import ModuleType

import wrapt

from opscope.capture.session import Adapter, Session


def _torch_adapter(session: Session) -> Adapter:
    from opscope.capture.torch.adapter import TorchAdapter

    return TorchAdapter(session)


def attach_on_import(session: Session) -> None:
    def attach(_module: ModuleType) -> None:
        if session.is_open:
            session.attach("torch", _torch_adapter)

    wrapt.register_post_import_hook(attach, "torch")
