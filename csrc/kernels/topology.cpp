#include "kernels/topology.h"

#include <algorithm>
#include <bitset>
#include <utility>

#ifdef __linux__
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace tenuto {
namespace {

#ifdef __linux__
// Returns the processors that the thread had, or none if nothing has changed.
std::vector<int> move_to(const std::vector<int>& cpus) {
  cpu_set_t former, wanted;
  CPU_ZERO(&wanted);
  for (int cpu : cpus) CPU_SET(cpu, &wanted);
  if (sched_getaffinity(0, sizeof former, &former) || sched_setaffinity(0, sizeof wanted, &wanted))
    return {};
  std::vector<int> had;
  for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
    if (CPU_ISSET(cpu, &former)) had.push_back(cpu);
  return had;
}

// libc has no wrapper for mbind, and libnuma is seldom installed.
void prefer(int number, std::byte* memory, size_t bytes) {
  constexpr int kPreferred = 1;  // MPOL_PREFERRED: a full node spills over to the others
  std::bitset<1024> mask;
  if (size_t(number) >= mask.size()) return;
  mask[number] = true;
  const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t begin = (uintptr_t(memory) + page - 1) / page * page;
  const uintptr_t end = (uintptr_t(memory) + bytes) / page * page;
  if (begin < end) syscall(SYS_mbind, begin, end - begin, kPreferred, &mask, mask.size(), 0);
}
#else
std::vector<int> move_to(const std::vector<int>&) { return {}; }
void prefer(int, std::byte*, size_t) {}
#endif

}  // namespace

Topology::Topology(std::vector<Node> nodes) {
  nodes.erase(std::remove_if(nodes.begin(), nodes.end(), [](Node& n) { return n.cpus.empty(); }),
              nodes.end());
  if (nodes.size() > 1) nodes_ = std::move(nodes);
  for (const Node& node : nodes_) cpus_before_.push_back(cpus_before_.back() + node.cpus.size());
}

Range Topology::part(int node, int64_t count, int64_t unit) const {
  if (nodes_.empty()) return {0, count};
  const int64_t units = (count + unit - 1) / unit, cpus = cpus_before_.back();
  const auto start = [&](int of) {
    return std::min(count, (units * cpus_before_[of] + cpus / 2) / cpus * unit);
  };
  return {start(node), start(node + 1)};
}

int Topology::owner(int64_t thing, int64_t count, int64_t unit) const {
  int node = 0;
  while (node + 1 < size() && part(node, count, unit).end <= thing) node++;
  return node;
}

void Topology::place(int node, std::byte* memory, size_t bytes) const {
  if (!nodes_.empty()) prefer(nodes_[node].number, memory, bytes);
}

Topology::Visit::Visit(const Topology& topology, int node) {
  if (!topology.nodes_.empty()) former_cpus_ = move_to(topology.nodes_[node].cpus);
}

Topology::Visit::~Visit() {
  if (!former_cpus_.empty()) move_to(former_cpus_);
}

}  // namespace tenuto
