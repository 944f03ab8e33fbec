# The shipped CUDA sources, built by the host compiler against this folder's cuda/hardware.h.
set_source_files_properties(${cuda_kernels} faults.cu PROPERTIES LANGUAGE CXX)
pybind11_add_module(_emulator NO_EXTRAS module.cpp memory.cpp scheduler.cpp warp.cpp faults.cu ${cuda_kernels})
target_include_directories(_emulator BEFORE PRIVATE .)
target_link_libraries(_emulator PRIVATE common)
# Fortified jumps and shadow stacks both refuse a change of stack.
target_compile_options(_emulator PRIVATE -O2 -U_FORTIFY_SOURCE -Wno-unknown-pragmas)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(_emulator PRIVATE -fcf-protection=none)
endif()
set_source_files_properties(warp.cpp PROPERTIES COMPILE_OPTIONS -O3)
set_source_files_properties(scheduler.cpp PROPERTIES COMPILE_OPTIONS -fno-sanitize=all)
install(TARGETS _emulator LIBRARY DESTINATION visionkern COMPONENT emulator)

# The very objects of `_cuda`, linked against a stub in place of the CUDA runtime.
if(TARGET _cuda)
  add_library(stubbed_cuda MODULE stub_runtime.cpp $<TARGET_OBJECTS:_cuda>)
  set_target_properties(stubbed_cuda PROPERTIES LINKER_LANGUAGE CXX CUDA_RUNTIME_LIBRARY None CXX_VISIBILITY_PRESET default)
  target_include_directories(stubbed_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  # Or torch's own runtime could take the stub's place.
  target_link_options(stubbed_cuda PRIVATE LINKER:-Bsymbolic)
  install(TARGETS stubbed_cuda LIBRARY DESTINATION visionkern COMPONENT emulator)
endif()
