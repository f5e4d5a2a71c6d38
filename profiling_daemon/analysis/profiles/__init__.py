"""Reads the JSON profiles that Arm NN and ONNX Runtime write into the model.

reader.py        finds each profile in a file, which may be a program's whole log
parsing.py       streams one profile's text through the JSON parser
armnn_events.py  Arm NN's JSON, as a tree of events
armnn.py         that tree, as layers and kernels
onnxruntime.py   ONNX Runtime's events, as layers and kernels
table.py         where both put their executions, and whence the model's batches come
remarks.py       what both say beside the figures
"""
