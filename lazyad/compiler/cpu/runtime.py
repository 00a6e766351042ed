"""The native code that every plan shares: its entry from Python, and its ways back there.

A plan is a table of 64-bit words. Each record is `[function, length, *words]`, and a null function
ends a run of records. The entry is a built-in function, because a call through ctypes would cost
more than a small plan does.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from lazyad.compiler.cpu.convention import DONE, FAILED, MISMATCH, RAISED, field
from lazyad.compiler.cpu.machine import Code, address_of
from lazyad.compiler.cpu.pool import POOL, WORKER
from lazyad.compiler.ir.buffers import FIRST_ARGUMENT
from lazyad.graph.internals import ALIGNED_FLAG, ARRAY_LAYOUT, check_array_layout

_FASTCALL = 0x80
_SWAPPED = ord(">" if sys.byteorder == "little" else "<")
_PYTHON_API = (
    "PyEval_SaveThread PyEval_RestoreThread PyLong_FromLong PyThread_allocate_lock "
    "PyThread_acquire_lock PyThread_release_lock PyThread_start_new_thread PyGILState_Ensure "
    "PyGILState_Release PyErr_CheckSignals PyObject_Vectorcall PyLong_AsLongLong Py_DecRef "
    "PyLong_FromVoidPtr"
)

_RUN = """
define i32 @run(ptr %blocks, ptr %first) {
start:
  br label %next
next:
  %record = phi ptr [%first, %start], [%following, %call]
  %function = load ptr, ptr %record
  %ended = icmp eq ptr %function, null
  br i1 %ended, label %done, label %call
call:
  %length.at = getelementptr i64, ptr %record, i64 1
  %length = load i64, ptr %length.at
  %words = getelementptr i64, ptr %record, i64 2
  %following = getelementptr i64, ptr %words, i64 %length
  %status = call i32 %function(ptr %blocks, ptr %words)
  %passed = icmp eq i32 %status, 0
  br i1 %passed, label %next, label %done
done:
  %result = phi i32 [0, %next], [%status, %call]
  ret i32 %result
}
"""


# `self` is an array of words: [records, constants, scratch offset, release the GIL?, arguments,
# ndarray's type, further blocks], then for each argument [scalar type, ndim, *(extent, stride)].
# Before the blocks stand the call's arguments (-3), their number (-2) and that of the blocks (-1).
_ENTRY = f"""
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyLong_FromLong(i64)

define ptr @entry(ptr %self, ptr %args, i64 %count) {{
start:
  {field("header", "ptr", "self", ARRAY_LAYOUT.data)}
  {field("records", "ptr", "header", 0)}
  {field("constants", "ptr", "header", 8)}
  {field("scratch.offset", "i64", "header", 16)}
  {field("releases", "i64", "header", 24)}
  {field("checked", "i64", "header", 32)}
  {field("ndarray", "ptr", "header", 40)}
  {field("further", "i64", "header", 48)}
  %specs = getelementptr i64, ptr %header, i64 7
  %given = add i64 %count, {FIRST_ARGUMENT - 1}
  %blocks.count = add i64 %given, %further
  %room = add i64 %blocks.count, 3
  %space = alloca ptr, i64 %room
  store ptr %args, ptr %space
  %count.slot = getelementptr ptr, ptr %space, i64 1
  store i64 %count, ptr %count.slot
  %blocks.count.slot = getelementptr ptr, ptr %space, i64 2
  store i64 %blocks.count, ptr %blocks.count.slot
  %blocks = getelementptr ptr, ptr %space, i64 3
  %workspace = load ptr, ptr %args
  {field("arena", "ptr", "workspace", ARRAY_LAYOUT.data)}
  %scratch = getelementptr i8, ptr %arena, i64 %scratch.offset
  store ptr %arena, ptr %blocks
  %scratch.slot = getelementptr ptr, ptr %blocks, i64 1
  store ptr %scratch, ptr %scratch.slot
  %constants.slot = getelementptr ptr, ptr %blocks, i64 2
  store ptr %constants, ptr %constants.slot
  br label %next
next:
  %k = phi i64 [1, %start], [%k.next, %accept]
  %spec = phi ptr [%specs, %start], [%spec.next, %accept]
  %more = icmp slt i64 %k, %count
  br i1 %more, label %argument, label %go
argument:
  %array.at = getelementptr ptr, ptr %args, i64 %k
  %array = load ptr, ptr %array.at
  %is.result = icmp sgt i64 %k, %checked
  br i1 %is.result, label %accept, label %check.type
check.type:
  {field("type", "ptr", "array", ARRAY_LAYOUT.type)}
  %is.array = icmp eq ptr %type, %ndarray
  br i1 %is.array, label %check.dtype, label %mismatch
check.dtype:
  {field("descr", "ptr", "array", ARRAY_LAYOUT.descr)}
  {field("scalar", "ptr", "descr", ARRAY_LAYOUT.scalar_type)}
  {field("order", "i8", "descr", ARRAY_LAYOUT.byte_order)}
  {field("flags", "i32", "array", ARRAY_LAYOUT.flags)}
  {field("ndim.narrow", "i32", "array", ARRAY_LAYOUT.ndim)}
  {field("shape", "ptr", "array", ARRAY_LAYOUT.shape)}
  {field("strides", "ptr", "array", ARRAY_LAYOUT.strides)}
  {field("want.scalar", "ptr", "spec", 0)}
  {field("want.ndim", "i64", "spec", 8)}
  %pairs = getelementptr i64, ptr %spec, i64 2
  %ndim = zext i32 %ndim.narrow to i64
  %aligned.bit = and i32 %flags, {ALIGNED_FLAG}
  %ok.1 = icmp ne i32 %aligned.bit, 0
  %ok.2 = icmp eq ptr %scalar, %want.scalar
  %ok.3 = icmp ne i8 %order, {_SWAPPED}
  %ok.4 = icmp eq i64 %ndim, %want.ndim
  %ok.12 = and i1 %ok.1, %ok.2
  %ok.34 = and i1 %ok.3, %ok.4
  %ok = and i1 %ok.12, %ok.34
  br i1 %ok, label %next.axis, label %mismatch
next.axis:
  %axis = phi i64 [0, %check.dtype], [%axis.next, %check.axis]
  %pair = phi ptr [%pairs, %check.dtype], [%pair.next, %check.axis]
  %more.axes = icmp slt i64 %axis, %ndim
  br i1 %more.axes, label %check.axis, label %accept
check.axis:
  %extent.at = getelementptr i64, ptr %shape, i64 %axis
  %extent = load i64, ptr %extent.at
  %stride.at = getelementptr i64, ptr %strides, i64 %axis
  %stride = load i64, ptr %stride.at
  {field("want.extent", "i64", "pair", 0)}
  {field("want.stride", "i64", "pair", 8)}
  %same.extent = icmp eq i64 %extent, %want.extent
  %same.stride = icmp eq i64 %stride, %want.stride
  %same = and i1 %same.extent, %same.stride
  %axis.next = add i64 %axis, 1
  %pair.next = getelementptr i64, ptr %pair, i64 2
  br i1 %same, label %next.axis, label %mismatch
accept:
  %spec.next = phi ptr [%spec, %argument], [%pair, %next.axis]
  {field("data", "ptr", "array", ARRAY_LAYOUT.data)}
  %block = add i64 %k, {FIRST_ARGUMENT - 1}
  %slot = getelementptr ptr, ptr %blocks, i64 %block
  store ptr %data, ptr %slot
  %k.next = add i64 %k, 1
  br label %next
go:
  %keeps = icmp eq i64 %releases, 0
  br i1 %keeps, label %quick, label %long
quick:
  %quick.status = call i32 @run(ptr %blocks, ptr %records)
  br label %done
long:
  %thread = call ptr @PyEval_SaveThread()
  %long.status = call i32 @run(ptr %blocks, ptr %records)
  call void @PyEval_RestoreThread(ptr %thread)
  br label %done
mismatch:
  br label %done
done:
  %status = phi i32 [%quick.status, %quick], [%long.status, %long], [{MISMATCH}, %mismatch]
  %has.raised = icmp eq i32 %status, {RAISED}
  br i1 %has.raised, label %raise, label %report
raise:
  ret ptr null
report:
  %wide = zext i32 %status to i64
  %result = call ptr @PyLong_FromLong(i64 %wide)
  ret ptr %result
}}
"""

# The words of `settle` are [block, offset]: it points the block at that place in the arena.
# `python` calls its one word, an object, with the blocks' address and the plan's own arguments.
# `signals` runs Python's signal handlers, so that Ctrl-C ends a long loop. It also ends the
# steps that other threads are running, once one has failed.
_SERVICES = f"""
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare i32 @PyErr_CheckSignals()
declare ptr @PyObject_Vectorcall(ptr, ptr, i64, ptr)
declare ptr @PyLong_FromVoidPtr(ptr)
declare i64 @PyLong_AsLongLong(ptr)
declare void @Py_DecRef(ptr)

define i32 @settle(ptr %blocks, ptr %words) {{
  {field("block", "i64", "words", 0)}
  {field("offset", "i64", "words", 8)}
  %arena = load ptr, ptr %blocks
  %home = getelementptr i8, ptr %arena, i64 %offset
  %slot = getelementptr ptr, ptr %blocks, i64 %block
  store ptr %home, ptr %slot
  ret i32 {DONE}
}}

define i32 @python(ptr %blocks, ptr %words) {{
start:
  {field("args", "ptr", "blocks", -24)}
  {field("count", "i64", "blocks", -16)}
  %callable = load ptr, ptr %words
  %total = add i64 %count, 1
  %all = alloca ptr, i64 %total
  %rest = getelementptr ptr, ptr %all, i64 1
  %bytes = mul i64 %count, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %rest, ptr %args, i64 %bytes, i1 false)
  %gil = call i32 @PyGILState_Ensure()
  %address = call ptr @PyLong_FromVoidPtr(ptr %blocks)
  %is.missing = icmp eq ptr %address, null
  br i1 %is.missing, label %done, label %call
call:
  store ptr %address, ptr %all
  %result = call ptr @PyObject_Vectorcall(ptr %callable, ptr %all, i64 %total, ptr null)
  call void @Py_DecRef(ptr %address)
  %has.raised = icmp eq ptr %result, null
  br i1 %has.raised, label %done, label %returned
returned:
  %wide = call i64 @PyLong_AsLongLong(ptr %result)
  %narrow = trunc i64 %wide to i32
  call void @Py_DecRef(ptr %result)
  br label %done
done:
  %status = phi i32 [{RAISED}, %start], [{RAISED}, %call], [%narrow, %returned]
  call void @PyGILState_Release(i32 %gil)
  ret i32 %status
}}

define i32 @signals(ptr %blocks) {{
start:
  {field("role", "i64", "blocks", -8)}
  %failed = load atomic i64, ptr @failed seq_cst, align 8
  %is.sharing = icmp sle i64 %role, {WORKER}
  %has.failed = icmp ne i64 %failed, 0
  %is.over = and i1 %is.sharing, %has.failed
  %is.worker = icmp eq i64 %role, {WORKER}
  %is.settled = or i1 %is.over, %is.worker
  br i1 %is.settled, label %settled, label %ask
settled:
  %known = select i1 %is.over, i32 {FAILED}, i32 {DONE}
  ret i32 %known
ask:
  %gil = call i32 @PyGILState_Ensure()
  %outcome = call i32 @PyErr_CheckSignals()
  call void @PyGILState_Release(i32 %gil)
  %has.raised = icmp ne i32 %outcome, 0
  %status = select i1 %has.raised, i32 {RAISED}, i32 {DONE}
  ret i32 %status
}}
"""


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class Runtime:
    def __init__(self) -> None:
        check_array_layout()
        for name in _PYTHON_API.split():
            llvm.add_symbol(name, address_of(getattr(ctypes.pythonapi, name)))
        self._code = Code(_RUN + _ENTRY + POOL + _SERVICES)
        #: The functions of the records that run tiles on all threads, place a block, call Python.
        self.tiles, self.settle, self.python = map(
            self._code.address, ("tiles", "settle", "python")
        )
        for name in "run", "signals":
            llvm.add_symbol(f"lazyad.{name}", self._code.address(name))
        self._definition = _MethodDef(b"replay", self._code.address("entry"), _FASTCALL, None)
        self._new_builtin = ctypes.PYFUNCTYPE(
            ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
        )(("PyCFunction_NewEx", ctypes.pythonapi))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                after_in_child=ctypes.CFUNCTYPE(None)(self._code.address("forget_workers"))
            )
        # Workers may still be running this code while the interpreter shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def builtin(self, header: list[int], keep_alive: Any) -> Callable[..., int]:
        """Return a function that runs the plan which `header` describes."""
        words = np.array(header, np.int64).view(_Header)
        words.keep_alive = keep_alive
        function: Callable[..., int] = self._new_builtin(
            ctypes.addressof(self._definition), words, None
        )
        return function


class _Header(np.ndarray[Any, Any]):
    keep_alive: Any


runtime = cache(Runtime)
