#include "shardwise/dtensor/dispatch.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <unordered_set>
#include <utility>

#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "shardwise/dtensor/execute.h"
#include "shardwise/dtensor/plain_operands.h"

namespace shardwise::dtensor {
namespace {

using c10::DispatchKey;

thread_local bool is_past_modes = false;

bool holds_dtensor(const c10::IValue& value) {
  if (value.isTensor()) return impl_of(value.toTensor()) != nullptr;
  return value.isList() && std::ranges::any_of(value.toListRef(), holds_dtensor);
}

class Kernel final : public c10::OperatorKernel {
 public:
  explicit Kernel(const c10::OperatorHandle& op)
      : previous_(op.getComputedKernelForDispatchKey(DispatchKey::Python)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    const auto arguments = std::span(*stack).last(op.schema().arguments().size());
    if (std::ranges::none_of(arguments, holds_dtensor) ||
        (!std::exchange(is_past_modes, false) &&
         c10::impl::TorchDispatchModeTLS::stack_len() > 0)) {
      previous_.callBoxed(op, keys, stack);
      return;
    }
    std::call_once(studied_, [&] { study(op); });
    if (is_composite_) {
      op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack);
      return;
    }
    TORCH_CHECK_TYPE(!is_collective_, name_of(op),
                     " takes plain tensors, got a DTensor; pass its "
                     "to_local(), or call redistribute()");

    Call call(op, *stack);
    admit_plain_operands(call);
    const at::AutoDispatchBelowADInplaceOrView untracked;
    if (treatment_.decomposition && treatment_.decomposition(call)) return;
    const auto plan = plan_for(call, treatment_);
    if (plan->is_fallback && !call.self().is_meta() && !has_warned_.exchange(true)) {
      TORCH_WARN("shardwise has no sharding rule for this call of ", name_of(op),
                 ", so it gathers the inputs and runs it whole. The result is right, but slow.");
    }
    execute(call, *plan);
  }

 private:
  // Put off until an op is first used, to keep taking over thousands of them quick.
  void study(const c10::OperatorHandle& op) {
    // Autograd usually decomposes these before they get here, but not in inference mode.
    is_composite_ = op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
                    !op.hasKernelForDispatchKey(DispatchKey::CPU);
    is_collective_ =
        op.operator_name().getNamespace().value_or("").find("c10d") != std::string_view::npos;
    if (!is_composite_) treatment_ = treatment_of(op);
  }

  c10::SafeKernelFunction previous_;
  std::once_flag studied_;
  Treatment treatment_;
  bool is_composite_ = false;
  bool is_collective_ = false;
  std::atomic<bool> has_warned_ = false;
};

// `a.data = b` asks this op first. A plain tensor has no room for a DTensor's contents, whereas a
// DTensor can take anything, even from another device; so Module.to_empty keeps its parameters.
void can_assign_data(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                     torch::jit::Stack* stack) {
  const auto arguments = std::span(*stack).last(2);
  if (std::ranges::none_of(arguments, holds_dtensor)) {
    op.redispatchBoxed(keys.remove(DispatchKey::PythonTLSSnapshot), stack);
    return;
  }
  const bool is_plain = !arguments[1].toTensor().unsafeGetTensorImpl()->is_python_dispatch();
  const bool can_assign = holds_dtensor(arguments[0]) && (is_plain || holds_dtensor(arguments[1]));
  torch::jit::drop(*stack, 2);
  torch::jit::push(*stack, can_assign);
}

// A registration lasts as long as its handle, and these last as long as the process.
void register_for_good(const c10::OperatorName& name, DispatchKey key, c10::KernelFunction kernel) {
  static auto& handles = *new std::vector<c10::RegistrationHandleRAII>;
  handles.push_back(c10::Dispatcher::singleton().registerImpl(
      name, key, std::move(kernel), std::nullopt, nullptr, "registered by shardwise"));
}

}  // namespace

void intercept(const c10::OperatorName& name) {
  static std::mutex mutex;
  static auto& taken = *new std::unordered_set<c10::OperatorName>;
  const std::scoped_lock lock(mutex);
  const auto op = c10::Dispatcher::singleton().findSchema(name);
  if (!op || !taken.insert(name).second) return;
  register_for_good(name, DispatchKey::Python,
                    c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(*op)));
}

void intercept_aten() {
  static std::once_flag once;
  std::call_once(once, [] {
    register_for_good({"aten::_has_compatible_shallow_copy_type", ""},
                      DispatchKey::PythonTLSSnapshot,
                      c10::KernelFunction::makeFromBoxedFunction<can_assign_data>());
    for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
      if (name.getNamespace() == "aten") intercept(name);
    }
  });
}

PastDispatchModes::PastDispatchModes() { is_past_modes = true; }

PastDispatchModes::~PastDispatchModes() { is_past_modes = false; }

}  // namespace shardwise::dtensor
