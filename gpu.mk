# The GPU's kernels alone. These targets need nvcc and nothing from .env/.

GPU := build/gpu
NVCC := nvcc -std=c++20 -O3 -arch=native --expt-relaxed-constexpr --fmad=false \
	-Xcompiler=-fPIC,-ffp-contract=off -Iinclude -Isrc
GPU_HEADERS := $(wildcard src/kernels/*.h src/kernels/cuda/*.h tests/cuda/*.h)

.PHONY: test-gpu bench-gpu
test-gpu bench-gpu: PATH := $(SYSTEM_PATH)

test-gpu: $(GPU)/test
	$<

bench-gpu: $(GPU)/bench $(GPU)/bench.so
	@if $(PYTHON) -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null; then \
		$(PYTHON) benchmarks/cuda_step.py $(GPU)/bench.so; \
	else \
		echo "$(PYTHON) has no torch that sees a GPU, so torch's AdamW is left out."; $<; \
	fi

$(GPU)/step.o: src/kernels/cuda/step.cu $(GPU_HEADERS)
	@command -v nvcc >/dev/null || { echo "error: put nvcc 12 or later on the PATH" >&2; exit 2; }
	mkdir -p $(GPU)
	$(NVCC) -c $< -o $@

$(GPU)/test: tests/cuda/gpu_test.cc src/kernels/trial.cc $(GPU)/step.o
	$(NVCC) $^ -o $@

$(GPU)/bench: benchmarks/cuda_step.cc $(GPU)/step.o
	$(NVCC) $^ -o $@

$(GPU)/bench.so: benchmarks/cuda_step.cc $(GPU)/step.o
	$(NVCC) -shared $^ -o $@
