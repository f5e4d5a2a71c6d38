"""The frameworks that have an adapter.

This file imports nothing, so that the start-up hook can load it without our package.
"""

# By the module whose import starts an adapter: the framework's name, and the adapter's file and
# class.
FRAMEWORKS = {
    "torch": ("PyTorch", "pytorch", "PyTorchAdapter"),
    "onnxruntime": ("ONNX Runtime", "onnxruntime", "OnnxRuntimeAdapter"),
    "ai_edge_litert.interpreter": ("LiteRT", "litert", "InterpreterAdapter"),
    "ai_edge_litert.compiled_model": ("LiteRT", "litert", "CompiledModelAdapter"),
    "tflite_runtime.interpreter": ("LiteRT", "litert", "InterpreterAdapter"),
    "tensorflow.lite.python.interpreter": ("LiteRT", "litert", "InterpreterAdapter"),
    "pyarmnn": ("pyarmnn", "pyarmnn", "PyArmnnAdapter"),
}
