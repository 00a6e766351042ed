"""The threads that run a plan's tiles, as LLVM IR for the runtime. They never hold the GIL."""

import sys

from lazyad.compiler.cpu.convention import field
from lazyad.compiler.ir.buffers import SCRATCH

MOST_THREADS = 256
_SPINS = 2000  # each yields the core; then a worker sleeps
_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
# In a thread's own copy of the blocks, one of these stands in place of their number.
CALLER, WORKER = -1, 0

# The words of `tiles` are [tiles, threads, scratch bytes per thread, *(a tile's first record)].
# Each thread starts on its own share of the tiles, which its cache may still hold, and then helps
# with the others'. The caller waits only for workers that have joined in, so it never depends on
# one that is asleep or descheduled. If the pool is taken, the caller runs all tiles itself.
POOL = f"""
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
  {field("tiles", "i64", "words", 0)}
  {field("threads", "i64", "words", 8)}
  {field("scratch.bytes", "i64", "words", 16)}
  {field("count", "i64", "shared", -8)}
  %list = getelementptr i64, ptr %words, i64 3
  %room = add i64 %count, 1
  %space = alloca ptr, i64 %room
  %is.caller = icmp eq i64 %id, 0
  %role = select i1 %is.caller, i64 {CALLER}, i64 {WORKER}
  store i64 %role, ptr %space
  %blocks = getelementptr ptr, ptr %space, i64 1
  %bytes = mul i64 %count, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %blocks, ptr %shared, i64 %bytes, i1 false)
  {field("scratch", "ptr", "blocks", 8 * SCRATCH)}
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
  {field("tiles", "i64", "words", 0)}
  {field("threads", "i64", "words", 8)}
  %list = getelementptr i64, ptr %words, i64 3
  %role = alloca i64
  store i64 {CALLER}, ptr %role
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
