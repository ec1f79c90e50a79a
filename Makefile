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

.PHONY: setup demo test test-asan test-tsan lint check-package format bench bench-training bench-onnx bench-deploy clean

setup: .env/.installed

demo: setup
	python -m mezzo.demo

test: setup
	cmake --build --preset release
	ctest --preset release
	$(PYTEST)
	$(PYTEST) -p simulated_cuda --device=cuda

test-asan test-tsan: test-%: .env/.created
	cmake --preset $*
	cmake --build --preset $*
	ctest --preset $*

lint: setup
	clang-format --dry-run --Werror $(CXX_FILES)
	ruff format --check
	ruff check
	mypy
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

bench: bench-training bench-onnx bench-deploy

bench-training: .env/.peers
	python benchmarks/optimizer_step.py
	python benchmarks/training_step.py
	python benchmarks/training_memory.py
	python benchmarks/inference.py
	python benchmarks/bytes_per_parameter.py
	python benchmarks/convergence.py
	python benchmarks/training_accuracy.py
	python benchmarks/compiled_step.py
	cmake --build --preset release --target simulated_cuda
	python benchmarks/host_time.py
	python benchmarks/distributed_step.py
	python benchmarks/trainer_speed.py
	python benchmarks/trainer_accuracy.py
	python benchmarks/diagnose_t5.py

bench-onnx: .env/.peers
	python benchmarks/onnx_speed.py
	python benchmarks/onnx_accuracy.py

bench-deploy: .env/.peers
	python benchmarks/provider_speed.py
	python benchmarks/provider_accuracy.py

clean:
	rm -rf build .env/.installed

.env/.created: environment.yml
	PATH="$(SYSTEM_PATH)" $(PYTHON) scripts/create_env.py environment.yml .env
	touch $@

.env/.installed: .env/.created $(SOURCES)
	@echo "Building mezzo. The first build takes several minutes."
	python -m pip install --quiet --root-user-action=ignore --no-index --no-deps \
		--no-build-isolation --force-reinstall \
		-Cbundle=false -Cbuild-dir=build/release -Ccmake.args=--preset=release .
	touch $@

.env/.peers: benchmarks/requirements.txt .env/.installed
	python -m pip install --quiet --root-user-action=ignore -r $<
	touch $@

include gpu.mk
