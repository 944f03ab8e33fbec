"""Writes a detector as an ONNX file, and checks that against `predict`."""
