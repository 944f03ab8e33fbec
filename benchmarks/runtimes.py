"""OpenVINO and ONNX Runtime on exported networks, with their telemetry off. This imports no torch."""

import os
import sys
from importlib.util import find_spec

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["NNCF_CI"] = "1"
sys.modules["openvino_telemetry"] = None  # without it, OpenVINO takes a stub that sends nothing

PACKAGES = {"OpenVINO": "openvino", "ONNX Runtime": "onnxruntime"}


def installed(dtype="float32"):
    """ONNX Runtime has no bfloat16 on x86."""
    names = PACKAGES if dtype == "float32" else ["OpenVINO"]
    return [name for name in names if find_spec(PACKAGES[name])]


def export(runtime, module, example, folder):
    """Writes a float32 network of fixed shapes, by each runtime's own recommended way."""
    if runtime == "OpenVINO":
        import openvino

        network = openvino.convert_model(module, example_input=example, input=list(example.shape))
        openvino.save_model(network, folder / "network.xml", compress_to_fp16=False)
    else:
        import torch

        torch.onnx.export(module, (example,), folder / "network.onnx", verbose=False)


def quantize(source, examples, folder):
    """Writes OpenVINO's int8 network, calibrated by NNCF with the preset that ultralytics' exporter takes."""
    import nncf
    import openvino

    network = openvino.Core().read_model(source / "network.xml")
    network = nncf.quantize(network, nncf.Dataset(examples), preset=nncf.QuantizationPreset.MIXED)
    openvino.save_model(network, folder / "network.xml", compress_to_fp16=False)


def opened(runtime, folder, dtype, threads):
    """A call from an array to the network's first output."""
    if runtime == "OpenVINO":
        import openvino

        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
        settings["INFERENCE_PRECISION_HINT"] = {"float32": "f32", "bfloat16": "bf16"}[dtype]
        compiled = openvino.Core().compile_model(folder / "network.xml", "CPU", settings)
        request = compiled.create_infer_request()
        return lambda x: request.infer([x], share_inputs=True, share_outputs=True)[0]
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow the next side
    session = onnxruntime.InferenceSession(folder / "network.onnx", options, ["CPUExecutionProvider"])
    return lambda x: session.run(None, {session.get_inputs()[0].name: x})[0]
