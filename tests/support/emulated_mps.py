"""A second device that computes on the CPU, and refuses or spoils what MPS is known to.

Its tensors are ordinary ones, whose storage is CPU memory under another device's name. Installing it changes the
whole process for good, so the tests that use it run in a process of their own.
"""

import functools
import sys

import torch
from torch import Tensor
from torch.utils import backend_registration

from odeadjoint.auditing.kernels import lacks_kernel

NAME = "emulated_mps"
WIDE = (torch.float64, torch.complex128)

aten = torch.ops.aten
CPU = torch.device("cpu")
ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
MAY_MIX = (aten.copy_.default, aten.index.Tensor, aten._index_put_impl_.default)
VIEWS = ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")
# Without a kernel of its own for these, a new device would get a stub or an endless recursion.
COMPOSITES = ("copy_", "convolution", "convolution_backward")
DROP_NAN = (aten.max.default, aten.amax.default, aten.max.dim)
NORMS = (aten.linalg_vector_norm.default, aten.linalg_vector_norm.out)
NEED_CONTIGUOUS = (aten.where.self, aten.addcdiv_.default)
INEXACT = (aten.lerp.Scalar, aten.lerp.Tensor)
QUADRATIC = (aten.index_copy_.default, aten.index_copy.default, aten.index_copy.out)  # indices times elements

libraries = []


class Module(backend_registration._DummyBackendModule):
    """What `torch.mps` is to MPS. Random numbers come from the CPU's generator."""

    def recommended_max_memory(self):
        return 2**33

    def current_allocated_memory(self):
        return 0

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


def installed():
    return bool(libraries)


def install():
    backend_registration._setup_privateuseone_for_python_backend(NAME, Module())
    torch.set_flush_denormal(True)
    everything, particular = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(kernel, "PrivateUse1")
    for name in VIEWS:
        operator = getattr(aten, name).default
        particular.impl(operator, functools.partial(operator.redispatch, ON_CPU), "PrivateUse1")
    for name in COMPOSITES:
        operator = getattr(aten, name).default
        particular.impl(operator, functools.partial(kernel, operator), "PrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    particular.impl("linear", linear_under_autocast, "AutocastPrivateUse1")
    # Printing converts to float64 on every device but the real one.
    formatter = torch._tensor_str._Formatter
    torch._tensor_str._Formatter = lambda tensor: formatter(tensor.cpu())
    libraries.extend([everything, particular])


def linear_under_autocast(*tensors):
    dtype = torch.get_autocast_dtype(NAME)
    with torch.autocast(NAME, enabled=False):
        return aten.linear(*(x if x is None else x.to(dtype) for x in tensors))


def kernel(operator, *args, **kwargs):
    aliases = {}
    if operator is aten._efficientzerotensor.default:  # a tangent with no memory to point at
        operator = aten.zeros.default

    def to_host(x):
        if isinstance(x, Tensor):
            alias = x if x.is_cpu else host_alias(x)
            aliases[id(alias)] = x, alias
            return alias
        if type(x) in (list, tuple):
            return [to_host(item) for item in x]
        return CPU if isinstance(x, torch.device) else x

    def to_device(x):
        if not isinstance(x, Tensor):
            return type(x)(map(to_device, x)) if type(x) in (list, tuple) else x
        if id(x) not in aliases:
            return relabel(x, torch._C._acc.create_empty_tensor((0,), x.dtype))
        original = aliases[id(x)][0]
        moved = (original.data_ptr(), original.shape, original.stride()) != (x.data_ptr(), x.shape, x.stride())
        return relabel(x, original) if moved else original

    host_args, host_kwargs = to_host(args), {name: to_host(x) for name, x in kwargs.items()}
    check(operator, [original for original, _ in aliases.values()])
    spoil(operator, host_args)
    if operator is aten.remainder.Tensor_out:  # whose binding refuses the number that the dispatcher hands us
        host_args[1] = torch.as_tensor(host_args[1])
    return to_device(operator(*host_args, **host_kwargs))


def spoil(operator, args):
    """Change `args` so that the CPU gives the wrong result that MPS would."""
    if operator in DROP_NAN and args[0].is_floating_point():
        args[0] = args[0].masked_fill(args[0].isnan(), -torch.inf)
    if operator in NORMS and args[1:2] == [torch.inf]:
        args[0] = args[0].masked_fill(args[0].isnan(), 0)
    if operator.overloadpacket is aten.nextafter:
        args[1] = args[1].where(args[0] != 0, 0)


def check(operator, tensors):
    if lacks_kernel(operator, "mps", any(x.is_complex() for x in tensors)):
        raise NotImplementedError(f"{operator} has no kernel on MPS")
    if operator in NORMS and tensors[0].is_complex():
        raise RuntimeError("MPS has no norm of complex tensors in PyTorch 2.11")
    if operator is aten.copy_.default and tensors[0].dtype in WIDE:
        raise TypeError("MPS cannot convert to float64 while it copies to the CPU")
    for x in tensors if operator not in MAY_MIX else ():
        if x.is_cpu and x.ndim:
            raise RuntimeError(f"{operator} mixes tensors on the CPU and on MPS")
        if x.is_cpu and x.storage_offset():
            raise RuntimeError(f"MPS would misread the view of a CPU tensor that is passed to {operator}")
    # These work as a rule, so only our own use of them is refused.
    is_strided = operator in NEED_CONTIGUOUS and not all(x.is_contiguous() for x in tensors)
    risky = is_strided or operator in INEXACT or operator in QUADRATIC
    if risky and caller().startswith("odeadjoint."):
        raise RuntimeError(f"MPS has had faults in such a call of {operator}")


def caller():
    frame = sys._getframe()
    while frame and frame.f_globals is globals():
        frame = frame.f_back
    return frame.f_globals["__name__"] if frame else ""


def relabel(host, tensor):
    """Point `tensor`, on the device, at the memory of `host`."""
    if host.dtype in WIDE:
        raise TypeError(f"MPS does not support {host.dtype}")
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, memory.nbytes())
    storage.host = memory
    layout = host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset.redispatch(ON_CPU, tensor, storage, *layout)
    return tensor


def host_alias(tensor):
    memory = getattr(tensor.untyped_storage(), "host", None)
    if memory is None:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    alias = torch.empty(0, dtype=tensor.dtype, device=CPU)
    alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias
