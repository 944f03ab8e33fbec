// A CUDA graph of launches that allocate nothing.
//
// torch's own would capture on a pooled stream, which another thread may be using, and would lock the
// process's random generator meanwhile.
#pragma once

#include <memory>

#include "cuda/runtime.h"

namespace vk::cuda {

class Graph {
 public:
  // Captures what record(stream) launches on the current device, and runs none of it.
  template <class Record>
  explicit Graph(Record record) {
    cudaStream_t stream;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
    const Owned<CUstream_st> own_stream(stream, cudaStreamDestroy);
    check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "begin a capture");
    std::exception_ptr failure;
    try {
      record(reinterpret_cast<uintptr_t>(stream));
    } catch (...) {
      failure = std::current_exception();
    }
    cudaGraph_t captured = nullptr;
    const cudaError_t ended = cudaStreamEndCapture(stream, &captured);
    const Owned<CUgraph_st> own_captured(captured, cudaGraphDestroy);
    if (failure) std::rethrow_exception(failure);
    check(ended, "end a capture");
    cudaGraphExec_t ready;
    check(cudaGraphInstantiateWithFlags(&ready, captured, 0), "prepare a graph");
    ready_.reset(ready);
  }

  void launch(uintptr_t stream) const {
    check(cudaGraphLaunch(ready_.get(), reinterpret_cast<cudaStream_t>(stream)), "launch a graph");
  }

 private:
  template <class T>
  using Owned = std::unique_ptr<T, cudaError_t (*)(T*)>;

  Owned<CUgraphExec_st> ready_{nullptr, cudaGraphExecDestroy};
};

}  // namespace vk::cuda
