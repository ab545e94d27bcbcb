"""Arrays inside JSON, the way that vLLM sends routes: a .npy file in base64. Nothing is ever unpickled."""

import io

import numpy as np
import pybase64

from lego_proxy.engine import Routes


def encode_array(array: Routes) -> str:
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return pybase64.b64encode_as_string(file.getbuffer())


def decode_array(encoded: str | memoryview) -> Routes:
    """A read-only array of integers over the decoded bytes; `np.load` would copy them twice more."""
    data = pybase64.b64decode(encoded, validate=True)
    file = io.BytesIO(data)
    if np.lib.format.read_magic(file) != (1, 0):
        raise ValueError("only version 1.0 of the .npy format is read")
    shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
    return np.frombuffer(data, dtype, offset=file.tell()).reshape(shape, order="F" if fortran_order else "C")
