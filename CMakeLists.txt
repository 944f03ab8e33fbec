cmake_minimum_required(VERSION 3.20)
project(visionkern LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

option(VISIONKERN_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(VISIONKERN_CUDA "Build the CUDA kernels, if there is an nvcc" ON)
option(VISIONKERN_EMULATOR "Build the emulator, in which the tests run the CUDA kernels on a CPU" OFF)
option(VISIONKERN_NO_SPILLS "Fail if a CUDA kernel spills registers or uses local memory" OFF)
option(VISIONKERN_RELEASE "Fail where a build would go on without OpenMP, or without CUDA on x86-64" OFF)
set(VISIONKERN_ARCHITECTURES "75-real;80-real;86-real;90" CACHE STRING "The GPUs to compile for")

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP COMPONENTS CXX)

if(VISIONKERN_RELEASE)
  set(missing FATAL_ERROR)
else()
  set(missing WARNING)
endif()

add_library(common INTERFACE)
target_include_directories(common INTERFACE csrc)
# Kernels ask for each fused multiply-add, so a row rounds alike in every tile shape.
target_compile_options(common INTERFACE -Wall -Wextra -ffp-contract=off -fno-math-errno -fno-strict-aliasing)
if(OpenMP_CXX_FOUND)
  target_link_libraries(common INTERFACE OpenMP::OpenMP_CXX)
else()
  message(${missing} "OpenMP was not found: visionkern's kernels will use one thread")
endif()
if(VISIONKERN_SANITIZE)
  target_compile_options(common INTERFACE -fsanitize=address,undefined -fno-sanitize-recover=all -O1 -g1)
  target_link_options(common INTERFACE -fsanitize=address,undefined)
endif()

file(GLOB bindings CONFIGURE_DEPENDS csrc/ops/*/bind.cpp)
file(GLOB cpu_kernels CONFIGURE_DEPENDS csrc/ops/*/cpu.cpp)

# NO_EXTRAS: link-time optimisation would mix code of different instruction sets.
pybind11_add_module(_C NO_EXTRAS csrc/core/module.cpp csrc/cpu/memory.cpp csrc/cpu/runtime.cpp ${bindings})
target_link_libraries(_C PRIVATE common)
# Most of a binding's compile time is pybind11's headers, so they are all compiled as one.
set_target_properties(_C PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

# Compiles every CPU kernel into namespace vk::<name>, with the flags that follow the name.
function(add_instruction_set name)
  add_library(cpu_${name} OBJECT ${cpu_kernels})
  target_compile_definitions(cpu_${name} PRIVATE VK_ISA=${name})
  target_compile_options(cpu_${name} PRIVATE ${ARGN})
  target_link_libraries(cpu_${name} PRIVATE common)
  target_link_libraries(_C PRIVATE cpu_${name})
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 ${avx2})
  add_instruction_set(avx512 ${avx512})
  add_instruction_set(avx512_bf16 ${avx512} -mavx512bf16)
  add_instruction_set(amx ${avx512} -mavx512bf16 -DVK_AMX)
endif()

# A process with two copies of LLVM's OpenMP aborts, so the module looks for torch's first.
if(APPLE AND OpenMP_libomp_LIBRARY)
  execute_process(COMMAND otool -D -X ${OpenMP_libomp_LIBRARY} OUTPUT_VARIABLE libomp OUTPUT_STRIP_TRAILING_WHITESPACE)
  get_filename_component(libomp_folder ${OpenMP_libomp_LIBRARY} DIRECTORY)
  set_target_properties(_C PROPERTIES INSTALL_RPATH "@loader_path/../torch/lib;${libomp_folder}")
  add_custom_command(TARGET _C POST_BUILD COMMAND install_name_tool -change ${libomp} @rpath/libomp.dylib $<TARGET_FILE:_C>)
endif()

install(TARGETS _C LIBRARY DESTINATION visionkern)

file(GLOB cuda_kernels CONFIGURE_DEPENDS csrc/cuda/probe.cu csrc/ops/*/cuda.cu)

if(VISIONKERN_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(VISIONKERN_CUDA AND CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_ARCHITECTURES ${VISIONKERN_ARCHITECTURES})
  enable_language(CUDA)
endif()
# A module of its own, so that the CPU kernels never depend on it.
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12)
  pybind11_add_module(_cuda NO_EXTRAS csrc/cuda/module.cpp csrc/cuda/runtime.cu ${cuda_kernels})
  set_target_properties(_cuda PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
  target_include_directories(_cuda PRIVATE csrc ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  string(REPLACE ";" " " architectures "${VISIONKERN_ARCHITECTURES}")
  target_compile_definitions(_cuda PRIVATE VK_ARCHITECTURES="${architectures}")
  # As on the CPU, kernels ask for each fused multiply-add.
  set(nvcc_flags --fmad=false -Xfatbin=-compress-all)
  if(VISIONKERN_NO_SPILLS)
    list(APPEND nvcc_flags -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)
  endif()
  target_compile_options(_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${nvcc_flags}>")
  # Our copy of the CUDA runtime must neither serve torch's calls nor be replaced by torch's.
  target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)
  install(TARGETS _cuda LIBRARY DESTINATION visionkern)
elseif(VISIONKERN_CUDA AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  message(${missing} "No nvcc of CUDA 12 or later was found: visionkern will have CPU kernels only")
endif()

if(VISIONKERN_EMULATOR)
  add_subdirectory(python_tests/emulator)
endif()
