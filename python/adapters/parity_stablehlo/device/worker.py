"""IREE's runtime, in a process of its own: a miscompiled program may abort it."""

import re
import sys
from typing import Any

import iree.runtime as runtime
import numpy as np

from ..link import Array, Link, Message, bytes_of
from ..program.ir import DTYPES, is_float

_DTYPE_OF = {int(runtime.dtypes.map_dtype_to_hal_element_type(dtype) or 0): dtype for dtype in DTYPES.values()}
_DTYPE_OF |= {int(getattr(runtime.HalElementType, f"INT_{bits}")): DTYPES[f"i{bits}"] for bits in (8, 16, 32, 64)}


def _as_declared(function: Any, inputs: list[Array]) -> list[Array]:
    """Some flags, and the default for f64, change the types that a function takes."""
    declaration = function.reflection.get("iree.abi.declaration", "")
    elements = re.findall(r"%input\d+: tensor<(?:[\d?]+x)*(\w+|complex<\w+>)>", declaration)
    if len(elements) != len(inputs):
        return inputs
    declared = [DTYPES.get(element, array.dtype) for element, array in zip(elements, inputs, strict=True)]
    return [
        array.astype(dtype) if is_float(dtype) or dtype.itemsize != array.dtype.itemsize else array
        for dtype, array in zip(declared, inputs, strict=True)
    ]


class _Worker:
    def __init__(self, name: str) -> None:
        self._instance, self._device = runtime.VmInstance(), runtime.get_device(name)
        self._loaded: dict[int, tuple[Any, Any]] = {}

    def answer(self, message: Message) -> dict[str, Array]:
        program, arrays = message.body["program"], list(message.tensors.values())
        if message.kind == "load":
            module = runtime.VmModule.copy_buffer(self._instance, arrays[0].tobytes())
            hal = runtime.create_hal_module(self._instance, self._device)
            self._loaded[program] = module, runtime.VmContext(self._instance, modules=[hal, module])
        elif message.kind == "unload":
            self._loaded.pop(program, None)
        else:
            return {str(at): array for at, array in enumerate(self._call(program, message.body["function"], arrays))}
        return {}

    def _call(self, program: int, name: str, inputs: list[Array]) -> list[Array]:
        module, context = self._loaded[program]
        function = module.lookup_function(name)
        if function is None:
            raise ValueError(f"it has no function `{name}`")
        arguments, results = runtime.VmVariantList(len(inputs)), runtime.VmVariantList(0)
        for array in _as_declared(function, inputs):
            arguments.push_ref(self._upload(array).ref)
        context.invoke(function, arguments, results)
        return [self._download(results.get_as_object(at, runtime.HalBufferView)) for at in range(len(results))]

    def _upload(self, array: Array) -> Any:
        """As bytes, since the buffer protocol has no bf16."""
        buffer: Any = self._device.allocator.allocate_buffer_copy(
            runtime.MemoryType.DEVICE_LOCAL, runtime.BufferUsage.DEFAULT, self._device, bytes_of(array)
        )
        element: Any = runtime.dtypes.map_dtype_to_hal_element_type(array.dtype)
        return runtime.HalBufferView(buffer, array.shape, element)

    def _download(self, view: Any) -> Array:
        dtype = _DTYPE_OF[int(view.element_type)]
        if not view.byte_length:
            return np.zeros(view.shape, dtype)
        # The binding's own way lends numpy's memory to the device, and Vulkan refuses its alignment.
        source, copied = view.get_buffer(), self._device.create_semaphore(0)
        staging = self._device.allocator.allocate_buffer(
            int(runtime.MemoryType.HOST_LOCAL | runtime.MemoryType.DEVICE_VISIBLE),
            int(runtime.BufferUsage.TRANSFER_TARGET | runtime.BufferUsage.MAPPING_SCOPED),
            source.byte_length(),
        )
        before, after = (runtime.HalFence.create_at(copied, value) for value in (0, 1))
        self._device.queue_copy(source, staging, wait_semaphores=before, signal_semaphores=after)
        after.wait()
        return np.array(staging.map().asarray([view.byte_length], np.dtype(np.uint8))).view(dtype).reshape(view.shape)


def main() -> None:
    link, (name, threads) = Link.to_parent(), sys.argv[2:]
    runtime.flags.parse_flags(f"--task_topology_group_count={threads}")
    worker = None
    try:
        while True:
            message = link.receive()
            try:
                worker = worker or _Worker(name)
                link.send("done", None, worker.answer(message))
            except (RuntimeError, ValueError, IndexError, KeyError) as error:
                link.send("failed" if worker else "no device", " ".join(str(error).split()))
    except (EOFError, BrokenPipeError):
        pass
