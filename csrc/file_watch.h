// Tells whether a model's open files have changed, and keeps a change from ending the process.
//
// Reading a mapping of a file that has been cut short, or whose disk fails, raises SIGBUS. For a
// watched file, the mapping is then replaced by zeros and the reader goes on, so it must ask
// `unreadable` before it trusts what it has computed. Any other SIGBUS is passed on.
//
// This works on Linux. Elsewhere a watch sees nothing.
#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

namespace tenuto {

// A line of /proc/self/maps.
struct Mapping {
  uintptr_t begin = 0, end = 0;
  std::string file;  // its device and inode

  bool holds(uintptr_t address) const { return begin <= address && address < end; }
};

class FileWatch {
 public:
  explicit FileWatch(const std::vector<int>& descriptors);
  FileWatch(const FileWatch&) = delete;
  ~FileWatch();

  bool written();  // by this machine, whatever became of the size and time. One thread at a time.
  bool unreadable() const { return unreadable_; }

  // Whether a read that faulted at `address` may be tried again.
  static bool recover(uintptr_t address);

 private:
  std::vector<std::string> files_;  // as in a Mapping
  std::vector<Mapping> replaced_;
  std::atomic<bool> unreadable_{false};
  int events_ = -1;  // an inotify instance, unless the user has none left
  bool written_ = false;
};

}  // namespace tenuto
