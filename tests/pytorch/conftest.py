import os
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session", autouse=True)
def _quicker_interpreter():
    """It patches Triton's language anew at each call within a kernel, which is half of its time."""
    if "TRITON_INTERPRET" not in os.environ or not find_spec("triton"):
        yield
        return
    from triton.runtime import interpreter

    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched = set()  # the modules for which that has been done, in this launch

    def once_for_each_module(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_language(function)
        return None

    def afresh(*arguments, **keywords):
        patched.clear()
        return launch(*arguments, **keywords)

    with (
        mock.patch.object(interpreter, "_patch_lang", once_for_each_module),
        mock.patch.object(interpreter.GridExecutor, "__call__", afresh),
    ):
        yield
