"""A stand-in for a pool of CUDA graphs. A capture is given what earlier ones freed, so graphs overwrite each other."""

import weakref

import torch
from torch.utils import _pytree as pytree

from domino_triton.scheduler.pool import borrowed


def _storages(tree):
    return [leaf.untyped_storage() for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Memory:
    def __init__(self):
        self.blocks, self.free = {}, []

    def _moved(self, tensor):
        size = tensor.untyped_storage().nbytes()
        fitting = [at for at in self.free if size <= self.blocks[at].nbytes() <= 2 * size]
        if fitting:
            self.free.remove(at := fitting[-1])
        else:
            block = torch.UntypedStorage(size)
            self.blocks[at := block.data_ptr()] = block
        storage = torch._C._construct_storage_from_data_pointer(at, tensor.device, size)
        weakref.finalize(storage, self.free.append, at)
        storage.copy_(tensor.untyped_storage())
        return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def allocate(self, result, given):
        """An op's result, with its new tensors in the pool."""
        old = {storage.data_ptr() for storage in _storages(given)} | {0}
        return pytree.tree_map_only(
            torch.Tensor, lambda t: t if t.untyped_storage().data_ptr() in old else self._moved(t), result
        )

    def addresses(self, tree, outside):
        """What a graph keeps of tensors. Those that are not in the pool are noted in `outside`."""
        outside += [weakref.ref(s) for s in _storages(tree) if s.nbytes() and s.data_ptr() not in self.blocks]
        return pytree.tree_map_only(torch.Tensor, borrowed, tree)
