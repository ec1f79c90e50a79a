# The GPU's kernels alone, and the kit for a GPU machine. These targets need nvcc and nothing from
# .env/.

GPU := build/gpu
NVCC_FLAGS := -std=c++20 -O3 --expt-relaxed-constexpr --fmad=false \
	-Xcompiler=-fPIC,-ffp-contract=off -Iinclude -Isrc
NVCC := nvcc -arch=native $(NVCC_FLAGS)
GPU_HEADERS := $(shell find src/kernels tests/kernels/cuda -name '*.h')
GPU_KERNELS := $(patsubst src/kernels/cuda/%.cu,$(GPU)/%.o,$(wildcard src/kernels/cuda/*.cu))
GPU_TEST_SOURCES := tests/kernels/cuda/gpu_test.cc src/kernels/step/self_test.cc

# Those of the machine that the kit is for.
KIT_PYTHON ?= 3.12
KIT_TORCH ?= 2.11.0

.PHONY: test-gpu bench-gpu gpu-kit require-nvcc
test-gpu bench-gpu gpu-kit: PATH := $(SYSTEM_PATH)

test-gpu: $(GPU)/test
	$<

bench-gpu: $(GPU)/bench $(GPU)/bench.so
	@if $(PYTHON) -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null; then \
		$(PYTHON) -m benchmarks.gpu.cuda_step $(GPU)/bench.so; \
	else \
		echo "$(PYTHON) has no torch that sees a GPU, so torch's AdamW is left out."; $<; \
	fi

gpu-kit: require-nvcc
	$(PYTHON) scripts/build_gpu_kit.py --python=$(KIT_PYTHON) --torch=$(KIT_TORCH) \
		-- $(NVCC_FLAGS) $(GPU_TEST_SOURCES)

require-nvcc:
	@nvcc --version 2>/dev/null | grep -Eq 'release (12\.[1-9]|1[3-9]|[2-9][0-9])' || \
		{ echo "error: put nvcc 12.1 or later on the PATH" >&2; exit 2; }

$(GPU)/%.o: src/kernels/cuda/%.cu $(GPU_HEADERS) | require-nvcc
	mkdir -p $(GPU)
	$(NVCC) -c $< -o $@

$(GPU)/test: $(GPU_TEST_SOURCES) $(GPU_KERNELS)
	$(NVCC) $^ -o $@

$(GPU)/bench: benchmarks/gpu/cuda_step.cc $(GPU_KERNELS)
	$(NVCC) $^ -o $@

$(GPU)/bench.so: benchmarks/gpu/cuda_step.cc $(GPU_KERNELS)
	$(NVCC) -shared $^ -o $@
