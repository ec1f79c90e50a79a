#include "torch/cast/interception.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <atomic>
#include <format>
#include <mutex>
#include <set>
#include <unordered_map>

#include "core/decision.h"
#include "core/op_table.h"
#include "core/text.h"
#include "torch/cast/casting.h"
#include "torch/cast/region.h"
#include "torch/cast/value_facts.h"
#include "torch/routes/routes.h"

namespace mezzo {
namespace {

using Key = c10::DispatchKey;

std::vector<c10::DispatchKey> keys_to_catch(const OpFacts& facts) {
  if (facts.custom) return {Key::AutocastCPU, Key::AutocastCUDA};
  if (has_chosen_type(facts.values->kind)) return {kRegionKey};
  return {Key::AutocastCPU, Key::AutocastCUDA, kRegionKey};
}

// The autocast key of the device that a call is for, if mezzo serves that device.
std::optional<c10::DispatchKey> key_of_device(c10::DispatchKeySet keys) {
  if (keys.has_backend(c10::BackendComponent::CUDABit)) return Key::AutocastCUDA;
  const c10::BackendComponent backend = keys.highestBackendKey();
  const bool on_cpu =
      backend == c10::BackendComponent::CPUBit || backend == c10::BackendComponent::InvalidBit;
  return on_cpu ? std::optional(Key::AutocastCPU) : std::nullopt;
}

class CastingKernel final : public c10::OperatorKernel {
 public:
  CastingKernel(std::shared_ptr<const OpFacts> facts, const c10::OperatorHandle& op,
                c10::DispatchKey key)
      : facts_(std::move(facts)), key_(key) {
    if (op.hasKernelForDispatchKey(key)) stock_ = op.getComputedKernelForDispatchKey(key);
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const Region* region = region_for_op();
    std::optional<c10::impl::ExcludeDispatchKeyGuard> inside_kernel;
    if (region != nullptr && !facts_->withdrawn) {
      if (const auto key = key_ == kRegionKey ? key_of_device(keys) : key_) {
        Call call(*facts_, op, keys, *key, *stack);
        if (run_by_policy(call, *region)) return;
      }
      inside_kernel.emplace(kRegionKey);
    }
    if (stock_ && !facts_->withdrawn) {
      stock_->callBoxed(op, keys, stack);
    } else {
      op.redispatchBoxed(keys_after(keys, key_), stack);
    }
  }

 private:
  std::shared_ptr<const OpFacts> facts_;
  c10::DispatchKey key_;
  std::optional<c10::SafeKernelFunction> stock_;
};

// Replacing a stock kernel is the point here, so torch's warning about it is dropped.
struct Silence final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

// The dispatcher calls its listeners under its own lock, where nothing can be registered. So the
// listener takes notes, and the next region that is entered acts on them.
class Interceptor {
 public:
  static Interceptor& instance() {
    // Never destroyed: at exit the dispatcher, or Python, may be gone already.
    static Interceptor& interceptor = *new Interceptor;
    return interceptor;
  }

  void catch_up() {
    if (!behind_) return;
    const std::scoped_lock lock(registering_);
    Silence silence;
    const c10::WarningUtils::WarningHandlerGuard guard(&silence);
    for (const c10::OperatorName& name : take_notes()) {
      handles_.erase(name);
      if (const auto op = c10::Dispatcher::singleton().findSchema(name)) intercept(*op);
    }
    const std::scoped_lock notes_lock(noting_);
    behind_ = !notes_.empty();
  }

 private:
  struct Listener final : c10::OpRegistrationListener {
    explicit Listener(Interceptor& owner) : owner(&owner) {}
    void onOperatorRegistered(const c10::OperatorHandle& op) override { owner->note(op); }
    void onOperatorDeregistered(const c10::OperatorHandle& op) override { owner->note(op); }
    Interceptor* owner;
  };

  Interceptor()
      : listening_(c10::Dispatcher::singleton().addRegistrationListener(
            std::make_unique<Listener>(*this))) {
    c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
    if (dispatcher.hasBackendFallbackForDispatchKey(kRegionKey)) return;
    fallthrough_ = dispatcher.registerFallback(kRegionKey, c10::KernelFunction::makeFallthrough(),
                                               "registered by mezzo");
  }

  void note(const c10::OperatorHandle& op) {
    const std::scoped_lock lock(noting_);
    if (const auto old = facts_.extract(op.operator_name())) old.mapped()->withdrawn = true;
    notes_.push_back(op.operator_name());
    behind_ = true;
  }

  std::vector<c10::OperatorName> take_notes() {
    const std::scoped_lock lock(noting_);
    return std::exchange(notes_, {});
  }

  void intercept(const c10::OperatorHandle& op) {
    const std::shared_ptr<OpFacts> facts = facts_about(op);
    if (!facts) return;
    {
      const std::scoped_lock lock(noting_);
      facts_[op.operator_name()] = facts;
    }
    for (const c10::DispatchKey key : keys_to_catch(*facts)) {
      handles_[op.operator_name()].push_back(c10::Dispatcher::singleton().registerImpl(
          op.operator_name(), key,
          c10::KernelFunction::makeFromBoxedFunctor(
              std::make_unique<CastingKernel>(facts, op, key)),
          std::nullopt, nullptr, "registered by mezzo"));
    }
  }

  std::mutex registering_;
  std::unordered_map<c10::OperatorName, std::vector<c10::RegistrationHandleRAII>> handles_;
  std::optional<c10::RegistrationHandleRAII> fallthrough_;

  std::mutex noting_;
  std::vector<c10::OperatorName> notes_;
  std::unordered_map<c10::OperatorName, std::shared_ptr<OpFacts>> facts_;
  std::atomic<bool> behind_ = true;

  c10::RegistrationHandleRAII listening_;  // Last: the listener is called at once.
};

std::set<std::string> custom_ops_in(const PolicyChanges& changes) {
  std::set<std::string> names;
  for (const auto& [op, listing] : changes.lists) names.insert(op);
  for (const auto& [dtype, lists] : changes.format_lists) {
    for (const auto& [op, listing] : lists) names.insert(op);
  }
  for (const Rule& rule : changes.rules) names.insert(rule.ops.begin(), rule.ops.end());
  std::erase_if(names, [](const std::string& op) { return find_op(op) != nullptr || is_glob(op); });
  return names;
}

// A library that is not there at all may simply not be loaded yet.
void check_custom_op(const std::string& op, const std::vector<c10::OperatorName>& registered,
                     std::vector<std::string>& findings) {
  const std::string library = op.substr(0, op.find("::") + 2);
  std::vector<std::string> siblings;
  for (const c10::OperatorName& name : registered) {
    if (name.name == op) return;
    if (name.name.starts_with(library)) siblings.push_back(name.name);
  }
  if (const auto near = closest(op, siblings)) {
    findings.push_back(std::format(
        R"(the policy names "{}", which is not defined; did you mean "{}"?)", op, *near));
  }
}

void check_arguments(const Rule& rule, const std::vector<c10::OperatorName>& registered,
                     std::vector<std::string>& findings) {
  std::set<std::string> arguments;
  for (const c10::OperatorName& name : registered) {
    if (!rule_names_op(rule, canonical_op_name(name.name))) continue;
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op) continue;
    for (const c10::Argument& argument : op->schema().arguments())
      arguments.insert(argument.name());
  }
  for (const auto& [argument, values] : rule.when) {
    if (arguments.contains(argument)) continue;
    // A name that is like none of these may be meant for an ONNX attribute.
    if (const auto near = closest(argument, std::vector(arguments.begin(), arguments.end()))) {
      findings.push_back(std::format(R"({} asks for the argument "{}", which none of its ops has; )"
                                     R"(did you mean "{}"?)",
                                     rule.reason, argument, *near));
    }
  }
}

}  // namespace

void intercept_ops() {
  Interceptor::instance().catch_up();
  watch_overlapping_views();
}

// Python's dispatcher passes on the keys that have had their turn too. It keeps its own, since the
// kernels that torch.compile needs for symbolic sizes and hidden writes are registered there.
c10::DispatchKeySet keys_after(c10::DispatchKeySet keys, c10::DispatchKey key) {
  const c10::DispatchKeySet later(c10::DispatchKeySet::FULL_AFTER, key);
  return keys & later.add(c10::DispatchKey::PythonDispatcher);
}

std::vector<std::string> find_dead_entries(const Policy& policy) {
  const PolicyChanges& changes = *policy.changes();
  const std::set<std::string> custom_ops = custom_ops_in(changes);
  const auto has_when = [](const Rule& rule) { return !rule.when.empty(); };
  if (custom_ops.empty() && std::ranges::none_of(changes.rules, has_when)) return {};
  const std::vector<c10::OperatorName> registered = c10::Dispatcher::singleton().getAllOpNames();
  std::vector<std::string> findings;
  for (const std::string& op : custom_ops) check_custom_op(op, registered, findings);
  for (const Rule& rule : changes.rules) {
    if (has_when(rule)) check_arguments(rule, registered, findings);
  }
  return findings;
}

}  // namespace mezzo
