// Reads an op's arguments in the order of its schema, from the dispatcher's stack or from the
// program of a sequence. ops/sequence.py has a program's format.
#pragma once

#include <bit>
#include <charconv>
#include <string_view>
#include <tuple>

#include "runtime/operands.h"

namespace fxweld {

class Arguments {
 public:
  explicit Arguments(const StableIValue* stack) : stack(stack) {}
  Arguments(std::string_view program, const std::vector<Tensor>& tensors)
      : text(program), tensors(&tensors) {}

  // A type with a constructor from Arguments stands for several of them.
  template <typename T>
  C10_NOINLINE T next() {
    if constexpr (requires { typename T::IsGroup; }) {
      return T(*this);
    } else if (stack) {
      return torch::stable::detail::to<T>(*stack++);
    } else {
      T value;
      parse(value);
      return value;
    }
  }

  template <typename T>
  std::optional<T> maybe(bool is_optional) {
    return is_optional ? next<std::optional<T>>() : next<T>();
  }

  bool finished() const { return text.empty(); }

  std::string_view word() {
    const size_t end = text.find(' ');
    require(end != text.npos, "program", "is cut short");
    const std::string_view found = text.substr(0, end);
    text.remove_prefix(end + 1);
    return found;
  }

 private:
  const StableIValue* stack = nullptr;
  std::string_view text;
  const std::vector<Tensor>* tensors = nullptr;

  static int64_t take_number(std::string_view& digits) {
    int64_t value;
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value);
    require(error == std::errc(), "program", "lacks a number");
    digits.remove_prefix(end - digits.begin());
    return value;
  }

  void parse(int64_t& value) {
    std::string_view rest = word();
    const auto after = [&](char mark) {
      require(rest.starts_with(mark), "program", "lacks a number");
      rest.remove_prefix(1);
      return take_number(rest);
    };
    for (value = take_number(rest); !rest.empty();) {
      const uint64_t index = after('*'), axis = after('.');
      require(index < tensors->size() && axis < uint64_t((*tensors)[index].dim()), "program",
              "names a size that it was not given");
      require(!__builtin_mul_overflow(value, (*tensors)[index].size(axis), &value), "program",
              "has a number that is too large");
    }
  }
  void parse(bool& value) { value = next<int64_t>(); }
  void parse(double& value) { value = std::bit_cast<double>(next<int64_t>()); }
  void parse(std::string& value) { value = word(); }

  template <typename T>
  void parse(std::optional<T>& value) {
    if (text.starts_with("- ")) return text.remove_prefix(2);
    value = next<T>();
  }

  template <typename T>
  void parse(std::vector<T>& values) {
    for (int64_t count = next<int64_t>(); count > 0; --count) values.push_back(next<T>());
  }
};

// Tensor's default constructor allocates.
template <>
inline Tensor Arguments::next<Tensor>() {
  if (stack) return torch::stable::detail::to<Tensor>(*stack++);
  const uint64_t index = next<int64_t>();
  require(index < tensors->size(), "program", "names a tensor that it was not given");
  return (*tensors)[index];
}

// Reads the function's arguments now, and returns a call of it with them.
template <typename... Parameters>
std::function<void()> bind_with(void (*function)(Parameters...), Arguments& in) {
  // Braces evaluate from left to right.
  using Values = std::tuple<std::decay_t<Parameters>...>;
  const std::shared_ptr<Values> values(new Values{in.next<std::decay_t<Parameters>>()...});
  return [=] { std::apply(function, *values); };
}

template <auto kFunction>
std::function<void()> bind(Arguments& in) {
  return bind_with(kFunction, in);
}

template <auto kFunction>
void boxed(StableIValue* stack, uint64_t, uint64_t) {
  Arguments in(stack);
  bind<kFunction>(in)();
}

}  // namespace fxweld
