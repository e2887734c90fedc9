"""The part of CuPy's interface that hitmill uses, on a ``SimulatedDevice``.

NumPy computes each array operation and host threads run each kernel, both deferred on the current stream.
An operation waits for the stream only where CuPy's does: to read a value, or a shape that depends on values.
"""

import operator
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import cupy
import numpy as np
from cupy.cuda import driver, runtime
from numpy.lib.array_utils import byte_bounds

from support.cupy_runtime import Event, Stream
from support.device_array import DeviceArray
from support.host_target import HostTarget

VIEW_METHODS = {"view", "reshape", "ravel"}
IN_PLACE_METHODS = {"fill", "sort"}
HOST_METHODS = {"item": "item", "tolist": "tolist", "get": "copy"}
VALUE_DEPENDENT_SHAPES = {"nonzero", "flatnonzero", "unique", "bincount", "repeat"}


def map_arrays(function, value, array_type):
    """Return ``value`` with ``function`` applied to each nested instance of ``array_type``."""
    if isinstance(value, array_type):
        return function(value)
    if isinstance(value, dict):
        return {key: map_arrays(function, item, array_type) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_arrays(function, item, array_type) for item in value)
    return value


def list_addresses(value):
    addresses = []
    map_arrays(lambda array: addresses.append(range(*byte_bounds(array.memory))), value, StreamArray)
    return addresses


def reject_host_array(array):
    raise TypeError("a host array is used on the device; upload it")


class StreamArray(DeviceArray):
    """A device array whose contents are valid only after its stream has run."""

    def __init__(self, module, memory):
        self.module, self.memory = module, memory

    @property
    def data(self):
        return SimpleNamespace(ptr=self.memory.ctypes.data)

    def get_pointer_view(self):
        """Return the same memory without keeping it allocated, as a queued operation's pointer would."""
        memory = self.memory
        if not memory.size:
            return np.empty_like(memory)
        block = self.module.device.find_block(memory.ctypes.data)
        offset = memory.ctypes.data - block.addresses.start
        return np.ndarray(memory.shape, memory.dtype, block.memory, offset, memory.strides)

    def wait_for_memory(self):
        self.module.device.get_current_stream().synchronize()
        return self.memory

    def __getattr__(self, name):
        getattr(cupy.ndarray, name)
        if name in HOST_METHODS:
            return lambda: getattr(self.wait_for_memory(), HOST_METHODS[name])()
        attribute = getattr(self.memory, name)
        if name in VIEW_METHODS:
            return lambda *arguments: StreamArray(self.module, attribute(*arguments))
        if name in IN_PLACE_METHODS:
            return partial(self.module.defer, getattr(np.ndarray, name), self, self)
        return (
            partial(self.module.compute, getattr(np.ndarray, name), self)
            if callable(attribute)
            else attribute
        )

    def get(self):
        return self.wait_for_memory().copy()

    def __array_ufunc__(self, ufunc, method, *arguments, **options):
        return self.module.compute(getattr(ufunc, method), *arguments, **options)

    def __array_function__(self, function, types, arguments, options):
        return getattr(self.module, function.__name__)(*arguments, **options)

    def __getitem__(self, index):
        if isinstance(index, slice | int | np.integer):
            return StreamArray(self.module, self.memory[index, ...])
        index = self.module.asarray(index)
        return self.module.compute(operator.getitem, self, index, waits=index.dtype == np.bool_)

    def __setitem__(self, index, value):
        self.module.defer(operator.setitem, self, self, index, value)

    def __bool__(self):
        return bool(self.wait_for_memory())

    def __int__(self):
        return int(self.wait_for_memory())

    def __float__(self):
        return float(self.wait_for_memory())


def replace_attributes(module, **replacements):
    """Return a namespace of ``replacements``, each of which must exist in ``module``."""
    for name in replacements:
        getattr(module, name)
    return SimpleNamespace(**replacements)


class SimulatedCupy:
    """Stands in for the module ``cupy``, and with ``cuda.runtime`` and ``cuda.driver`` for those."""

    ndarray = cupy.ndarray

    def __init__(self, device):
        self.device = device
        constants = {name: value for name, value in vars(runtime).items() if isinstance(value, int)}
        simulated_runtime = replace_attributes(
            runtime,
            **constants,
            CUDARuntimeError=runtime.CUDARuntimeError,
            memGetInfo=device.get_memory_info,
            memcpyAsync=device.start_copy,
            pointerGetAttributes=self._get_pointer_attributes,
        )
        simulated_driver = replace_attributes(
            driver,
            CUDADriverError=driver.CUDADriverError,
            occupancyMaxActiveBlocksPerMultiprocessor=lambda function, threads, shared_bytes: 8,
        )
        self.cuda = replace_attributes(
            cupy.cuda,
            runtime=simulated_runtime,
            driver=simulated_driver,
            Device=lambda index: nullcontext(),
            Stream=self._create_stream,
            Event=lambda disable_timing=False: Event(device),
            get_current_stream=device.get_current_stream,
            PinnedMemory=lambda size, flags: device.allocate_pinned(size),
            PinnedMemoryPointer=lambda memory, offset: memory,
        )

    def _create_stream(self, non_blocking=False):
        assert non_blocking, "a blocking stream's implicit waits are not simulated"
        with self.device.lock:
            return Stream(self.device)

    def _get_pointer_attributes(self, address):
        is_pinned = self.device.is_pinned(address)
        return SimpleNamespace(type=runtime.memoryTypeHost if is_pinned else runtime.memoryTypeUnregistered)

    def get_default_memory_pool(self):
        free_bytes = partial(self.device.count_bytes, is_leased=False)
        return replace_attributes(
            cupy.cuda.MemoryPool, free_bytes=free_bytes, free_all_blocks=self.device.free_all_blocks
        )

    def RawKernel(self, source, name, options):
        program, _ = HostTarget().compile(source, name, 0)

        def launch(grid, block, parameters):
            map_arrays(reject_host_array, parameters, np.ndarray)
            pointers = map_arrays(
                lambda array: DeviceArray(array.get_pointer_view()), parameters, StreamArray
            )
            self.device.enqueue(partial(program, *grid, *block, pointers), list_addresses(parameters))

        launch.ptr = 0
        return SimpleNamespace(kernel=launch)

    def empty(self, shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        return StreamArray(self, self.device.allocate(size).view(dtype).reshape(shape))

    def asarray(self, array):
        if isinstance(array, StreamArray):
            return array
        return self.compute(np.array(array).copy)

    def ascontiguousarray(self, array):
        return array if array.flags.c_contiguous else array.copy()

    def copyto(self, destination, source):
        self.defer(np.copyto, destination, destination, source)

    def defer(self, function, output, *arguments, **options):
        """Queue ``function(*arguments, **options)``, which writes to ``output``."""
        map_arrays(reject_host_array, (arguments, options), np.ndarray)
        pointers, pointer_options = map_arrays(
            StreamArray.get_pointer_view, (arguments, options), StreamArray
        )
        accesses = list_addresses((arguments, options))
        self.device.enqueue(partial(function, *pointers, **pointer_options), accesses, list_addresses(output))

    def compute(self, function, *arguments, waits=False, **options):
        """Queue a NumPy function, and return its results. Their shapes come from a call on zeros."""
        if (output := options.get("out")) is not None:
            self.defer(function, output, *arguments, **options)
            return output[0] if isinstance(output, tuple) else output
        get_sample = (
            StreamArray.wait_for_memory if waits else lambda array: np.zeros(array.shape, array.dtype)
        )
        samples, sample_options = map_arrays(get_sample, (arguments, options), StreamArray)
        with np.errstate(all="ignore"):
            sample_result = function(*samples, **sample_options)
        result = map_arrays(lambda a: self.empty(a.shape, a.dtype), sample_result, np.ndarray | np.generic)

        def store_result(outputs, *inputs, **input_options):
            values = function(*inputs, **input_options)
            for output, value in (
                zip(outputs, values, strict=True) if isinstance(values, tuple) else [(outputs, values)]
            ):
                output[...] = value

        self.defer(store_result, result, result, *arguments, **options)
        return result

    def __getattr__(self, name):
        getattr(cupy, name)
        return partial(self.compute, getattr(np, name), waits=name in VALUE_DEPENDENT_SHAPES)
