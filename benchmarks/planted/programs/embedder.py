"""The model of both servers: all-MiniLM-L6-v2 on ONNX Runtime, in the calling thread."""

import numpy as np
import onnxruntime as ort

from tests.adapters.onnx_models import minilm


class Embedder:
    def __init__(self):
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = ort.InferenceSession(minilm(), options)

    def embed(self, tokens):
        feed = {given.name: np.ones((1, tokens), np.int64) for given in self._session.get_inputs()}
        [states] = self._session.run(None, feed)
        return states.mean(axis=1)
