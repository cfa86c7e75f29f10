cmake_minimum_required(VERSION 3.19...4.0)
project(nbdist LANGUAGES CXX)

find_package(Python 3.15 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS nbdist/core/*.cpp)
nanobind_add_module(_native NOMINSIZE LTO ${sources})
target_link_libraries(_native PRIVATE Python::NumPy) # headers only
target_compile_features(_native PRIVATE cxx_std_20)
# No fused multiply-add, so that every instruction set gives the same bits.
# Vectors are passed only to functions that are inlined, so their ABI does not matter.
target_compile_options(_native PRIVATE -Wall -Wextra -ffp-contract=off -Wno-psabi)
install(TARGETS _native LIBRARY DESTINATION nbdist/core)

# An sdist, which alone has PKG-INFO, carries the charts' bundles and so needs no Node.js.
if(NOT EXISTS ${PROJECT_SOURCE_DIR}/PKG-INFO)
  find_program(NPM npm)
  if(NOT NPM)
    message(FATAL_ERROR "npm was not found. Install Node.js 26, or install nbdist from a wheel or an sdist.")
  endif()
  execute_process(
    COMMAND ${NPM} run bundle
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}/nbdist/display/charts/frontend
    COMMAND_ERROR_IS_FATAL ANY)
endif()
