// tenuto._native. Its documentation is in _native.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "breaks.h"
#include "bridge/accelerator.h"
#include "bridge/buffers.h"
#include "file_watch.h"
#include "sampling.h"
#include "vocabulary.h"

namespace nb = nanobind;
using namespace tenuto;

namespace {

using LogitsArray = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

Logits logits_of(const LogitsArray& array) { return {array.data(), int32_t(array.size())}; }

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const KernelSet* kernels : usable_kernel_sets()) names.emplace_back(kernels->name);
  return names;
}

const KernelSet& kernel_set_named(const std::string& name) {
  for (const KernelSet* kernels : usable_kernel_sets())
    if (kernels->name == name) return *kernels;
  throw nb::value_error(("this processor cannot run the kernels " + name).c_str());
}

std::vector<int32_t> tuned_types(const Accelerator& self) {
  std::vector<int32_t> types;
  for (int i = 0; i < self.kernels.format_count; i++)
    types.push_back(int32_t(self.kernels.formats[i].type));
  return types;
}

void cut_output(Accelerator& self, const nb::bytes& blocks, int64_t block_tokens) {
  std::vector<Range>& runs = self.shortlist;
  runs.clear();
  for (int64_t i = 0, count = blocks.size(); i < count; i++) {
    if (!blocks.c_str()[i]) continue;
    if (runs.empty() || runs.back().end < i * block_tokens) runs.push_back({i * block_tokens, 0});
    runs.back().end = (i + 1) * block_tokens;
  }
}

using Nodes = std::map<int, std::vector<int>>;

Topology topology_of(const Nodes& nodes) {
  std::vector<Topology::Node> listed;
  for (const auto& [number, cpus] : nodes) listed.push_back({number, cpus});
  return Topology(listed);
}

}  // namespace

NB_MODULE(_native, module) {
  nb::set_leak_warnings(false);  // a model may well live until the process ends

  module.def("instruction_sets", instruction_sets);
  module.def("attach", attach);
  module.def("packed_buffer_type", [] { return uintptr_t(packed_buffer_type()); });
  module.def("borrowed_buffer_type", [] { return uintptr_t(borrowed_buffer_type()); });
  module.def("abi_facts", ggml::abi_facts);

  nb::class_<Trail>(module, "Trail")
      .def(nb::init<>())
      .def("clear", &Trail::clear)
      .def("replay", [](Trail& self, Accelerator& accelerator, nb::bytearray state, int64_t tokens,
                        int32_t position) {
        const auto data = static_cast<std::byte*>(state.data());
        const size_t size = state.size();
        const nb::gil_scoped_release others_run;
        self.replay(accelerator, data, size, tokens, position);
      });

  nb::class_<Accelerator>(module, "Accelerator")
      .def(
          "__init__",
          [](Accelerator* self, const std::string& name, bool mapped, const Nodes& nodes) {
            new (self) Accelerator(kernel_set_named(name), mapped, topology_of(nodes));
          },
          nb::arg("instruction_set"), nb::arg("mapped") = false, nb::arg("nodes") = Nodes{})
      .def("__enter__", &Accelerator::enter)
      .def("__exit__", [](Accelerator& self, nb::args) { self.leave(); })
      .def_prop_ro("instruction_set", [](const Accelerator& self) { return self.kernels.name; })
      .def_prop_ro("tuned_types", tuned_types)
      .def_prop_ro("scratch_bytes", [](const Accelerator& self) { return self.scratch.bytes(); })
      .def("cut_output", cut_output)
      .def_rw("trail", &Accelerator::trail, nb::for_setter(nb::arg().none()))
      .def_ro("declined", &Accelerator::declined)
      .def_ro("misread", &Accelerator::misread);

  nb::class_<Breaks>(module, "Breaks")
      .def(nb::init<>())
      .def("begin", &Breaks::begin)
      .def("end", &Breaks::end)
      .def_ro("attentions", &Breaks::attentions)
      .def_prop_ro("callback", [](const Breaks&) { return uintptr_t(&Breaks::on_node); })
      .def_prop_ro("address", [](const Breaks& self) { return uintptr_t(&self); });

  nb::class_<FileWatch>(module, "FileWatch")
      .def(nb::init<const std::vector<int>&>())
      .def_prop_ro("written", &FileWatch::written)
      .def_prop_ro("unreadable", &FileWatch::unreadable);

  module.def("tokens_with", tokens_with);
  module.def("skip_strings", [](const nb::bytes& data, uint64_t count) {
    return skip_strings({data.c_str(), data.size()}, count);
  });

  module.def("likeliest", [](const LogitsArray& logits, int32_t count) {
    return likeliest(logits_of(logits), count);
  });
  module.def("sample", [](const LogitsArray& logits, float temperature, int32_t top_k, float top_p,
                          float min_p, uint64_t seed, uint64_t position) {
    return sample(logits_of(logits), {temperature, top_k, top_p, min_p}, seed, position);
  });
}
