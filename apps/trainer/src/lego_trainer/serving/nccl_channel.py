"""One NCCL group with processes that are not torch.distributed's, as its rank 0.

It calls the library that torch has loaded. `torch.cuda.nccl.init_rank` raises `SystemError` in torch 2.11.
"""

import ctypes
from collections.abc import Sequence
from ctypes import c_size_t, c_void_p

import torch
from torch import Tensor

from ..errors import RunError

_TYPES = {torch.int32: 2, torch.int64: 4, torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}
_SUM = _ROOT = 0


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


class NcclChannel:
    """On the GPU that is current when it is made. Its methods may be called from any thread."""

    def __init__(self) -> None:
        self._library, self._id, self._group = ctypes.CDLL("libnccl.so.2"), _UniqueId(), c_void_p()
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        self._call("ncclGetUniqueId", ctypes.byref(self._id))
        self.unique_id, self._device = bytes(self._id), torch.cuda.current_device()

    def join(self, world_size: int) -> None:
        torch.cuda.set_device(self._device)
        warm_up = torch.zeros(1, device="cuda")
        self._call("ncclCommInitRank", ctypes.byref(self._group), world_size, self._id, _ROOT)
        self._collective("ncclAllReduce", warm_up, _SUM)
        torch.cuda.synchronize()

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        torch.cuda.set_device(self._device)
        for tensor in tensors:
            self._collective("ncclBroadcast", tensor.cuda().contiguous(), _ROOT)
        torch.cuda.synchronize()

    def close(self) -> None:
        """By aborting, as vLLM does: `ncclCommDestroy` would wait for its workers to leave in the same way."""
        if self._group:
            self._call("ncclCommAbort", self._group)

    def _collective(self, name: str, tensor: Tensor, operation_or_root: int) -> None:
        """In place, on torch's own stream, so that the tensor's memory is not reused too soon."""
        data, stream = c_void_p(tensor.data_ptr()), c_void_p(torch.cuda.current_stream().cuda_stream)
        count, kind = c_size_t(tensor.numel()), _TYPES[tensor.dtype]
        self._call(name, data, data, count, kind, operation_or_root, self._group, stream)

    def _call(self, name: str, *arguments: object) -> None:
        if code := getattr(self._library, name)(*arguments):
            cause = self._library.ncclGetErrorString(code).decode()
            raise RunError(f"{name} failed: {cause}; NCCL_DEBUG=INFO shows more, and vllm.sync = disk needs no NCCL")
