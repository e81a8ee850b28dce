"""libpmix's types and constants. They are the same in 4.2, 5 and 6."""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_char, c_char_p, c_int, c_size_t, c_uint16, c_uint32, c_void_p

SUCCESS, ERROR, TIMEOUT, NOT_FOUND, NOT_SUPPORTED, DUPLICATE_KEY, DONE_AT_ONCE = 0, -1, -24, -46, -47, -53, -157
BOOL, STRING, UINT16, UINT32, INFO, BYTE_OBJECT, DATA_ARRAY, PROC_RANK, REGEX = 1, 3, 13, 14, 24, 27, 39, 40, 49
WHOLE_STEP = 0xFFFFFFFE
PERSIST_FIRST_READ = 1


class Proc(ctypes.Structure):
    _fields_ = (("nspace", c_char * 256), ("rank", c_uint32))


class ByteObject(ctypes.Structure):
    _fields_ = (("bytes", c_void_p), ("size", c_size_t))


class _Data(ctypes.Union):
    _fields_ = (
        ("byte", ctypes.c_uint8),
        ("integer", c_int),
        ("string", c_char_p),
        ("blob", ByteObject),
        ("largest", c_void_p * 3),
    )


class Value(ctypes.Structure):
    _fields_ = (("type", c_uint16), ("data", _Data))


class Info(ctypes.Structure):
    _fields_ = (("key", c_char * 512), ("flags", c_uint32), ("value", Value))


class Published(ctypes.Structure):
    _fields_ = (("proc", Proc), ("key", c_char * 512), ("value", Value))


class DataArray(ctypes.Structure):
    _fields_ = (("type", c_uint16), ("size", c_size_t), ("array", c_void_p))


OperationDone = CFUNCTYPE(None, c_int, c_void_p)
ModexDone = CFUNCTYPE(None, c_int, c_void_p, c_size_t, c_void_p, c_void_p, c_void_p)
LookupDone = CFUNCTYPE(None, c_int, POINTER(Published), c_size_t, c_void_p)
ModexFetched = CFUNCTYPE(None, c_int, c_void_p, c_size_t, c_void_p)

_PROC = POINTER(Proc)
_PROCS = (_PROC, c_size_t)
_INFOS = (POINTER(Info), c_size_t)
_KEYS = POINTER(c_char_p)
UPCALLS = {
    "connected": (0, (_PROC, c_void_p), OperationDone),
    "finalized": (1, (_PROC, c_void_p), OperationDone),
    "abort": (2, (_PROC, c_void_p, c_int, c_char_p, *_PROCS), OperationDone),
    "fence": (3, (*_PROCS, *_INFOS, c_void_p, c_size_t), ModexDone),
    "modex": (4, (_PROC, *_INFOS), ModexDone),
    "publish": (5, (_PROC, *_INFOS), OperationDone),
    "lookup": (6, (_PROC, _KEYS, *_INFOS), LookupDone),
    "unpublish": (7, (_PROC, _KEYS, *_INFOS), OperationDone),
    "connect": (9, (*_PROCS, *_INFOS), OperationDone),
    "disconnect": (10, (*_PROCS, *_INFOS), OperationDone),
    "log": (17, (_PROC, *_INFOS, *_INFOS), OperationDone),
}
"""Each with its slot in the server's table, its arguments, and the callback that follows them with its own argument."""

UpcallTable = c_void_p * 128
"""The table grows with each release. An empty slot makes libpmix answer "not supported"."""
