# Everything that building, testing and the demo need. `make setup` creates it in .env/.
name: mezzo
channels:
  - conda-forge
dependencies:
  - python 3.11.*
  - pytorch 2.13.* cpu_mkl*
  - onnx 1.22.*
  - onnxruntime 1.24.* *cpu
  # Build
  - gxx 14.*
  - cmake >=3.28
  - ninja
  - ccache
  - pip
  - scikit-build-core >=0.11
  - pybind11 3.0.*
  - libhwy 1.4.*
  - tomlplusplus >=3.3
  - libonnx 1.22.*
  - onnxruntime-cpp 1.24.* *cpu
  - libboost-headers >=1.85
  - libzip
  - nlohmann_json >=3.11
  - cli11 >=2.4
  - mimalloc
  # Demo and benchmarks
  - matplotlib-base
  - tqdm
  - transformers 5.*
  # Tests
  - lightning 2.6.*
  - timm 1.0.*
  - gtest
  - rapidcheck
  - pytest
  - pytest-xdist
  - hypothesis
  # Linters
  - clang-22 # For the compiler headers that clang-tidy reads.
  - clang-format 22.*
  - clang-tools 22.*
  - ruff 0.16.*
  - mypy >=1.19
  - types-protobuf
  - types-tqdm
  # What conda-forge lacks, or has only in old versions
  - pip:
      - onnxscript==0.7.* # For torch's ONNX exporter.
      - accelerate==1.16.*
      - peft==0.22.*
      - trl==1.21.*
      - sentence-transformers==6.3.*
      - bitsandbytes==0.51.*
      - schedulefree==1.4.*
      - import-linter==2.18.*
      - expecttest # PyTorch's sample inputs for every op import it.
