"""Device memory as CPU tensors. Like a kernel's pointers, these do not keep the memory alive."""

import torch

from tests.softcard.regions import extent

CPU = torch.device("cpu")


def view_of_bytes(address, size, dtype):
    storage = torch._C._construct_storage_from_data_pointer(address, CPU, size)
    return torch.empty(0, dtype=dtype, device=CPU).set_(storage)


def view_of(tensor):
    size = extent(tensor)
    if not size:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    storage = torch._C._construct_storage_from_data_pointer(tensor.data_ptr(), CPU, size)
    view = torch.empty(0, dtype=tensor.dtype, device=CPU).set_(
        storage, 0, tensor.shape, tensor.stride()
    )
    if tensor.is_conj():
        torch._C._set_conj(view, True)
    if tensor.is_neg():
        torch._C._set_neg(view, True)
    return view


class BelowTorch:
    """Hides the card's own arithmetic from autograd, autocast and the program's modes."""

    def __enter__(self):
        self.guards = (
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
            torch._C._DisableAutocast(),
            torch._C._AutoDispatchBelowADInplaceOrView(),
        )
        for guard in self.guards:
            guard.__enter__()

    def __exit__(self, *error):
        for guard in reversed(self.guards):
            guard.__exit__(*error)
