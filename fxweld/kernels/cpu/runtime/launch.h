// The table of the ops that a plan can launch. Each library adds its own as it is loaded.
#pragma once

#include <torch/csrc/stable/library.h>

#include <cstring>

#include "runtime/arguments.h"

namespace fxweld {

struct Launch {
  const char* name;  // as a profiler shows it
  std::function<void()> (*bind)(Arguments&);
};

FXWELD_EXPORT void add_launch(Launch);
Launch find_launch(std::string_view name);

template <auto kFunction>
void register_launch(torch::stable::detail::StableLibrary& library, const char* name) {
  add_launch({name, bind<kFunction>});
  library.impl(name + std::strlen("fxweld::"), boxed<kFunction>);
}

}  // namespace fxweld
