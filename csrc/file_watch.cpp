#include "file_watch.h"

#ifdef __linux__
#include <pthread.h>
#include <signal.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cinttypes>
#include <cstdio>
#include <fstream>
#include <mutex>

namespace tenuto {
namespace {

// The handler locks and allocates. That is safe because it does so only for a fault, which
// interrupts a read of a mapped file, and never the allocator or a holder of this lock.
std::mutex watching;
auto& watches = *new std::vector<FileWatch*>;  // a step may outlive the static destructors
struct sigaction former_action;

Mapping mapping_at(uintptr_t address) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    Mapping mapping;
    char device[32], inode[32];
    const int fields = std::sscanf(line.c_str(), "%" SCNxPTR "-%" SCNxPTR " %*s %*s %31s %31s",
                                   &mapping.begin, &mapping.end, device, inode);
    if (fields != 4 || !mapping.holds(address)) continue;
    mapping.file = std::string(device) + " " + inode;
    return mapping;
  }
  return {};
}

// On overlayfs and Btrfs, fstat gives other numbers than a mapping has.
std::string file_as_mapped(int descriptor) {
  void* page = mmap(nullptr, 1, PROT_READ, MAP_SHARED, descriptor, 0);
  if (page == MAP_FAILED) return {};
  const Mapping mapping = mapping_at(uintptr_t(page));
  munmap(page, 1);
  return mapping.file;
}

bool replace_by_zeros(const Mapping& mapping) {
  return mmap(reinterpret_cast<void*>(mapping.begin), mapping.end - mapping.begin, PROT_READ,
              MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED;
}

void on_bus_error(int signal, siginfo_t* info, void*) {
  const int saved_errno = errno;
  if (info->si_code != BUS_ADRERR || !FileWatch::recover(uintptr_t(info->si_addr))) {
    sigaction(signal, &former_action, nullptr);
    raise(signal);
  }
  errno = saved_errno;
}

void install_handler() {
  struct sigaction action = {};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &action, &former_action);
  const auto unlock = [] { watching.unlock(); };
  pthread_atfork([] { watching.lock(); }, unlock, unlock);
}

}  // namespace

FileWatch::FileWatch(const std::vector<int>& descriptors)
    : events_(inotify_init1(IN_NONBLOCK | IN_CLOEXEC)) {
  for (const int descriptor : descriptors) {
    files_.push_back(file_as_mapped(descriptor));
    inotify_add_watch(events_, ("/proc/self/fd/" + std::to_string(descriptor)).c_str(), IN_MODIFY);
  }
  static std::once_flag installed;
  std::call_once(installed, install_handler);
  const std::lock_guard lock(watching);
  watches.push_back(this);
}

FileWatch::~FileWatch() {
  if (events_ >= 0) close(events_);
  const std::lock_guard lock(watching);
  watches.erase(std::find(watches.begin(), watches.end(), this));
}

bool FileWatch::written() {
  inotify_event event;  // with no name, since it is not a folder that is watched
  while (!written_ && read(events_, &event, sizeof event) > 0) written_ = event.mask & IN_MODIFY;
  return written_;
}

bool FileWatch::recover(uintptr_t address) {
  const std::lock_guard lock(watching);
  const Mapping mapping = mapping_at(address);
  if (!mapping.holds(address)) return false;
  bool is_watched = false;
  for (FileWatch* watch : watches) {
    if (!std::count(watch->files_.begin(), watch->files_.end(), mapping.file)) continue;
    watch->unreadable_ = is_watched = true;
    watch->replaced_.push_back(mapping);
  }
  if (is_watched) return replace_by_zeros(mapping);

  // The threads of a step fault together, and all but the first find the zeros.
  for (const FileWatch* watch : watches)
    for (const Mapping& replaced : watch->replaced_)
      if (replaced.holds(address) && mapping.file == "00:00 0") return true;
  return false;
}

}  // namespace tenuto
#else
namespace tenuto {

FileWatch::FileWatch(const std::vector<int>&) {}
FileWatch::~FileWatch() = default;
bool FileWatch::written() { return false; }

}  // namespace tenuto
#endif
