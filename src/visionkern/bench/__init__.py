"""Microbenchmarks: the timed cases of `ops/cases/`, beside their PyTorch peers and their roofline bounds."""
