# What all of mezzo's targets have in common.

function(mezzo_set_warnings target)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-missing-field-initializers
    $<$<BOOL:${MEZZO_STRICT}>:-Werror>)
endfunction()

# One shared library per folder of src/. With no undefined symbols allowed, each can use only the
# libraries that it links.
function(mezzo_add_library name)
  set(target mezzo_${name})
  add_library(${target} SHARED ${ARGN})
  add_library(mezzo::${name} ALIAS ${target})
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target}
    PUBLIC ${PROJECT_SOURCE_DIR}/include
    PRIVATE ${PROJECT_SOURCE_DIR}/src)
  mezzo_set_warnings(${target})
  if(MEZZO_STRICT)
    target_link_options(${target} PRIVATE LINKER:--no-undefined)
  endif()
  mezzo_install(${target})
endfunction()

# The libraries and the extension modules lie side by side in the Python package.
function(mezzo_install target)
  set_target_properties(${target} PROPERTIES INSTALL_RPATH $ORIGIN INSTALL_RPATH_USE_LINK_PATH ON)
  if(MEZZO_PYTHON)
    install(TARGETS ${target} LIBRARY DESTINATION mezzo)
  endif()
endfunction()
