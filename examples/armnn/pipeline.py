"""Python stages and Arm NN's layers from one process, in one trace.

pyarmnn belongs to the system's Python, so the environment must see that:

    /usr/bin/python3 -m venv --system-site-packages ~/armnn && . ~/armnn/bin/activate && pip install .
    profiling-daemon run -o both.capture -- python examples/armnn/pipeline.py MODEL.tflite
    profiling-daemon export both.capture -o both.pftrace
"""

import sys
import time

import numpy as np
import pyarmnn as ann

from profiling_daemon import Runtime

options = ann.CreationOptions()
options.m_ProfilingOptions.m_EnableProfiling = True
options.m_ProfilingOptions.m_TimelineEnabled = True
armnn = ann.IRuntime(options)

parser = ann.ITfLiteParser()
network = parser.CreateNetworkFromBinaryFile(sys.argv[1])
optimized, _ = ann.Optimize(network, [ann.BackendId("CpuRef")], armnn.GetDeviceSpec(), ann.OptimizerOptions())
network_id, _ = armnn.LoadNetwork(optimized)
source = parser.GetNetworkInputBindingInfo(0, parser.GetSubgraphInputTensorNames(0)[0])
sink = parser.GetNetworkOutputBindingInfo(0, parser.GetSubgraphOutputTensorNames(0)[0])

with Runtime() as runtime:
    for _ in range(20):
        with runtime.span("frame"):
            with runtime.span("capture"):
                image = np.random.rand(source[1].GetNumElements()).astype(np.float32)
            with runtime.span("model"):
                outputs = ann.make_output_tensors([sink])
                armnn.EnqueueWorkload(network_id, ann.make_input_tensors([source], [image]), outputs)
            with runtime.span("choose"):
                ann.workload_tensors_to_ndarray(outputs)[0].argmax()
        time.sleep(0.01)
