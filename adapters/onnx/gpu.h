// A session's GPU: its memory, its stream and its captured graphs.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "runtime/capture.h"

namespace treadle::onnx {

/// Memory that is reused without waiting for the GPU, so all its users must be on one stream.
class Pool {
 public:
  explicit Pool(int gpu) : gpu_(gpu) {}

  /// Null for 0 bytes.
  void* allocate(std::size_t bytes);
  void release(void* data);

  /// What is on loan while this is set is never reused or freed, since a graph may hold its
  /// address.
  void set_capturing(bool capturing);
  /// From now on what is released goes back to the driver, which waits for the GPU.
  void stop_reusing();

 private:
  struct Block {
    std::shared_ptr<void> memory;
    std::size_t bytes = 0;
    bool is_captured = false;
  };

  Block take(std::size_t bytes);

  int gpu_;
  std::mutex mutex_;
  bool reuses_ = true;
  bool is_capturing_ = false;
  std::unordered_map<void*, Block> lent_;
  std::multimap<std::size_t, Block> idle_;
  /// Released, but for the graphs.
  std::multimap<std::size_t, Block> retired_;
};

/// Where a session's work goes. The runtime lets one run at a time use it, but replays any time.
class Queue {
 public:
  /// With `given`, a stream of the caller's, runs do not wait for the GPU.
  Queue(int gpu, std::optional<void*> given);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue();

  /// It may outlive the session, as results do.
  [[nodiscard]] const std::shared_ptr<Pool>& pool() const { return pool_; }
  /// For the work of the current run.
  [[nodiscard]] void* stream() const { return capture_ ? capture_->stream() : stream_; }

  /// With `graph`, the run is captured under that id unless one already is.
  void start_run(std::optional<int> graph);
  /// A capture is kept, and launched, only if the run `is_whole`.
  void end_run(bool is_whole, bool waits);
  [[nodiscard]] bool has_graph(int id) const;
  void replay(int id);
  void wait() const;

  void copy(void* to, const void* from, std::size_t bytes, void* stream) const;

 private:
  int gpu_;
  std::shared_ptr<Pool> pool_;
  /// Null if the stream is the caller's.
  std::shared_ptr<void> own_stream_;
  void* stream_;
  std::unique_ptr<runtime::Capture> capture_;
  int capture_id_ = 0;
  mutable std::mutex graphs_mutex_;
  std::map<int, std::shared_ptr<void>> graphs_;
};

/// Copies to, from or within `gpu` and waits. It comes after the work on `stream`, or if that is
/// null after the work of all sessions.
void copy_and_wait(int gpu, void* to, const void* from, std::size_t bytes, void* stream);

}  // namespace treadle::onnx
