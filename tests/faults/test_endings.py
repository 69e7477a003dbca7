"""Only a real end is EndOfStream, and a failure comes with its cause."""

import multiprocessing
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest
from support.regions import BackingFile

import framelane as fl

PRELUDE = """
import asyncio, concurrent.futures, contextlib, gc, multiprocessing, sys, threading, time
import framelane as fl

def opened():
    writer = fl.Writer(sys.argv[1])
    writer.wait_for_readers(timeout=30)
    writer.write(b"x")
    return writer

def job(error=None):
    writer = opened()
    if error is not None:
        raise error

def job_with_global(error=None):
    global writer
    writer = opened()
    if error is not None:
        raise error

def job_using_with(error):
    with opened():
        raise error

def frames():
    with opened():
        while True:
            yield

def passed_on(generator):
    for frame in generator():
        yield frame

def passed_on_by_name():
    generator = frames()
    for frame in generator:
        yield frame

def failing_stage():
    for _ in frames():
        yield 1 / 0

def delegating():
    yield from frames()

def consume(error=None, generator=frames):
    for _ in generator():
        if error is None:
            break
        raise error

def consume_by_name(error=OSError, generator=frames):
    generator = generator()
    for _ in generator:
        if error is None:
            break
        raise error

def consume_closing(error=None, generator=frames):
    with contextlib.closing(generator()) as generator:
        consume(error, lambda: generator)

def consume_in_cycle():
    cycle = [frames()]
    cycle.append(cycle)
    consume(OSError, lambda: cycle[0])

def failing_stage_by_name():
    generator = frames()
    for _ in generator:
        yield 1 / 0

def primed():
    next(generator := frames())
    return (frame for frame in generator)

def consume_past_handler(generator=frames):
    for _ in generator():
        try:
            1 / 0
        except KeyError:
            continue

def stage_with_handler(divisor):
    for _ in frames():
        try:
            yield 1 / divisor
        finally:
            gc.isenabled()

def managed():
    with contextlib.contextmanager(frames_once)():
        while True:
            yield

def frames_once():
    with opened():
        yield

@contextlib.contextmanager
def falling_back():
    try:
        yield
    except OSError:
        consume()

async def aframes():
    with opened():
        while True:
            yield

async def apassed_on():
    async for frame in aframes():
        yield frame

async def apassed_on_by_name():
    generator = aframes()
    async for frame in generator:
        yield frame

async def made_async():
    generator = frames()
    for frame in generator:
        yield frame

async def aconsume(error=None, generator=aframes):
    async for _ in generator():
        if error is None:
            break
        raise error

async def aconsume_by_name(error=None, generator=aframes):
    generator = generator()
    async for _ in generator:
        if error is None:
            break
        raise error

async def aconsume_closing(error=None, generator=aframes):
    async with contextlib.aclosing(generator()) as generator:
        await aconsume(error, lambda: generator)

async def aconsume_in_cycle():
    cycle = [aframes()]
    cycle.append(cycle)
    await aconsume(None, lambda: cycle[0])
    cycle = None
    gc.collect()

async def astage(source):
    async for frame in source:
        yield frame

async def cancelled_in_loop():
    async for _ in aframes():
        asyncio.current_task().cancel()
        await asyncio.sleep(60)

async def cancelled_in_plain_loop():
    for _ in frames():
        asyncio.current_task().cancel()
        await asyncio.sleep(60)

async def cancel_a_consumer():
    async def consume(generator):
        async for _ in generator:
            await asyncio.sleep(60)

    await asyncio.wait([task := asyncio.create_task(consume(aframes()))], timeout=0.1)
    task.cancel()

async def failed_by_a_thread():
    async for _ in aframes():
        await asyncio.to_thread(lambda: 1 / 0)

async def failed_by_a_group():
    async for _ in aframes():
        async with asyncio.TaskGroup() as group:
            group.create_task(asyncio.to_thread(lambda: 1 / 0))

async def break_after_a_caught_error():
    generator = aframes()
    async for _ in generator:
        with contextlib.suppress(ZeroDivisionError):
            await asyncio.to_thread(lambda: 1 / 0)
        break

async def drain(generator):
    async for _ in generator():
        pass

async def first_of(source):
    async for frame in source:
        yield frame
        break

async def write():
    with opened():
        await asyncio.sleep(60)

async def in_a_group(job, ending):
    async with asyncio.TaskGroup() as group:
        group.create_task(job())
        await asyncio.sleep(0.05)
        ending(group)
        await asyncio.sleep(60)

def nested():
    return in_a_group(write, id)

async def beside_a_task(error):
    task = asyncio.create_task(write())
    await asyncio.sleep(0)
    if error is not None:
        raise error

def asurvive(function, *args):
    async def main():
        with contextlib.suppress(Exception, asyncio.CancelledError):
            await function(*args)
        await asyncio.sleep(60)

    asyncio.run(main())

def survive(function, *args):
    try:
        function(*args)
    except Exception:
        pass
    time.sleep(1)

class Camera:
    def run(self, error):
        self.writer = opened()
        raise error

async def task(error):
    job(error)

def read_all():
    for _ in fl.Reader(sys.argv[1], mode="latest"):
        pass

def run(worker):
    worker.start()
    worker.join()

def child(method, target, *args):
    run(multiprocessing.get_context(method).Process(target=target, args=args))

lost = RuntimeError("camera lost")
if __name__ == "__main__":
"""
NEW = 'RuntimeError("camera lost")'  # No global keeps this one, and so its traceback.
CLEAN = None
DROPPED = "an error ended the code that held it"

CASES = {
    "job_using_with(lost)": "RuntimeError: camera lost",
    "job_using_with(SystemExit('fatal: no camera'))": "fatal: no camera",
    "job_using_with(SystemExit(2))": r"sys.exit\(2\)",
    "job_using_with(BaseExceptionGroup('', [KeyboardInterrupt(), lost]))": "camera lost",
    "job_using_with(OSError('\\x1b rtsp://me:secret@cam/ ' + 'é' * 999))": r"\\x1b (?!.*secret)",
    "job_using_with(SystemExit(0))": CLEAN,
    "job_using_with(KeyboardInterrupt())": CLEAN,
    "consume()": CLEAN,
    "consume(None, lambda: passed_on(frames)); time.sleep(60)": CLEAN,
    "consume(None, passed_on_by_name); time.sleep(60)": CLEAN,
    "consume(None, delegating); time.sleep(60)": CLEAN,
    "survive(consume, OSError(), delegating)": "its generator",
    "consume(lost)": "camera lost|its generator",
    "consume(KeyboardInterrupt())": CLEAN,
    "consume(SystemExit(0))": CLEAN,
    "consume(SystemExit(3))": "status 3|its generator",
    "survive(consume, OSError())": "its generator",
    "survive(consume, OSError(), lambda: passed_on(frames))": "its generator",
    "survive(list, failing_stage())": "its generator",
    "consume_by_name()": "OSError",
    "run(threading.Thread(target=consume_by_name)); time.sleep(60)": "OSError",
    "consume_by_name(SystemExit(0))": CLEAN,
    "consume_by_name(KeyboardInterrupt)": CLEAN,
    "consume_by_name(None, passed_on_by_name); time.sleep(60)": CLEAN,
    "survive(consume_by_name)": "its generator",
    "survive(consume_by_name, OSError, passed_on_by_name)": "its generator",
    "survive(consume, OSError, passed_on_by_name)": "its generator",
    "survive(list, failing_stage_by_name())": "its generator",
    "survive(lambda: list(1 / 0 for _ in frames()))": "its generator",
    "consume(None, primed); time.sleep(60)": CLEAN,
    "survive(consume, OSError, primed)": "its generator",
    "consume_closing(None, passed_on_by_name); time.sleep(60)": CLEAN,
    "survive(consume_closing, lost, passed_on_by_name)": "camera lost",
    "survive(consume_in_cycle); gc.collect(); time.sleep(60)": "reference cycle",
    **{
        f"asurvive({consumer}, {error}, {generator})": ending
        for consumer in ("aconsume", "aconsume_by_name", "aconsume_closing")
        for generator in ("aframes", "apassed_on", "apassed_on_by_name", "made_async")
        for error, ending in [("None", CLEAN), ("OSError", "OSError|its generator")]
    },
    **{
        f"asyncio.run({main}({error}))": ending
        for main in ("aconsume", "aconsume_by_name", "beside_a_task")
        for error, ending in [
            ("None", CLEAN),
            ("SystemExit(0)", CLEAN),
            ("KeyboardInterrupt", CLEAN),
            ("lost", "camera lost"),
        ]
    },
    "survive(consume_past_handler)": "its generator",
    "survive(list, stage_with_handler(0))": "its generator",
    "consume(None, lambda: stage_with_handler(1)); time.sleep(60)": CLEAN,
    "survive(consume, OSError, managed)": "its generator",
    "consume(None, managed); time.sleep(60)": CLEAN,
    "with falling_back(): raise OSError": CLEAN,
    "survive(consume_closing, StopIteration)": CLEAN,
    "asyncio.run(aconsume(None, lambda: astage(aframes())))": CLEAN,
    "asurvive(aconsume, OSError, lambda: astage(aframes()))": "its generator",
    "asurvive(cancelled_in_loop)": CLEAN,
    "asurvive(cancelled_in_plain_loop)": CLEAN,
    "asurvive(cancel_a_consumer)": CLEAN,
    "asyncio.run(cancel_a_consumer())": CLEAN,
    "asurvive(failed_by_a_thread)": "its generator",
    "asurvive(failed_by_a_group)": "its generator",
    "asyncio.run(break_after_a_caught_error())": CLEAN,
    "asurvive(drain, lambda: (1 / 0 async for _ in aframes()))": "its generator",
    "asurvive(drain, lambda: first_of(aframes()))": CLEAN,
    **{
        f"asurvive(in_a_group, {job}, lambda group: {action})": ending
        for job in ("write", "nested")
        for action, ending in [
            ("1 / 0", "ZeroDivisionError"),
            ("group.create_task(asyncio.to_thread(lambda: 1 / 0))", "ZeroDivisionError"),
            ("asyncio.current_task().cancel()", CLEAN),
        ]
    },
    "asurvive(aconsume_in_cycle)": "reference cycle",
    "child('fork', consume, SystemExit(0))": CLEAN,
    "run(threading.Thread(target=lambda: consume(OSError())))": "OSError|its generator",
    "generator = frames(); next(generator); sys.exit(0)": CLEAN,
    "generator = frames(); next(generator)": CLEAN,
    "generator = frames(); next(generator); sys.exit(3)": "status 3",
    "(lambda generator: (next(generator), sys.exit(0)))(frames())": CLEAN,
    "job()": CLEAN,
    "job(lost)": "RuntimeError: camera lost",
    "job(KeyboardInterrupt())": CLEAN,
    "job(SystemExit(0))": CLEAN,
    "job(SystemExit(4))": "status 4",
    "writer = opened(); sys.exit(1)": "status 1",
    "writer = opened(); sys.exit()": CLEAN,
    "(lambda writer: sys.exit('fatal'))(opened())": "status 1",
    "(lambda writer: sys.exit(0))(opened())": CLEAN,
    "run(threading.Thread(target=job))": CLEAN,
    f"run(threading.Thread(target=lambda: job({NEW}))); time.sleep(60)": "camera lost",
    f"run(threading.Thread(target=lambda: Camera().run({NEW}))); time.sleep(60)": "camera lost",
    "run(threading.Thread(target=lambda: (writer := opened(), 1 / 0)))": "ZeroDivisionError",
    "concurrent.futures.ThreadPoolExecutor().submit(Camera().run, OSError()).exception()\n"
    "gc.collect()": "nothing closed it",
    "concurrent.futures.ThreadPoolExecutor().submit(job).result()": CLEAN,
    "concurrent.futures.ThreadPoolExecutor().submit(job, OSError()).exception()": DROPPED,
    "kept = concurrent.futures.ThreadPoolExecutor().submit(job, OSError())": DROPPED,
    "concurrent.futures.ProcessPoolExecutor(1).submit(job, lost).exception()": ".",
    "multiprocessing.Pool(1).apply_async(job, [lost]).wait(); time.sleep(1)": ".",
    "pool = multiprocessing.Pool(1); pool.apply_async(job, [lost]); pool.close(); pool.join()": ".",
    "async def main(): await asyncio.gather(task(OSError()), return_exceptions=True)\n"
    "asyncio.run(main())": DROPPED,
    **{
        f"child({method!r}, {target}{error})": ending
        for method in ("fork", "forkserver", "spawn")
        for target, error, ending in [
            ("job_with_global", "", CLEAN),
            ("job_with_global", ", SystemExit(3)", "3"),
            ("job", ", lost", "."),
        ]
    },
    # The exit waits for this reader, which waits for the end.
    "writer = opened(); multiprocessing.Process(target=read_all).start()\n"
    "writer.wait_for_readers(2)": CLEAN,
}


def assert_ending(code, cause, address, tmp_path):
    (script := tmp_path / "program.py").write_text(PRELUDE + textwrap.indent(code, "    "))
    with subprocess.Popen([sys.executable, script, address]) as program:
        try:
            with fl.Reader(address, connect_timeout=30) as reader:
                assert reader.read(30).seq == 1
                with pytest.raises(fl.PeerDied if cause else fl.EndOfStream, match=cause):
                    reader.read(30)
            if "sleep(60)" not in code and "asurvive" not in code:
                program.wait(30)
        finally:
            program.kill()


@pytest.mark.parametrize("code", CASES)
def test_the_way_that_a_writer_goes_decides_the_ending(code, tmp_path):
    assert_ending(code, CASES[code], "cam", tmp_path)


@pytest.mark.parametrize(
    "code",
    ["job_using_with(lost)", "writer = opened(); sys.exit(1)", "writer = opened(); sys.exit()"],
)
def test_a_vm_lane_ends_alike_and_is_free_at_once(code, tmp_path, monkeypatch):
    monkeypatch.setenv("FRAMELANE_SILENCE_S", "1000")
    address = BackingFile(tmp_path / "bar").ivshmem
    assert_ending(code, CASES[code], address, tmp_path)
    fl.Writer(address).close()


def leave_the_writing_to_a_thread():
    writer = fl.Writer("cam")
    writer.wait_for_readers()

    def work():
        threading.main_thread().join()
        for _ in range(3):
            writer.write(np.zeros(1))

    threading.Thread(target=work).start()


def test_the_lane_of_a_multiprocessing_child_lasts_as_long_as_its_threads():
    child = multiprocessing.get_context("fork").Process(target=leave_the_writing_to_a_thread)
    child.start()
    with fl.Reader("cam") as reader:
        assert [frame.seq for frame in reader] == [1, 2, 3]
    child.join()
