// Guard mode: lets the commonest views pass, unboxed and untaped, in a call of a model that needs no gradient.
//
// They are half of such a model's ops. A replay can do without them, as the tape notes where a tensor lies in its
// storage when it first meets one that no taped op returned.
#pragma once

#include "tap.h"

namespace opscope {

inline thread_local bool passes_views = false;

template <class View, class Schema = typename View::schema>
struct ViewKernel;

template <class View, class... Rest>
struct ViewKernel<View, at::Tensor(const at::Tensor&, Rest...)> {
  static at::Tensor run(DispatchKeySet keys, const at::Tensor& base, Rest... rest) {
    if (passes_views && !c10::GradMode::is_enabled() && !keys.has(DispatchKey::Python) && has_plain_layout(base)) {
      const c10::impl::ExcludeDispatchKeyGuard inner_ops_pass(kKey);
      return View::redispatch(keys & kBelowKey, base, std::forward<Rest>(rest)...);
    }
    static const auto handle = c10::Dispatcher::singleton().findSchemaOrThrow(View::name, View::overload_name);
    static const auto boxed = c10::BoxedKernel::makeFromFunction<&fallback>();
    return c10::impl::BoxedKernelWrapper<typename View::schema>::call(boxed, handle, keys, base,
                                                                      std::forward<Rest>(rest)...);
  }

  // A layout does not say that its elements are conjugated or negated.
  static bool has_plain_layout(const at::Tensor& base) { return is_plain(base) && !base.is_conj() && !base.is_neg(); }
};

template <class... Views>
void register_view_kernels() {
  auto add = [](const char* name, const char* overload, c10::KernelFunction kernel) {
    new c10::RegistrationHandleRAII(c10::Dispatcher::singleton().registerImpl({name, overload}, kKey, std::move(kernel),
                                                                              std::nullopt, nullptr, "opscope"));
  };
  (add(Views::name, Views::overload_name,
       c10::KernelFunction::makeFromUnboxedFunction(TORCH_FN(ViewKernel<Views>::run))),
   ...);
}

inline void register_views() {
  using namespace at::_ops;
  register_view_kernels<view, _unsafe_view, _reshape_alias, t, transpose_int, permute, slice_Tensor, select_int,
                        unsqueeze, expand>();
}

}  // namespace opscope
