# Every target here first creates .env/, builds mezzo and installs it there. Only the first run
# needs the network.

PYTHON ?= python3
ENV := $(CURDIR)/.env
SYSTEM_PATH := $(subst $(ENV)/bin:,,$(PATH))
export PATH := $(ENV)/bin:$(PATH)
export PYTHONNOUSERSITE := 1
# Lets checkouts in different folders share compiled objects.
export CCACHE_BASEDIR := $(CURDIR)
# Without these, nothing that uses a precompiled header is cached.
export CCACHE_SLOPPINESS := pch_defines,time_macros

SOURCES := CMakeLists.txt CMakePresets.json pyproject.toml \
	$(shell find cmake include policies python src -name __pycache__ -prune -o -print)
CXX_FILES = $(shell find benchmarks examples include src tests -name '*.h' -o -name '*.c[cu]')
PYTEST := OMP_WAIT_POLICY=passive python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile
NEWEST_RUNTIME := PYTHONPATH=$(ENV)/webgpu/packages
# ONNX Runtime's newest release with its WebGPU provider, on a Vulkan driver that needs no GPU.
WEBGPU := $(NEWEST_RUNTIME) LD_LIBRARY_PATH=$(ENV)/webgpu/lib \
	VK_DRIVER_FILES=$(ENV)/webgpu/share/vulkan/icd.d/lvp_icd.$(shell uname -m).json \
	ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1 XDG_RUNTIME_DIR=$(ENV)/webgpu

.PHONY: setup demo test test-full test-asan test-asan-no-torch test-tsan lint check-package format
.PHONY: bench bench-training bench-onnx bench-webgpu bench-deploy clean

setup: .env/.installed

demo: setup
	python -m mezzo.demo

test: setup .env/.webgpu
	cmake --build --preset release
	ctest --preset release
	$(PYTEST) -m 'not slow'
	$(PYTEST) -p simulated_cuda --device=cuda
	$(WEBGPU) $(PYTEST) -m 'not slow' tests/webgpu

# Adds what is too slow for CI: the long sweeps, and the LibTorch tests under sanitizers.
test-full: test test-asan
	$(PYTEST) -m slow
	$(WEBGPU) $(PYTEST) -m slow tests/webgpu

test-asan test-asan-no-torch test-tsan: test-%: .env/.created
	cmake --preset $*
	cmake --build --preset $*
	ctest --preset $*

lint: setup
	clang-format --dry-run --Werror $(CXX_FILES)
	ruff format --check
	ruff check
	mypy
	PYTHONPATH=python lint-imports --no-cache
	python scripts/clang_tidy.py build/release

# Needs nothing from .env/. VENVS=folder keeps the environments for the next run.
check-package: PATH := $(SYSTEM_PATH)
check-package:
	$(PYTHON) -m venv build/checker
	build/checker/bin/python -m pip install --quiet pytest 'py-rattler>=0.20,<0.31' pyyaml
	env -u CCACHE_BASEDIR build/checker/bin/python -m pytest tests/package --verbose \
		-o pythonpath=scripts $(if $(VENVS),--venvs=$(VENVS))

format: .env/.created
	clang-format -i $(CXX_FILES)
	ruff check --fix-only --quiet
	ruff format

bench: bench-training bench-onnx bench-webgpu bench-deploy

bench-training: .env/.peers
	python -m benchmarks.train.optimizer_step
	python -m benchmarks.train.training_step
	python -m benchmarks.train.training_memory
	python -m benchmarks.train.drop_in
	python -m benchmarks.train.inference
	python -m benchmarks.train.bytes_per_parameter
	python -m benchmarks.train.convergence
	python -m benchmarks.train.training_accuracy
	python -m benchmarks.train.compiled_step
	cmake --build --preset release --target simulated_cuda
	python -m benchmarks.gpu.host_time
	python -m benchmarks.train.distributed_step
	python -m benchmarks.train.trainer_speed
	python -m benchmarks.train.trainer_accuracy
	python -m benchmarks.train.diagnose_t5

bench-onnx: .env/.peers
	python -m benchmarks.convert.onnx_speed
	python -m benchmarks.convert.onnx_accuracy
	python -m benchmarks.convert.onnx_checking

bench-webgpu: .env/.peers .env/.webgpu
	$(WEBGPU) python -m benchmarks.convert.onnx_webgpu

bench-deploy: .env/.peers .env/.webgpu
	$(NEWEST_RUNTIME) python -m benchmarks.deploy.provider_speed
	$(NEWEST_RUNTIME) python -m benchmarks.deploy.provider_memory
	$(NEWEST_RUNTIME) python -m benchmarks.deploy.provider_layers
	$(NEWEST_RUNTIME) python -m benchmarks.deploy.provider_accuracy

clean:
	rm -rf build .env/.installed

.env/.created: environment.yml
	PATH="$(SYSTEM_PATH)" $(PYTHON) scripts/create_env.py environment.yml .env
	touch $@

.env/.installed: .env/.created $(SOURCES)
	@echo "Building mezzo. The first build takes about ten minutes on two cores."
	NINJA_STATUS='[%f of %t, %es] ' python -m pip install --verbose --root-user-action=ignore \
		--no-index --no-deps --no-build-isolation --force-reinstall \
		-Ccmake.define.CMAKE_INSTALL_MESSAGE=NEVER -Ccmake.define.CMAKE_MESSAGE_LOG_LEVEL=WARNING \
		-Cbundle=false -Cbuild-dir=build/release -Ccmake.args=--preset=release .
	touch $@

.env/.webgpu: tests/webgpu/environment.yml tests/webgpu/requirements.txt .env/.created
	PATH="$(SYSTEM_PATH)" $(PYTHON) scripts/create_env.py $< .env/webgpu
	python -m pip install --quiet --root-user-action=ignore --no-deps --upgrade \
		--target .env/webgpu/packages -r tests/webgpu/requirements.txt
	touch $@

.env/.peers: benchmarks/requirements.txt .env/.installed
	python -m pip install --quiet --root-user-action=ignore -r $<
	touch $@

include gpu.mk
