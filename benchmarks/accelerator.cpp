// Makes a CPU build of PyTorch believe in one more device type, named by the macro GPU (CUDA or XPU).
// Autograd asks for a device's streams even when its tensors are fake, and aborts if nothing answers.

#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/XPUHooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>

#define PASTE(a, b, c) a##b##c
#define NAME(a, b, c) PASTE(a, b, c)
#define HOOKS NAME(, GPU, Hooks)  // PyTorch looks the class up by this name

namespace at {

static c10::impl::DeviceGuardImplRegistrar streams(DeviceType::GPU, new c10::impl::FakeGuardImpl<DeviceType::GPU>);

struct HOOKS : NAME(, GPU, HooksInterface) {
  HOOKS(...) {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return false; }
};

NAME(REGISTER_, GPU, _HOOKS)(HOOKS);

}  // namespace at
