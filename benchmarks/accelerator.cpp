// Makes PyTorch believe that its one accelerator is of the type that the macro GPU names (CUDA or XPU).
// Autograd asks for a device's streams even when its tensors are fake. In a CPU build nothing answers, and it aborts.
// In a GPU build the driver answers that there is no such device, and it raises.

#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/XPUHooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>

namespace at {

template <class Interface, DeviceType type>
struct FakeHooks : Interface {
  FakeHooks(...) {}
  bool isBuilt() const override { return type == DeviceType::GPU; }
  bool hasPrimaryContext(DeviceIndex) const override { return false; }
};

using FakeCudaHooks = FakeHooks<CUDAHooksInterface, DeviceType::CUDA>;
using FakeXpuHooks = FakeHooks<XPUHooksInterface, DeviceType::XPU>;

// PyTorch looks hooks up once, by these names. With the higher priority, a GPU build does not replace them by its own.
C10_REGISTER_CLASS_WITH_PRIORITY(CUDAHooksRegistry, CUDAHooks, c10::REGISTRY_PREFERRED, FakeCudaHooks)
C10_REGISTER_CLASS_WITH_PRIORITY(XPUHooksRegistry, XPUHooks, c10::REGISTRY_PREFERRED, FakeXpuHooks)

}  // namespace at

// The guard that is registered last is used, so this is called once PyTorch has loaded its own.
extern "C" void use_fake_streams() {
  c10::impl::registerDeviceGuard(c10::DeviceType::GPU, new c10::impl::FakeGuardImpl<c10::DeviceType::GPU>);
}
