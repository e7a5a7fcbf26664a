// A pretend accelerator for torch's PrivateUse1 slot. Its memory is the host's, and each stream is a thread.
// In-place operators, sums, non-blocking copies and sleep() are queued. All else waits for the current stream first.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <torch/library.h>
#include <unistd.h>
#include <atomic>
#include <future>
#include <map>
#include <thread>

namespace {
using Clock = std::chrono::steady_clock;
using Done = std::shared_future<Clock::time_point>;
constexpr auto kType = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kType, 0);

struct Queue {
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::packaged_task<Clock::time_point()>> tasks;
  Done last;
  Queue() {
    std::thread([this] {
      for (;;) {
        std::unique_lock lock(mutex);
        changed.wait(lock, [this] { return !tasks.empty(); });
        auto task = std::move(tasks.front());
        tasks.pop_front();
        lock.unlock();
        task();
      }
    }).detach();
  }
  Done push(std::function<void()> work) {
    std::lock_guard lock(mutex);
    tasks.emplace_back([work = std::move(work)] { work(); return Clock::now(); });
    changed.notify_one();
    return last = tasks.back().get_future().share();
  }
  Done newest() { std::lock_guard lock(mutex); return last; }
};
constexpr int kStreams = 8;
Queue& queue(c10::StreamId id) { static auto* all = new Queue[kStreams]; return all[id]; }
thread_local c10::StreamId current = 0;
c10::Stream stream(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, kDevice, id); }
bool is_done(const Done& done) { return !done.valid() || done.wait_for(std::chrono::seconds(0)) == std::future_status::ready; }
void await(const Done& done) { if (done.valid()) done.get(); }
void drain() { for (int id = 0; id < kStreams; id++) await(queue(id).newest()); }

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Device getDevice() const override { return kDevice; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Stream getStream(c10::Device) const override { return stream(current); }
  c10::Stream getDefaultStream(c10::Device) const override { return stream(0); }
  c10::Stream getNewStream(c10::Device, int) const override { static std::atomic<int> n; return stream(1 + n++ % (kStreams - 1)); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }
  c10::Stream exchangeStream(c10::Stream next) const override { return stream(std::exchange(current, next.id())); }
  bool queryStream(const c10::Stream& s) const override { return is_done(queue(s.id()).newest()); }
  void synchronizeStream(const c10::Stream& s) const override { await(queue(s.id()).newest()); }
  void synchronizeDevice(const c10::DeviceIndex) const override { drain(); }
  void record(void** event, const c10::Stream& s, const c10::DeviceIndex, const c10::EventFlag) const override {
    if (!*event) *event = new Done;
    *static_cast<Done*>(*event) = queue(s.id()).push([] {});
  }
  void block(void* event, const c10::Stream& s) const override {
    if (event) queue(s.id()).push([done = *static_cast<Done*>(event)] { await(done); });
  }
  bool queryEvent(void* event) const override { return !event || is_done(*static_cast<Done*>(event)); }
  void synchronizeEvent(void* event) const override { if (event) await(*static_cast<Done*>(event)); }
  void destroyEvent(void* event, const c10::DeviceIndex) const noexcept override { delete static_cast<Done*>(event); }
  double elapsedTime(void* a, void* b, const c10::DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(static_cast<Done*>(b)->get() - static_cast<Done*>(a)->get()).count();
  }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override { void* at = calloc(size + 1, 1); return {at, at, free, kDevice}; }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
} allocator;

std::atomic<double> copy_bytes_per_s{0};  // 0 is as fast as the host copies
std::mutex pinned_mutex;
std::map<int64_t, int64_t> pinned;  // from each range's start to its end
bool is_pinned(const void* pointer) {
  std::lock_guard lock(pinned_mutex);
  auto next = pinned.upper_bound(reinterpret_cast<int64_t>(pointer));
  return next != pinned.begin() && reinterpret_cast<int64_t>(pointer) < std::prev(next)->second;
}
// Both return a status, as the vendors' calls do. A range that overlaps another is refused.
int64_t pin(int64_t start, int64_t size) {
  std::lock_guard lock(pinned_mutex);
  auto next = pinned.lower_bound(start + size);
  if (next != pinned.begin() && start < std::prev(next)->second) return 1;
  pinned[start] = start + size;
  return 0;
}
int64_t unpin(int64_t start) { std::lock_guard lock(pinned_mutex); return !pinned.erase(start); }

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* pointer) const override { return is_pinned(pointer); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetAllocator(c10::kCPU); }
};
const bool registered = (c10::SetAllocator(kType, &allocator), at::RegisterPrivateUse1HooksInterface(new Hooks), true);

// The same bytes as a CPU tensor. It keeps a device's memory alive, as a caching allocator would.
at::Tensor on_host(const at::Tensor& t) {
  if (!t.defined()) return t;
  auto storage = t.is_cpu() ? c10::Storage() : t.storage();
  return at::from_blob(t.data_ptr(), t.sizes(), t.strides(), [storage](void*) {}, t.options().device(c10::kCPU));
}
at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  // As under CUDA, a source on the host is read at once, and a copy to pageable memory blocks.
  auto source = from.is_cpu() ? from.detach().clone() : on_host(from);
  bool crosses = from.is_cpu() || to.is_cpu();
  std::chrono::duration<double> lasts(crosses && copy_bytes_per_s > 0 ? from.nbytes() / copy_bytes_per_s : 0);
  auto done = queue(current).push([source, target = on_host(to), lasts] {
    auto until = Clock::now() + lasts;
    target.copy_(source);
    std::this_thread::sleep_until(until);
  });
  if (crosses && (!non_blocking || (to.is_cpu() && !is_pinned(to.data_ptr())))) await(done);
  return to;
}
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
at::Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> type, std::optional<at::Layout>,
                 std::optional<at::Device>, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, kKeys, c10::dtype_or_default(type), format);
}
at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> type,
                         std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys, c10::dtype_or_default(type));
}
at::Tensor copy_and_resize(const at::Tensor& from, const at::Tensor& to) {
  if (to.sizes() != from.sizes()) {
    auto fresh = empty(from.sizes(), to.scalar_type(), {}, {}, {}, {});
    to.unsafeGetTensorImpl()->set_storage_keep_dtype(fresh.storage());
    to.unsafeGetTensorImpl()->set_sizes_contiguous(from.sizes());
  }
  return copy_from(from, to, false);
}
void fallback(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  auto arguments = torch::jit::last(*stack, schema.arguments().size()).vec();
  bool is_queued = schema.name().back() == '_' && schema.returns().size() == 1 && arguments[0].isTensor() &&
                   !op.hasTag(at::Tag::inplace_view) && !op.hasTag(at::Tag::nondeterministic_seeded);
  if (!is_queued) {
    await(queue(current).newest());
    return at::native::cpu_fallback(op, stack);
  }
  auto self = arguments[0];
  for (auto& each : arguments)
    if (each.isTensor() && each.toTensor().defined())
      each = each.toTensor().is_cpu() ? each.toTensor().detach().clone() : on_host(each.toTensor());
  queue(current).push([op, arguments]() mutable { op.callBoxed(&arguments); });
  torch::jit::drop(*stack, schema.arguments().size());
  stack->push_back(self);
}
at::Tensor& sum_out(const at::Tensor& self, at::OptionalIntArrayRef dims, bool keeps, std::optional<at::ScalarType> type, at::Tensor& out) {
  queue(current).push([self = on_host(self), dims = dims.value_or(at::IntArrayRef()).vec(), keeps, type, out = on_host(out)] {
    out.copy_(self.sum(dims, keeps, type));
  });
  return out;
}
void pause_stream(double seconds) { queue(current).push([seconds] { usleep(seconds * 1e6); }); }
// Counters in memory that ranks share, at which their streams meet.
void signal_value(int64_t address, int64_t value) {
  queue(current).push([=] {
    reinterpret_cast<std::atomic<int32_t>*>(address)->store(value);
    syscall(SYS_futex, address, FUTEX_WAKE, INT32_MAX, nullptr);
  });
}
void wait_for_value(int64_t address, int64_t value) {
  queue(current).push([=] {
    for (int32_t seen; (seen = reinterpret_cast<std::atomic<int32_t>*>(address)->load()) < value;)
      syscall(SYS_futex, address, FUTEX_WAIT, seen, nullptr);
  });
}
}  // namespace

TORCH_LIBRARY(simdev, m) {
  m.def("sleep", pause_stream);
  m.def("set_copy_speed", [](double bytes_per_s) { copy_bytes_per_s = bytes_per_s; });
  m.def("signal", signal_value);
  m.def("wait_for", wait_for_value);
  m.def("pin", pin);
  m.def("unpin", unpin);
}
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("_copy_from", copy_from);
  m.impl("sum.IntList_out", sum_out);
  m.impl("_copy_from_and_resize", copy_and_resize);
  for (auto name : {"add_.Tensor", "sub_.Tensor", "mul_.Tensor", "div_.Tensor", "lerp_.Scalar", "addcmul_", "addcdiv_"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&fallback>());
}
TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>()); }
