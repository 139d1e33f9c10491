"""Utilisation, memory and power of the NVIDIA GPUs that this process works on."""

import contextlib
import ctypes
import os
import uuid
from contextlib import AbstractContextManager
from typing import Any

CUDA_DRIVER = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"


def gpus_in_use() -> dict[int, str]:
    """CUDA's index and the UUID of each GPU or MIG slice on which this process has a context, from any framework.

    It neither loads nor starts the driver. NVML's own list of processes is of no use: it has the host's pids, which
    a container does not know.
    """
    try:
        driver = ctypes.CDLL(CUDA_DRIVER, mode=getattr(os, "RTLD_NOLOAD", 0))
    except OSError:
        return {}
    count, device, flags, active = ctypes.c_int(), ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    name = ctypes.create_string_buffer(16)
    # Each call returns 0 on success. This one fails until the job has started CUDA.
    if driver.cuDeviceGetCount(ctypes.byref(count)):
        return {}
    in_use = {}
    for index in range(count.value):
        failed = (
            driver.cuDeviceGet(ctypes.byref(device), index)
            or driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
            # The symbol without `_v2` gives a MIG slice the UUID of its parent GPU.
            or driver.cuDeviceGetUuid_v2(name, device)
        )
        if active.value and not failed:
            in_use[index] = str(uuid.UUID(bytes=name.raw))
    return in_use


class Gpus:
    """Loads NVML, under `loading`, only once a GPU is in use."""

    def __init__(self, loading: AbstractContextManager[object]) -> None:
        self._loading = loading
        self._nvml: Any = None
        self._tried = False
        self._handles: dict[str, Any] = {}

    def read(self) -> dict[str, float]:
        in_use = gpus_in_use()
        if in_use and not self._tried:
            self._tried, self._nvml = True, self._start_nvml()
        if self._nvml is None:
            return {}
        return {
            f"gpu/{index}/{name}": float(value)
            for index, gpu in in_use.items()
            for name, value in self._read_one(gpu).items()
        }

    def _start_nvml(self) -> Any:
        with self._loading, contextlib.suppress(ImportError):
            import pynvml

            with contextlib.suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                return pynvml
        return None

    def _find_handle(self, device_uuid: str) -> Any:
        """NVML needs a prefix for the kind of device, which CUDA does not report."""
        try:
            return self._nvml.nvmlDeviceGetHandleByUUID(f"GPU-{device_uuid}")
        except self._nvml.NVMLError:
            return self._nvml.nvmlDeviceGetHandleByUUID(f"MIG-{device_uuid}")

    def _read_one(self, gpu: str) -> dict[str, float]:
        nvml, values = self._nvml, {}
        # Each reading may be refused alone, as on a MIG slice or a virtual GPU.
        refusable = contextlib.suppress(nvml.NVMLError)
        with refusable:
            if gpu not in self._handles:
                self._handles[gpu] = self._find_handle(gpu)
            handle = self._handles[gpu]
            with refusable:
                values["utilization_percent"] = nvml.nvmlDeviceGetUtilizationRates(handle).gpu
            with refusable:
                memory = nvml.nvmlDeviceGetMemoryInfo(handle)
                values["memory_bytes"], values["memory_percent"] = memory.used, 100 * memory.used / memory.total
            with refusable:
                values["power_watts"] = nvml.nvmlDeviceGetPowerUsage(handle) / 1000
        return values
