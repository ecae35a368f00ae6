"""What runs inside vLLM. vLLM loads `register` in every process, whether or not ompplace is wanted."""

import os

from ompplace import _protocol as protocol
from ompplace._text import unquoted


def register() -> None:
    """The `vllm.general_plugins` entry point."""
    switch = unquoted(os.environ.get(protocol.VLLM, ""))
    if switch or protocol.role_in(os.environ):
        from ompplace._vllm.plugin import plug_in

        plug_in(switch or protocol.ON)
