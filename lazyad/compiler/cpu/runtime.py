"""The native code that every plan shares: its entry from Python, its loop, and the thread pool.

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

from lazyad.compiler.cpu.machine import Code, address_of
from lazyad.compiler.ir.buffers import FIRST_ARGUMENT, SCRATCH

#: What a record returns: done; a check failed; other arguments; a Python exception has been set.
DONE, FAILED, MISMATCH, RAISED = range(4)
MOST_THREADS = 256
_SPINS = 2000  # each yields the core; then a worker sleeps
# In a thread's own copy of the blocks, one of these stands in place of their number.
_CALLER, _WORKER = -1, 0
_FASTCALL = 0x80
_HEAD = object.__basicsize__
# Where NumPy 2's public structs keep their fields.
_DATA, _NDIM, _SHAPE, _STRIDES, _DESCR, _FLAGS = (_HEAD + 8 * k for k in (0, 1, 2, 3, 5, 6))
_SCALAR_TYPE, _BYTE_ORDER, _ALIGNED = _HEAD, _HEAD + 10, 0x100
_SWAPPED = ord(">" if sys.byteorder == "little" else "<")
_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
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


def _field(name: str, kind: str, base: str, offset: int) -> str:
    address = f"%{name}.at = getelementptr i8, ptr %{base}, i64 {offset}"
    return f"{address}\n  %{name} = load {kind}, ptr %{name}.at"


# `self` is an array of words: [records, constants, scratch offset, release the GIL?, arguments,
# ndarray's type, further blocks], then for each argument [scalar type, ndim, *(extent, stride)].
# Before the blocks stand the call's arguments (-3), their number (-2) and that of the blocks (-1).
_ENTRY = f"""
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyLong_FromLong(i64)

define ptr @entry(ptr %self, ptr %args, i64 %count) {{
start:
  {_field("header", "ptr", "self", _DATA)}
  {_field("records", "ptr", "header", 0)}
  {_field("constants", "ptr", "header", 8)}
  {_field("scratch.offset", "i64", "header", 16)}
  {_field("releases", "i64", "header", 24)}
  {_field("checked", "i64", "header", 32)}
  {_field("ndarray", "ptr", "header", 40)}
  {_field("further", "i64", "header", 48)}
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
  {_field("arena", "ptr", "workspace", _DATA)}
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
  {_field("type", "ptr", "array", _HEAD - 8)}
  %is.array = icmp eq ptr %type, %ndarray
  br i1 %is.array, label %check.dtype, label %mismatch
check.dtype:
  {_field("descr", "ptr", "array", _DESCR)}
  {_field("scalar", "ptr", "descr", _SCALAR_TYPE)}
  {_field("order", "i8", "descr", _BYTE_ORDER)}
  {_field("flags", "i32", "array", _FLAGS)}
  {_field("ndim.narrow", "i32", "array", _NDIM)}
  {_field("shape", "ptr", "array", _SHAPE)}
  {_field("strides", "ptr", "array", _STRIDES)}
  {_field("want.scalar", "ptr", "spec", 0)}
  {_field("want.ndim", "i64", "spec", 8)}
  %pairs = getelementptr i64, ptr %spec, i64 2
  %ndim = zext i32 %ndim.narrow to i64
  %aligned.bit = and i32 %flags, {_ALIGNED}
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
  {_field("want.extent", "i64", "pair", 0)}
  {_field("want.stride", "i64", "pair", 8)}
  %same.extent = icmp eq i64 %extent, %want.extent
  %same.stride = icmp eq i64 %stride, %want.stride
  %same = and i1 %same.extent, %same.stride
  %axis.next = add i64 %axis, 1
  %pair.next = getelementptr i64, ptr %pair, i64 2
  br i1 %same, label %next.axis, label %mismatch
accept:
  %spec.next = phi ptr [%spec, %argument], [%pair, %next.axis]
  {_field("data", "ptr", "array", _DATA)}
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

# The words of `tiles` are [tiles, threads, scratch bytes per thread, *(a tile's first record)].
# Each thread starts on its own share of the tiles, which its cache may still hold, and then helps
# with the others'. The caller waits only for workers that have joined in, so it never depends on
# one that is asleep or descheduled. If the pool is taken, the caller runs all tiles itself.
_POOL = f"""
%seat = type {{ i64, i64, ptr, [13 x i64] }}  ; next tile, is asleep, the lock that it sleeps on
%pool = type {{ i64, i64, [14 x i64], i64, ptr, ptr, [13 x i64], i64, i64, [14 x i64],
               [{MOST_THREADS} x %seat] }}
@pool = global %pool zeroinitializer, align 128
@taken = alias i64, getelementptr (%pool, ptr @pool, i32 0, i32 0)
@workers = alias i64, getelementptr (%pool, ptr @pool, i32 0, i32 1)
@job = alias i64, getelementptr (%pool, ptr @pool, i32 0, i32 3)  ; odd while it is open
@job.blocks = alias ptr, getelementptr (%pool, ptr @pool, i32 0, i32 4)
@job.words = alias ptr, getelementptr (%pool, ptr @pool, i32 0, i32 5)
@helping = alias i64, getelementptr (%pool, ptr @pool, i32 0, i32 7)
@failed = alias i64, getelementptr (%pool, ptr @pool, i32 0, i32 8)
@seats = alias %seat, getelementptr (%pool, ptr @pool, i32 0, i32 10)

declare i32 @{_YIELD}()
declare ptr @PyThread_allocate_lock()
declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
declare i64 @PyThread_start_new_thread(ptr, ptr)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)

define void @forget_workers() {{
  %end = getelementptr %pool, ptr null, i64 1
  %size = ptrtoint ptr %end to i64
  call void @llvm.memset.p0.i64(ptr @pool, i8 0, i64 %size, i1 false)
  ret void
}}

define internal void @work(i64 %id, ptr %shared, ptr %words) noinline {{
start:
  {_field("tiles", "i64", "words", 0)}
  {_field("threads", "i64", "words", 8)}
  {_field("scratch.bytes", "i64", "words", 16)}
  {_field("count", "i64", "shared", -8)}
  %list = getelementptr i64, ptr %words, i64 3
  %room = add i64 %count, 1
  %space = alloca ptr, i64 %room
  %is.caller = icmp eq i64 %id, 0
  %role = select i1 %is.caller, i64 {_CALLER}, i64 {_WORKER}
  store i64 %role, ptr %space
  %blocks = getelementptr ptr, ptr %space, i64 1
  %bytes = mul i64 %count, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %blocks, ptr %shared, i64 %bytes, i1 false)
  {_field("scratch", "ptr", "blocks", 8 * SCRATCH)}
  %own.offset = mul i64 %id, %scratch.bytes
  %own = getelementptr i8, ptr %scratch, i64 %own.offset
  store ptr %own, ptr %scratch.at
  %is.wanted = icmp slt i64 %id, %threads
  br i1 %is.wanted, label %share, label %done
share:
  %turn = phi i64 [0, %start], [%turn.next, %exhausted]
  %sum = add i64 %id, %turn
  %owner = urem i64 %sum, %threads
  %cursor = getelementptr %seat, ptr @seats, i64 %owner
  %owner.next = add i64 %owner, 1
  %scaled = mul i64 %owner.next, %tiles
  %end = udiv i64 %scaled, %threads
  br label %claim
claim:
  %tile = atomicrmw add ptr %cursor, i64 1 seq_cst
  %is.left = icmp slt i64 %tile, %end
  %failed = load atomic i64, ptr @failed monotonic, align 8
  %is.sound = icmp eq i64 %failed, 0
  %is.mine = and i1 %is.left, %is.sound
  br i1 %is.mine, label %compute, label %exhausted
compute:
  %records.at = getelementptr ptr, ptr %list, i64 %tile
  %records = load ptr, ptr %records.at
  %status = call i32 @run(ptr %blocks, ptr %records)
  %passed = icmp eq i32 %status, 0
  br i1 %passed, label %claim, label %fail
fail:
  %wide = zext i32 %status to i64
  atomicrmw max ptr @failed, i64 %wide seq_cst
  br label %done
exhausted:
  %turn.next = add i64 %turn, 1
  %more = icmp slt i64 %turn.next, %threads
  br i1 %more, label %share, label %done
done:
  ret void
}}

define internal void @worker(ptr %number) {{
start:
  %id = ptrtoint ptr %number to i64
  %asleep = getelementptr %seat, ptr @seats, i64 %id, i32 1
  %lock.at = getelementptr %seat, ptr @seats, i64 %id, i32 2
  %lock = load ptr, ptr %lock.at
  br label %look
look:
  %seen = phi i64 [0, %start], [%seen, %spin], [%seen, %sleep], [%job, %leave]
  %spins = phi i64 [0, %start], [%spins.next, %spin], [0, %sleep], [0, %leave]
  %job = load atomic i64, ptr @job seq_cst, align 8
  %is.open = trunc i64 %job to i1
  %is.new = icmp ne i64 %job, %seen
  %is.work = and i1 %is.open, %is.new
  br i1 %is.work, label %join, label %spin
spin:
  call i32 @{_YIELD}()
  %spins.next = add i64 %spins, 1
  %is.patient = icmp slt i64 %spins, {_SPINS}
  br i1 %is.patient, label %look, label %sleep
sleep:
  store atomic i64 1, ptr %asleep seq_cst, align 8
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %look
join:
  atomicrmw add ptr @helping, i64 1 seq_cst
  %job.now = load atomic i64, ptr @job seq_cst, align 8
  %is.still = icmp eq i64 %job.now, %job
  br i1 %is.still, label %help, label %leave
help:
  %blocks = load ptr, ptr @job.blocks
  %words = load ptr, ptr @job.words
  call void @work(i64 %id, ptr %blocks, ptr %words)
  br label %leave
leave:
  atomicrmw sub ptr @helping, i64 1 seq_cst
  br label %look
}}

define i32 @tiles(ptr %blocks, ptr %words) {{
start:
  {_field("tiles", "i64", "words", 0)}
  {_field("threads", "i64", "words", 8)}
  %list = getelementptr i64, ptr %words, i64 3
  %role = alloca i64
  store i64 {_CALLER}, ptr %role
  %was.taken = atomicrmw xchg ptr @taken, i64 1 seq_cst
  %is.ours = icmp eq i64 %was.taken, 0
  br i1 %is.ours, label %seat, label %alone
alone:
  %tile = phi i64 [0, %start], [%tile.next, %alone]
  %records.at = getelementptr ptr, ptr %list, i64 %tile
  %records = load ptr, ptr %records.at
  %status = call i32 @run(ptr %blocks, ptr %records)
  %tile.next = add i64 %tile, 1
  %more = icmp slt i64 %tile.next, %tiles
  %passed = icmp eq i32 %status, 0
  %goes.on = and i1 %more, %passed
  br i1 %goes.on, label %alone, label %alone.done
alone.done:
  ret i32 %status
seat:
  %id = phi i64 [0, %start], [%id.next, %seated]
  %cursor = getelementptr %seat, ptr @seats, i64 %id
  %asleep = getelementptr %seat, ptr @seats, i64 %id, i32 1
  %lock.at = getelementptr %seat, ptr @seats, i64 %id, i32 2
  %scaled = mul i64 %id, %tiles
  %first = udiv i64 %scaled, %threads
  store i64 %first, ptr %cursor
  %workers = load i64, ptr @workers
  %is.missing = icmp sgt i64 %id, %workers
  br i1 %is.missing, label %hire, label %rouse
hire:
  %new.lock = call ptr @PyThread_allocate_lock()
  call i32 @PyThread_acquire_lock(ptr %new.lock, i32 1)
  store ptr %new.lock, ptr %lock.at
  store i64 %id, ptr @workers
  %number = inttoptr i64 %id to ptr
  call i64 @PyThread_start_new_thread(ptr @worker, ptr %number)
  br label %seated
rouse:
  %was.asleep = atomicrmw xchg ptr %asleep, i64 0 seq_cst
  %needs.waking = icmp ne i64 %was.asleep, 0
  br i1 %needs.waking, label %wake, label %seated
wake:
  %lock = load ptr, ptr %lock.at
  call void @PyThread_release_lock(ptr %lock)
  br label %seated
seated:
  %id.next = add i64 %id, 1
  %more.seats = icmp slt i64 %id.next, %threads
  br i1 %more.seats, label %seat, label %open
open:
  store ptr %blocks, ptr @job.blocks
  store ptr %words, ptr @job.words
  store i64 0, ptr @failed
  atomicrmw add ptr @job, i64 1 seq_cst
  call void @work(i64 0, ptr %blocks, ptr %words)
  atomicrmw add ptr @job, i64 1 seq_cst
  br label %wait
wait:
  %waited = phi i64 [0, %open], [%waited.next, %linger], [0, %listen]
  %helping = load atomic i64, ptr @helping seq_cst, align 8
  %is.idle = icmp eq i64 %helping, 0
  br i1 %is.idle, label %closed, label %linger
linger:
  call i32 @{_YIELD}()
  %waited.next = add i64 %waited, 1
  %is.patient = icmp slt i64 %waited, {_SPINS // 20}
  br i1 %is.patient, label %wait, label %listen
listen:
  %mark = getelementptr i64, ptr %role, i64 1
  %heard = call i32 @signals(ptr %mark)
  %heard.wide = zext i32 %heard to i64
  atomicrmw max ptr @failed, i64 %heard.wide seq_cst
  br label %wait
closed:
  %failed = load i64, ptr @failed
  store atomic i64 0, ptr @taken seq_cst, align 8
  %result = trunc i64 %failed to i32
  ret i32 %result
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
  {_field("block", "i64", "words", 0)}
  {_field("offset", "i64", "words", 8)}
  %arena = load ptr, ptr %blocks
  %home = getelementptr i8, ptr %arena, i64 %offset
  %slot = getelementptr ptr, ptr %blocks, i64 %block
  store ptr %home, ptr %slot
  ret i32 {DONE}
}}

define i32 @python(ptr %blocks, ptr %words) {{
start:
  {_field("args", "ptr", "blocks", -24)}
  {_field("count", "i64", "blocks", -16)}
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
  {_field("role", "i64", "blocks", -8)}
  %failed = load atomic i64, ptr @failed seq_cst, align 8
  %is.sharing = icmp sle i64 %role, {_WORKER}
  %has.failed = icmp ne i64 %failed, 0
  %is.over = and i1 %is.sharing, %has.failed
  %is.worker = icmp eq i64 %role, {_WORKER}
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
        for name in _PYTHON_API.split():
            llvm.add_symbol(name, address_of(getattr(ctypes.pythonapi, name)))
        self._code = Code(_RUN + _ENTRY + _POOL + _SERVICES)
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
