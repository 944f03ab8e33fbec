PYTHON ?= python3

.PHONY: gpu-check gpu-wheels

# Builds in build/gpu, and needs no network. CHECK names stages and options, as in CHECK="tests --out results".
gpu-check:
	$(PYTHON) -m python_tests.gpu_check $(CHECK)

# What gpu-check needs beyond a plain torch image, for its Python and not for this one.
gpu-wheels:
	rm -rf build/wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --python-version 3.12 \
	  $(foreach glibc,2_28 2_17,--platform manylinux_$(glibc)_x86_64) \
	  --dest build/wheels --requirement python_tests/gpu_check/wheels.txt
	@du -sh build/wheels
	@test $$(du -sm build/wheels | cut -f1) -lt 60 || { echo "with the checkout, that would pass 64 MiB"; exit 1; }
