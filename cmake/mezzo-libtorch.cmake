# Finds LibTorch, for mezzo's own build and for `find_package(mezzo)`.

# PyPI's TorchConfig.cmake demands CUDA's toolkit, though mezzo links none of that part.
function(mezzo_import_from_pypi package)
  include(${package}/share/cmake/Torch/TorchConfigVersion.cmake)
  set(MEZZO_TORCH_VERSION ${PACKAGE_VERSION} PARENT_SCOPE)
  set_target_properties(mezzo::libtorch PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${package}/include;${package}/include/torch/csrc/api/include"
    INTERFACE_LINK_LIBRARIES "${package}/lib/libtorch_cpu.so;${package}/lib/libc10.so")
endfunction()

# Defines mezzo::libtorch, and sets MEZZO_TORCH_VERSION to a minor version such as 2.13, or to
# nothing. `package` is the folder of torch's Python package, and need not exist. It is a macro
# because TorchConfig.cmake may enable a language.
macro(mezzo_find_libtorch package)
  if(NOT TARGET mezzo::libtorch)
    add_library(mezzo::libtorch INTERFACE IMPORTED)
  endif()
  # conda's package only links to a prefix.
  if(NOT TARGET torch AND EXISTS "${package}/lib/libtorch_cpu.so"
      AND NOT IS_SYMLINK "${package}/lib/libtorch_cpu.so")
    mezzo_import_from_pypi("${package}")
  else()
    find_package(Torch QUIET HINTS "${package}")
    set(MEZZO_TORCH_VERSION ${Torch_VERSION})
    set_target_properties(mezzo::libtorch PROPERTIES INTERFACE_LINK_LIBRARIES torch)
  endif()
  string(REGEX MATCH "^[0-9]+\\.[0-9]+" MEZZO_TORCH_VERSION "${MEZZO_TORCH_VERSION}")
endmacro()
