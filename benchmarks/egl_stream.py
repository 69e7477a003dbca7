"""NVIDIA's own way to pass CUDA frames between processes: an EGLStream with a FIFO of 5."""

import ctypes
import ctypes.util
import mmap
import socket
from ctypes import byref, c_int, c_void_p
from typing import Any

from cuda.bindings import driver

from benchmarks.gpu_contenders import HEIGHT, WIDTH
from benchmarks.harness import STOP, Contender
from framelane.memory.cuda.errors import check

LIBRARY = ctypes.util.find_library("EGL")
PLATFORM_DEVICE, STREAM_FIFO_LENGTH, SUPPORT_REUSE, NONE = 0x313F, 0x31FC, 0x3335, 0x3038


def egl(name: str, result: Any, *arguments: Any) -> Any:
    find = ctypes.CDLL(LIBRARY).eglGetProcAddress
    find.restype = c_void_p
    value = ctypes.CFUNCTYPE(result)(find(name.encode()))(*arguments)
    assert value, f"{name} failed"
    return c_void_p(value) if result is c_void_p else value


class EglHandOff(Contender):
    """A frame is presented, acquired, released and returned. It becomes no tensor on the way."""

    def __init__(self) -> None:
        self.sockets = socket.socketpair()
        self.sent = memoryview(mmap.mmap(-1, mmap.PAGESIZE)).cast("q")

    def open(self, side: int) -> None:
        device, peer = c_void_p(), self.sockets[side]
        egl("eglQueryDevicesEXT", c_int, 1, byref(device), byref(c_int()))
        display = egl("eglGetPlatformDisplayEXT", c_void_p, PLATFORM_DEVICE, device, None)
        egl("eglInitialize", c_int, display, None, None)
        check(driver.cuInit(0))
        check(driver.cuCtxSetCurrent(check(driver.cuDevicePrimaryCtxRetain(0))))
        self.stream = check(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        if side == 0:
            _, [fd], _, _ = socket.recv_fds(peer, 1, 1)
            pipe = egl("eglCreateStreamFromFileDescriptorKHR", c_void_p, display, fd)
            peer.send(b".")
            peer.recv(1)  # The consumer has to connect first.
            self.end = check(driver.cuEGLStreamProducerConnect(pipe.value, WIDTH, HEIGHT))
            self.frame = self.make_frame()
        else:
            settings = (c_int * 5)(STREAM_FIFO_LENGTH, 5, SUPPORT_REUSE, 0, NONE)
            pipe = egl("eglCreateStreamKHR", c_void_p, display, settings)
            fd = egl("eglGetStreamFileDescriptorKHR", c_int, display, pipe)
            socket.send_fds(peer, [b"."], [fd])
            peer.recv(1)
            self.end = check(driver.cuEGLStreamConsumerConnect(pipe.value))
            peer.send(b".")

    @staticmethod
    def make_frame() -> Any:
        frame = driver.CUeglFrame()
        frame.frame.pPitch = [int(check(driver.cuMemAlloc(WIDTH * HEIGHT * 4))), 0, 0]
        frame.width, frame.height, frame.depth, frame.pitch = WIDTH, HEIGHT, 1, WIDTH * 4
        frame.planeCount, frame.numChannels = 1, 4
        frame.frameType = driver.CUeglFrameType.CU_EGL_FRAME_TYPE_PITCH
        frame.eglColorFormat = driver.CUeglColorFormat.CU_EGL_COLOR_FORMAT_ARGB
        frame.cuFormat = driver.CUarray_format.CU_AD_FORMAT_UNSIGNED_INT8
        return frame

    def send(self, value: int) -> None:
        self.sent[0] = value
        check(driver.cuEGLStreamProducerPresentFrame(self.end, self.frame, self.stream))

    def receive(self) -> int:
        while driver.cuEGLStreamProducerReturnFrame(self.end, self.frame, self.stream)[0]:
            pass
        return self.sent[16]

    def follow(self) -> None:
        resource = driver.CUgraphicsResource()
        while True:
            if driver.cuEGLStreamConsumerAcquireFrame(self.end, resource, self.stream, 16_000)[0]:
                continue
            check(driver.cuGraphicsResourceGetMappedEglFrame(resource, 0, 0))
            value = self.sent[16] = self.sent[0]
            check(driver.cuEGLStreamConsumerReleaseFrame(self.end, resource, self.stream))
            if value == STOP:
                return
