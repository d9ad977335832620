cmake_minimum_required(VERSION 3.18...4.0)
project(sapwood LANGUAGES CXX)

option(SAPWOOD_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

if(SAPWOOD_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=address,undefined)
  add_compile_definitions(SAPWOOD_SANITIZE)
  set(profile NOSTRIP)
else()
  set(profile LTO NOSTRIP)  # scikit-build-core strips on install; a plain build can be profiled
endif()

# Our own domain keeps nanobind's state apart from jaxlib's.
nanobind_add_module(
  _native NB_DOMAIN sapwood NOMINSIZE FREE_THREADED NB_SUPPRESS_WARNINGS ${profile}
  csrc/children.cpp
  csrc/descent.cpp
  csrc/entry_points.cpp
  csrc/flatten.cpp
  csrc/module.cpp
  csrc/node_class.cpp
  csrc/plan.cpp
  csrc/proofs.cpp
  csrc/recent_aux.cpp
  csrc/scalars.cpp
  csrc/shared_values.cpp
  csrc/statics.cpp
  csrc/types.cpp
  csrc/unflatten.cpp)

if(NOT MSVC)
  target_compile_options(_native PRIVATE -Wall -Wextra)
  if(NOT SAPWOOD_SANITIZE)
    target_compile_options(_native PRIVATE -O2)  # -O3 vectorizes loops of three items
  endif()
endif()

if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  target_compile_options(_native PRIVATE -fno-plt)  # most of our time goes in calls to libpython
endif()

install(TARGETS _native LIBRARY DESTINATION sapwood)
