# What all of mezzo's targets have in common.

# In a Python package the libraries and the extension modules lie side by side, and the package's
# folder is the prefix for C++.
if(MEZZO_PYTHON)
  set(MEZZO_LIBRARY_DIR mezzo)
  set(MEZZO_INCLUDE_DIR mezzo/include)
  set(MEZZO_CMAKE_DIR mezzo/share/cmake/mezzo)
else()
  include(GNUInstallDirs)
  set(MEZZO_LIBRARY_DIR ${CMAKE_INSTALL_LIBDIR})
  set(MEZZO_INCLUDE_DIR ${CMAKE_INSTALL_INCLUDEDIR})
  set(MEZZO_CMAKE_DIR ${CMAKE_INSTALL_LIBDIR}/cmake/mezzo)
endif()

function(mezzo_set_warnings target)
  set(flags -Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${MEZZO_STRICT}>:-Werror>)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
endfunction()

# One shared library per folder of src/. With no undefined symbols allowed, each can use only the
# libraries that it links.
function(mezzo_add_library name)
  set(target mezzo_${name})
  add_library(${target} SHARED ${ARGN})
  add_library(mezzo::${name} ALIAS ${target})
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target}
    PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${MEZZO_INCLUDE_DIR}>
    PRIVATE ${PROJECT_SOURCE_DIR}/src)
  mezzo_set_warnings(${target})
  if(MEZZO_STRICT)
    target_link_options(${target} PRIVATE LINKER:--no-undefined)
  endif()
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name})
  mezzo_install(${target} EXPORT mezzo)
endfunction()

function(mezzo_install target)
  set_target_properties(${target} PROPERTIES INSTALL_RPATH $ORIGIN INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS ${target} ${ARGN} LIBRARY DESTINATION ${MEZZO_LIBRARY_DIR})
endfunction()
