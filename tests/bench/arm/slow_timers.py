"""Runs under qemu: the server, with its timers slowed so that they do not fire during a call.

It also prints where the interpreter's bytecode loop lies, for stages.py.
"""

import ctypes
import runpy
import sys
from functools import partialmethod
from socketserver import BaseServer

import uvloop

SLOWDOWN = 1000


class Loop(uvloop.Loop):
    def call_later(self, delay, *arguments, **options):
        return super().call_later(delay * SLOWDOWN, *arguments, **options)


def bytecode_loop():
    """The function's address and size. glibc's dladdr1 gives its entry in the symbol table."""
    start = ctypes.cast(ctypes.pythonapi._PyEval_EvalFrameDefault, ctypes.c_void_p)
    names, symbol = (ctypes.c_void_p * 4)(), ctypes.POINTER(ctypes.c_uint64)()
    ctypes.CDLL(None).dladdr1(start, names, ctypes.byref(symbol), 1)
    return start.value, symbol[2]


print("bytecode loop:", *bytecode_loop(), flush=True)
uvloop.new_event_loop = Loop
BaseServer.serve_forever = partialmethod(BaseServer.serve_forever, 0.5 * SLOWDOWN)
sys.setswitchinterval(sys.getswitchinterval() * SLOWDOWN)
runpy.run_module("lodserve_server", run_name="__main__", alter_sys=True)
