"""DataLoader, and its iterators."""

import os
from collections.abc import Callable, Iterable
from queue import Empty
from typing import Any, TypeVar

import torch
from torch.utils.data import _utils, dataloader
from torch.utils.data.dataloader import DataLoader as _TorchLoader  # A program may replace it.

from framelane.errors import DeviceError
from framelane.torch import placing
from framelane.torch.batches import Arrived
from framelane.torch.context import LaneContext

_Sample = TypeVar("_Sample", covariant=True)


class DataLoader(_TorchLoader[_Sample]):  # type: ignore[misc]
    """torch's DataLoader, with the same arguments and batches. Its workers collate into lanes.

    Args:
        device: where to put every tensor of a batch. With workers, "cuda" uploads the next batch
            while the loop works on this one. The tensors are safe on any stream.

    Raises:
        RuntimeError: from the iterator, when a worker has died or `timeout` has passed.
        DeviceError: from `iter`, when `device` is a GPU that is missing.
    """

    # Spelled out, since Lightning reads this signature to build the loader again.
    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        device: torch.device | str | int | None = None,
        **keywords: Any,
    ) -> None:
        # Many a subclass has a `device` of its own, so that one is only for Lightning to read.
        self.__device = None if device is None else torch.device(device)
        if device is not None:
            self.device = self.__device
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            **keywords,
        )

    @property
    def multiprocessing_context(self) -> LaneContext | None:
        if self.num_workers == 0:
            return None
        return LaneContext(super().multiprocessing_context, pinned=self.pin_memory)

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        base = context.base if isinstance(context, LaneContext) else context
        _TorchLoader.multiprocessing_context.fset(self, base)

    def __iter__(self) -> Any:
        old = self._iterator  # type: ignore[has-type]  # A subclass may have wrapped ours.
        if isinstance(old, _WorkersIterator) and not (old.is_reusable and old.pid == os.getpid()):
            self._iterator = None
            old._shutdown_workers()
        return super().__iter__()

    def _get_iterator(self) -> Any:
        if self.num_workers == 0:
            return _OwnProcessIterator(self, self.__device)
        self.check_worker_number_rationality()
        return _WorkersIterator(self, self.__device)


def _resolve(device: torch.device | None) -> torch.device | None:
    """None for the host, and a GPU with its index."""
    if device is None or device.type != "cuda":
        return None if device is None or device.type == "cpu" else device
    if (device.index or 0) >= torch.cuda.device_count():
        raise DeviceError(f'torch finds no GPU "{device}". Check nvidia-smi, or leave out device.')
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


class _OwnProcessIterator(dataloader._SingleProcessDataLoaderIter):  # type: ignore[misc]
    def __init__(self, loader: DataLoader[Any], device: torch.device | None) -> None:
        super().__init__(loader)
        self._device = _resolve(device)
        if self._device is not None:
            self._pin_memory = False

    def _next_data(self) -> Any:
        batch = super()._next_data()
        return batch if self._device is None else placing.move_now(batch, self._device)


class _WorkersIterator(dataloader._MultiProcessingDataLoaderIter):  # type: ignore[misc]
    """torch sees batches as they arrived. They become tensors only when their turn is near."""

    def __init__(self, loader: DataLoader[Any], device: torch.device | None) -> None:
        self.pid = os.getpid()
        # Whether persistent workers can begin an epoch. An interruption may cut a message in two.
        self.is_reusable: bool = False
        self._failure: str | None = None
        super().__init__(loader)
        self._device = _resolve(device)  # Only now, so that no worker inherits CUDA.

    @property
    def _pin_memory(self) -> bool:
        """To torch it is off, so that no thread is started."""
        return False

    @_pin_memory.setter
    def _pin_memory(self, is_wanted: bool) -> None:
        self._pins = is_wanted

    def _reset(self, *arguments: Any, **keywords: Any) -> None:
        self._ahead: tuple[Arrived, Callable[[], Any]] | None = None
        # torch would raise a worker's death from a signal handler, anywhere in the user's code.
        if self._worker_pids_set:  # type: ignore[has-type]
            _utils.signal_handling._remove_worker_pids(id(self))
            self._worker_pids_set = False
        self.is_reusable = False
        super()._reset(*arguments, **keywords)
        self.is_reusable = True

    def _try_get_data(self, timeout: float = _utils.MP_STATUS_CHECK_INTERVAL) -> tuple[bool, Any]:
        try:
            result = self._data_queue.take(timeout)
        except Empty:
            return False, None
        except RuntimeError as error:
            self._failure = str(error)
            self._shutdown_workers()
            raise
        except Exception:  # From a signal's handler.
            self.is_reusable = False
            raise
        return True, (result.key, result) if result.is_batch else self._data_queue.open(result)

    def _next_data(self) -> Any:
        if self._failure is not None:
            raise RuntimeError(self._failure)
        try:
            return self._place(super()._next_data())
        except BaseException as error:
            self.is_reusable &= isinstance(error, Exception)
            raise

    def _place(self, batch: Arrived) -> Any:
        if self._device is not None:
            finish = self._start_move(batch)
            if (upcoming := self._upcoming()) is not None:
                self._ahead = upcoming, self._start_move(upcoming)
            return finish()
        data = placing.on_host(batch, pinned=self._pins)
        # This copies nothing that is pinned already, and calls the user's `pin_memory` methods.
        return _utils.pin_memory.pin_memory(data) if self._pins else data

    def _start_move(self, batch: Arrived) -> Callable[[], Any]:
        ahead, self._ahead = self._ahead, None
        if ahead is not None and ahead[0] is batch:
            return ahead[1]
        return placing.start_move(batch, self._device)

    def _upcoming(self) -> Arrived | None:
        """The batch that the next call will give, if it is here already."""
        self._data_queue.look_ahead()
        put_aside = self._task_info.get(self._rcvd_idx, ())[1:]
        for result in (*put_aside, *self._data_queue.arrived):
            is_batch = isinstance(result, Arrived) and result.is_batch
            if is_batch and (result.key == self._rcvd_idx or not self._in_order):
                return result  # type: ignore[no-any-return]
        return None

    def _shutdown_workers(self) -> None:
        if hasattr(self, "_workers"):  # Otherwise torch's `__init__` raised before it had any.
            self._ahead, self.is_reusable = None, False
            self._task_info: dict[int, tuple[Any, ...]] = {}
            super()._shutdown_workers()
