# What this machine can use: sets `native_set`, and narrows `architectures` to its GPUs'.

# The run-time choice itself is asked, so the two cannot disagree.
file(WRITE ${CMAKE_BINARY_DIR}/native_set.cpp [[
#include <iostream>
#include "cpu/runtime.cpp"
int main() { std::cout << vk::cpu::instruction_set(); }
]])
try_run(failed compiled ${CMAKE_BINARY_DIR} ${CMAKE_BINARY_DIR}/native_set.cpp
  CMAKE_FLAGS -DINCLUDE_DIRECTORIES=${CMAKE_CURRENT_LIST_DIR}
  COMPILE_OUTPUT_VARIABLE log RUN_OUTPUT_VARIABLE native_set)
if(NOT compiled OR failed)
  message(FATAL_ERROR "This processor could not be examined; build without VISIONKERN_NATIVE\n${log}")
endif()

# Each card gets the code that it would choose from a full build: the newest that is not newer than it.
execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE cards ERROR_QUIET)
string(REGEX MATCHALL "(^|\n)[0-9]+\\.[0-9]" cards "${cards}")
set(needed "")
foreach(card IN LISTS cards)
  string(REGEX REPLACE "[^0-9]" "" card ${card})
  set(best "")
  foreach(architecture IN LISTS architectures)
    string(REPLACE "-real" "" number ${architecture})
    if(number LESS_EQUAL card)
      set(best ${architecture})
    endif()
  endforeach()
  list(APPEND needed ${best})
endforeach()
list(REMOVE_DUPLICATES needed)
set(architectures ${needed})
message(STATUS "Building for this machine: ${native_set}, and the GPUs [${architectures}]")
