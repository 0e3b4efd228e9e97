#include "shardwise/dtensor/random.h"

#include <cmath>
#include <limits>
#include <numbers>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Dispatch.h>
#include <ATen/ExpandUtils.h>

#include "shardwise/dtensor/rules/rules.h"

namespace shardwise::dtensor::rules {
namespace {

using Kind = kernels::Distribution::Kind;

OptionalGenerator generator_of(const Call& call) {
  return call.argument("generator").toOptional<at::Generator>();
}

// The binary digits that `dtype` holds exactly.
int digits_of(at::ScalarType dtype) {
  return AT_DISPATCH_ALL_TYPES_AND3(at::kHalf, at::kBFloat16, at::kBool, dtype, "a random fill",
                                    [] { return std::numeric_limits<scalar_t>::digits; });
}

// Has ATen check the arguments, on a plain tensor, and leaves the generator as it was.
void check_arguments(const Call& call) {
  torch::jit::Stack stack(call.arguments().begin(), call.arguments().end());
  stack.front() = at::empty({1}, call.self().scalar_type());
  stack.back() = at::detail::createCPUGenerator();
  call.op().callBoxed(stack);
}

// The op's arguments after `self` are the distribution's parameters.
Decomposition fill_from(Kind kind) {
  return [kind](Call& call) {
    check_arguments(call);
    const at::Tensor& self = call.self();
    const auto parameters = call.arguments().subspan(1);
    kernels::Distribution distribution{kind, parameters[0].toDouble()};
    if (parameters[1].isDouble()) distribution.b = parameters[1].toDouble();
    const at::Tensor real = self.is_complex() ? at::view_as_real(self) : self;
    if (kind == Kind::kNormal && self.is_complex()) distribution.b /= std::numbers::sqrt2;
    if (kind == Kind::kUniform) distribution.digits = digits_of(real.scalar_type());
    fill_random(real, distribution, generator_of(call));
    call.finish({self});
    return true;
  };
}

bool fill_integers(Call& call) {
  check_arguments(call);
  const at::Tensor& self = call.self();
  const std::int64_t low = call.argument("from").toOptional<std::int64_t>().value_or(0);
  const auto high = call.argument("to").toOptional<std::int64_t>();
  const std::uint64_t limit =
      (std::uint64_t{1} << static_cast<unsigned>(digits_of(self.scalar_type()))) +
      (self.is_floating_point() ? 1 : 0);
  fill_random(self, low, (high ? static_cast<std::uint64_t>(*high) : limit) - low,
              generator_of(call));
  call.finish({self});
  return true;
}

// A new tensor like `self`, by the call's options.
at::Tensor empty_as_asked(const Call& call) {
  return at::empty_like(call.self(), call.argument("dtype").toOptional<at::ScalarType>(),
                        std::nullopt, call.argument("device").toOptional<at::Device>(),
                        std::nullopt,
                        call.argument("memory_format").toOptional<at::MemoryFormat>());
}

bool rand_like(Call& call) {
  call.finish({empty_as_asked(call).uniform_(0, 1, generator_of(call))});
  return true;
}

bool randn_like(Call& call) {
  call.finish({empty_as_asked(call).normal_(0, 1, generator_of(call))});
  return true;
}

bool randint_like(Call& call) {
  const c10::IValue& high = call.argument("high");
  if (!high.isInt()) return false;
  const std::int64_t low = call.argument("low").toOptional<std::int64_t>().value_or(0);
  call.finish({empty_as_asked(call).random_(low, high.toInt(), generator_of(call))});
  return true;
}

// An uninitialised DTensor of the operands' common shape, split like one of them if it can be.
at::Tensor room_for(const Call& call, at::ScalarType dtype) {
  Shape shape;
  for (const Operand& operand : call.operands())
    shape = at::infer_size(shape, operand.tensor.sizes());
  const auto model = std::ranges::find_if(call.operands(), &Operand::contents);
  return model->tensor.new_empty(shape, model->tensor.options().dtype(dtype));
}

bool bernoulli(Call& call) {
  const at::Tensor& self = call.self();
  const c10::IValue& given = call.argument("p");
  const at::Tensor result = call.operands().front().is_written ? self : at::empty_like(self);
  if (given.isDouble()) {
    result.bernoulli_(given.toDouble(), generator_of(call));
  } else {
    const at::Tensor chances = given.isNone() ? self : given.toTensor();
    TORCH_CHECK(chances.ge(0).logical_and(chances.le(1)).all().item<bool>(),
                "bernoulli takes probabilities from 0 to 1");
    result.copy_(room_for(call, at::kFloat).uniform_(0, 1, generator_of(call)).lt(chances));
  }
  call.finish({result});
  return true;
}

bool normal(Call& call) {
  const c10::IValue& mean = call.argument("mean");
  const c10::IValue& deviation = call.argument("std");
  TORCH_CHECK(deviation.isDouble() ? deviation.toDouble() >= 0
                                   : deviation.toTensor().ge(0).all().item<bool>(),
              "normal takes no negative std");
  at::Tensor result = room_for(call, call.self().scalar_type()).normal_(0, 1, generator_of(call));
  result =
      deviation.isDouble() ? result.mul(deviation.toDouble()) : result.mul(deviation.toTensor());
  call.finish({mean.isDouble() ? result.add(mean.toDouble()) : result.add(mean.toTensor())});
  return true;
}

bool dropout(Call& call) {
  const at::Tensor& input = call.self();
  const bool is_training = call.argument("train").toOptional<bool>().value_or(true);
  const double kept = is_training ? 1 - call.argument("p").toDouble() : 1;
  const at::Tensor mask = at::empty_like(input, at::kBool).bernoulli_(kept);
  call.finish({input.mul(mask).mul(kept == 0 ? 0 : 1 / kept), mask});
  return true;
}

}  // namespace

void add_random_rules(Table& table) {
  table.decompose({"uniform_"}, fill_from(Kind::kUniform));
  table.decompose({"normal_"}, fill_from(Kind::kNormal));
  table.decompose({"log_normal_"}, fill_from(Kind::kLogNormal));
  table.decompose({"cauchy_"}, fill_from(Kind::kCauchy));
  table.decompose({"exponential_"}, fill_from(Kind::kExponential));
  table.decompose({"geometric_"}, fill_from(Kind::kGeometric));
  table.decompose({"bernoulli_.float"}, fill_from(Kind::kBernoulli));
  table.decompose({"random_"}, fill_integers);
  table.decompose({"rand_like"}, rand_like);
  table.decompose({"randn_like"}, randn_like);
  table.decompose({"randint_like"}, randint_like);
  table.decompose({"bernoulli", "bernoulli_.Tensor"}, bernoulli);
  table.decompose({"normal"}, normal);
  table.decompose({"native_dropout"}, dropout);
}

}  // namespace shardwise::dtensor::rules
