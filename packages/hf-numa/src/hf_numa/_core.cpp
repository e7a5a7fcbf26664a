// The NUMA system calls, made directly so that a wheel needs no libnuma. Failures raise OSError.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstdint>
#include <cstring>
#include <map>
#include <utility>
#include <vector>

namespace py = pybind11;

namespace {

constexpr int kMaxNodes = 1024;  // MAX_NUMNODES in the largest kernel configuration
constexpr int kWordBits = sizeof(unsigned long) * CHAR_BIT;
constexpr unsigned long kMaskBits = kMaxNodes + 1;  // the kernel drops the last bit it is told of
constexpr size_t kBatchPages = 4096;
using NodeMask = std::array<unsigned long, kMaxNodes / kWordBits>;

const size_t kPageBytes = static_cast<size_t>(sysconf(_SC_PAGESIZE));

// Runs `call` without the GIL, since moving gigabytes takes seconds.
template <typename Call>
void checked(Call call) {
  int error = 0;
  {
    py::gil_scoped_release unlocked;
    if (call() < 0) error = errno;
  }
  if (error != 0) {
    errno = error;
    PyErr_SetFromErrno(PyExc_OSError);
    throw py::error_already_set();
  }
}

NodeMask mask_of(const std::vector<int>& nodes) {
  NodeMask mask{};
  for (int node : nodes) {
    if (node < 0 || node >= kMaxNodes) throw py::value_error("a node id must be from 0 to 1023");
    mask[node / kWordBits] |= 1UL << (node % kWordBits);
  }
  return mask;
}

// A contiguous buffer, held for as long as this lives, and the whole pages that cover it.
class Pages {
 public:
  explicit Pages(const py::buffer& buffer) {
    if (PyObject_GetBuffer(buffer.ptr(), &view_, PyBUF_ANY_CONTIGUOUS) != 0) throw py::error_already_set();
  }
  ~Pages() { PyBuffer_Release(&view_); }
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;

  const char* data() const { return static_cast<const char*>(view_.buf); }
  size_t bytes() const { return static_cast<size_t>(view_.len); }
  size_t count() const { return bytes() == 0 ? 0 : (offset() + bytes() + kPageBytes - 1) / kPageBytes; }
  void* page(size_t index) const {
    return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(data()) - offset() + index * kPageBytes);
  }

  // The kernel moves and reports only pages that this process has mapped, so read one byte of
  // each page that another process brought in. Untouched pages stay unallocated.
  void map_resident() const {
    std::vector<unsigned char> resident(count());
    checked([&] {
      if (resident.empty()) return 0;
      if (mincore(page(0), resident.size() * kPageBytes, resident.data()) < 0) return -1;
      const volatile char* bytes = data();
      for (size_t index = 0; index < resident.size(); ++index) {
        if (resident[index] & 1) static_cast<void>(bytes[index == 0 ? 0 : index * kPageBytes - offset()]);
      }
      return 0;
    });
  }

 private:
  size_t offset() const { return reinterpret_cast<uintptr_t>(data()) % kPageBytes; }
  Py_buffer view_{};
};

void set_policy(int mode, const std::vector<int>& nodes) {
  const NodeMask mask = mask_of(nodes);
  checked([&] { return syscall(SYS_set_mempolicy, mode, mask.data(), kMaskBits); });
}

std::pair<int, std::vector<int>> get_policy() {
  int mode = 0;
  NodeMask mask{};
  checked([&] { return syscall(SYS_get_mempolicy, &mode, mask.data(), kMaskBits, nullptr, 0UL); });
  std::vector<int> nodes;
  for (int node = 0; node < kMaxNodes; ++node) {
    if (mask[node / kWordBits] >> (node % kWordBits) & 1) nodes.push_back(node);
  }
  return {mode, nodes};
}

void bind_buffer(const py::buffer& buffer, int mode, const std::vector<int>& nodes) {
  const NodeMask mask = mask_of(nodes);
  const Pages pages(buffer);
  if (pages.count() == 0) return;
  pages.map_resident();
  checked([&] {
    return syscall(SYS_mbind, pages.page(0), pages.count() * kPageBytes, mode, mask.data(), kMaskBits,
                   MPOL_MF_MOVE);
  });
}

std::map<int, size_t> count_pages(const py::buffer& buffer) {
  const Pages pages(buffer);
  pages.map_resident();
  std::map<int, size_t> counts;
  std::vector<void*> addresses(kBatchPages);
  std::vector<int> nodes(kBatchPages);
  for (size_t first = 0; first < pages.count(); first += kBatchPages) {
    const size_t batch = std::min(kBatchPages, pages.count() - first);
    for (size_t i = 0; i < batch; ++i) addresses[i] = pages.page(first + i);
    // Without target nodes, move_pages only reports. A page with no memory yet gets a negative errno.
    checked([&] { return syscall(SYS_move_pages, 0, batch, addresses.data(), nullptr, nodes.data(), 0); });
    for (size_t i = 0; i < batch; ++i) {
      if (nodes[i] >= 0) ++counts[nodes[i]];
    }
  }
  return counts;
}

unsigned current_node() {
  unsigned node = 0;
  checked([&] { return syscall(SYS_getcpu, nullptr, &node, nullptr); });
  return node;
}

// Reads every whole cache line of the buffer, for the bandwidth test. Returning the sum of its
// words keeps the compiler from dropping the loads.
uint64_t sum_words(const py::buffer& buffer) {
  const Pages pages(buffer);
  py::gil_scoped_release unlocked;
  using Lanes = uint64_t __attribute__((vector_size(16)));
  Lanes sum{};
  for (size_t at = 0; at + 64 <= pages.bytes(); at += 64) {
    Lanes line[4];
    std::memcpy(line, pages.data() + at, sizeof line);
    sum += (line[0] + line[1]) + (line[2] + line[3]);
  }
  return sum[0] + sum[1];
}

}  // namespace

PYBIND11_MODULE(_core, module) {
  module.attr("MPOL_PREFERRED") = static_cast<int>(MPOL_PREFERRED);
  module.attr("MPOL_BIND") = static_cast<int>(MPOL_BIND);
  module.attr("MPOL_INTERLEAVE") = static_cast<int>(MPOL_INTERLEAVE);
  module.def("set_policy", set_policy);
  module.def("get_policy", get_policy);
  module.def("bind_buffer", bind_buffer);
  module.def("count_pages", count_pages);
  module.def("current_node", current_node);
  module.def("sum_words", sum_words);
}
