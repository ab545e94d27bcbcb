"""Arrays inside JSON, the way that vLLM sends routes: a .npy file in base64. Nothing is ever unpickled."""

import io

import numpy as np
import pybase64

from lego_proxy.engine import Routes


def encode_array(array: Routes) -> str:
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return pybase64.b64encode_as_string(file.getbuffer())


def decode_array(text: str) -> Routes:
    array: Routes = np.lib.format.read_array(io.BytesIO(pybase64.b64decode(text, validate=True)), allow_pickle=False)
    return array
