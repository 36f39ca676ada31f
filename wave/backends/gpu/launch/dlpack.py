"""Lends a tensor's GPU memory to IREE.

IREE's drivers release a capsule on a thread of their own, after the launch has returned. Releasing
one of PyTorch's takes the GIL, which aborts the process if Python is exiting by then.
"""

from __future__ import annotations

import ctypes
from ctypes import c_char_p, c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_uint64, c_void_p

import torch

_CAPSULE_NAME = b"dltensor"


class _Loan(ctypes.Structure):
    """DLPack's `DLManagedTensor`, followed by its shape."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_index", c_int32),
        ("rank", c_int32),
        ("type_code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", c_void_p),
        ("strides", c_void_p),
        ("byte_offset", c_uint64),
        ("owner", c_void_p),
        ("deleter", c_void_p),
        ("length", c_int64),
    )


_libc = ctypes.CDLL(None)
_calloc = ctypes.PYFUNCTYPE(c_void_p, c_size_t, c_size_t)(("calloc", _libc))
_free = ctypes.cast(_libc.free, c_void_p)
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def lend(data: torch.Tensor, device_type: int, device_index: int) -> object:
    """A capsule of flat int8 `data`, which the caller keeps alive for as long as the GPU uses it."""
    address = _calloc(1, ctypes.sizeof(_Loan))
    loan = _Loan.from_address(address)
    loan.data, loan.length = data.data_ptr(), data.numel()
    loan.device_type, loan.device_index = device_type, device_index
    loan.rank, loan.shape = 1, address + _Loan.length.offset
    loan.bits, loan.lanes = 8, 1
    loan.deleter = _free
    return _new_capsule(address, _CAPSULE_NAME, None)
