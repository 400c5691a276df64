// Runs an op of the card on its CPU kernel, under CUDA's rules about devices and waiting.
#pragma once

#include <set>

#include "graph.h"

namespace card {

// Their results are needed on the host, or have a size that depends on values.
inline const std::set<std::string> kWaitingOps = {
    "aten::_local_scalar_dense", "aten::_unique2", "aten::bincount",           "aten::equal",
    "aten::masked_select",       "aten::nonzero",  "aten::unique_consecutive", "aten::unique_dim"};

// The device that an op runs on. It throws where CUDA would, and notes where CUDA would wait.
inline DeviceIndex admit(const std::string& name, const Stack& arguments) {
  const bool is_copy = name == "aten::copy_", is_aten = name.starts_with("aten::");
  const bool is_indexing = name == "aten::index" || name == "aten::_index_put_impl_";
  std::optional<DeviceIndex> device;
  bool is_mixed = false, meets_host = false, has_mask = false;
  for (const auto& value : arguments) {
    if (value.isDevice() && value.toDevice().is_cuda()) device = index_of(value.toDevice());
    for (const Tensor& x : tensors_in(value)) {
      has_mask |= value.isList() && x.scalar_type() == c10::kBool;
      // Only torch's own kernels take a scalar from the host as a number.
      meets_host |= !x.is_cuda() && (x.dim() || is_copy || !is_aten);
      if (!x.is_cuda()) continue;
      is_mixed |= device && *device != x.get_device();
      device = device.value_or(x.get_device());
    }
  }
  const DeviceIndex index = device.value_or(current_device);
  TORCH_CHECK(is_copy || !(is_mixed || (meets_host && !is_indexing)),
              "Expected all tensors to be on the same device, in ", name);
  if (is_copy && meets_host && arguments[0].toTensor().numel()) {
    const bool blocks = !arguments[2].toBool() || captures.on(index);
    if (blocks) wait_for(index, arguments[0].toTensor().is_cuda() ? "copy in" : "copy out");
  } else if (kWaitingOps.contains(name) || (is_indexing && meets_host) ||
             (has_mask && name == "aten::index")) {
    wait_for(index, name);
  }
  if (name == "aten::native_layer_norm") {  // the CPU's takes float32 weights on 16-bit rows
    for (const Tensor& x : tensors_in(arguments)) {
      const auto dtype = arguments[0].toTensor().scalar_type();
      TORCH_CHECK(x.scalar_type() == dtype, "expected scalar type ", dtype, " in ", name);
    }
  }
  return index;
}

// A tensor that broadcasts is read once.
inline int64_t bytes_of(const Tensor& x) { return std::min(x.nbytes(), x.storage().nbytes()); }

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

inline void run_on_host(const c10::OperatorHandle& op, Stack* stack) {
  const Busy busy;
  const c10::FunctionSchema& schema = op.schema();
  const auto first = stack->end() - schema.arguments().size();
  const Stack given(first, stack->end());
  stack->erase(first, stack->end());
  const DeviceIndex device = admit(schema.name(), given);
  Graph* graph = captures.on(device);

  // A tensor that is given twice must arrive as one, since kernels compare them.
  std::vector<std::pair<Tensor, Tensor>> pairs;
  Stack values;
  int64_t bytes = 0;
  for (size_t i = 0; i < given.size(); ++i) {
    const auto to_host = [&](const Tensor& x) {
      if (!x.is_cuda()) {  // a graph keeps the number that a scalar held
        return graph && !x.unsafeGetTensorImpl()->is_wrapped_number() ? x.clone() : x;
      }
      if (graph) graph->use(x, is_written(schema.arguments()[i]), schema.name());
      for (const auto& [known, host] : pairs) {
        if (known.is_same(x)) return host;
      }
      bytes += bytes_of(x);
      return pairs.emplace_back(x, on_host(x)).second;
    };
    values.push_back(given[i].isDevice() ? Device(c10::kCPU) : with_tensors(given[i], to_host));
  }
  const Stack arguments = graph ? values : Stack();
  {
    const c10::impl::ExcludeDispatchKeyGuard uncast(c10::autocast_dispatch_keyset);
    const c10::AutoGradMode unrecorded(false);
    run_cpu_kernel(op, &values);
  }
  for (const auto& [x, host] : pairs) follow(x, host);
  if (graph) graph->add(op, arguments, tensors_in(values));

  const auto to_card = [&](const Tensor& x) {
    for (const auto& [known, host] : pairs) {
      if (x.is_same(host)) return known;
      if (x.is_alias_of(host)) return laid_out_like(x, known.storage(), c10::DispatchKey::CUDA);
    }
    bytes += bytes_of(x);
    return on_card(x, device);
  };
  for (size_t i = 0; i < values.size(); ++i) {
    // A copy to the host returns the host's own tensor.
    const bool stays = is_written(schema.returns()[i]) && schema.name() == "aten::copy_";
    stack->push_back(stays ? given[0] : with_tensors(values[i], to_card));
  }
  if (journal.is_open && !kWaitingOps.contains(schema.name())) {
    const bool leaves =
        schema.name() == "aten::copy_" && pairs.size() == 1 && !given[0].is(given[1]);
    journal.add(leaves ? "transfer" : "op", schema.name(), device, bytes, graph);
  }
}

}  // namespace card
