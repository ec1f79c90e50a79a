# This folder also builds alone, against an installed mezzo.
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  cmake_minimum_required(VERSION 3.28)
  project(mezzo_examples LANGUAGES CXX)
  find_package(mezzo REQUIRED)
endif()

if(TARGET mezzo::torch)
  add_executable(train_classifier train_classifier.cc)
  target_link_libraries(train_classifier PRIVATE mezzo::torch)
endif()

# small_cnn.onnx, with random weights, is a model to try it on.
if(TARGET mezzo::deploy)
  find_library(ONNXRUNTIME_LIBRARY onnxruntime REQUIRED)
  add_executable(run_in_bf16 run_in_bf16.cc)
  target_link_libraries(run_in_bf16 PRIVATE mezzo::deploy ${ONNXRUNTIME_LIBRARY})
endif()
