"""Memory that is lent to the outputs of packed layers."""

import pytest
import torch

from maskconv.kernels.buffers import Buffers


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_buffer_is_lent_again_only_when_its_last_view_is_gone(dtype):
    like = torch.empty(2, 32, 64, 64, dtype=dtype, device="meta", memory_format=torch.channels_last)
    allocate = Buffers().allocator(like, lends=True)
    first = allocate()
    assert (first.shape, first.stride(), first.dtype) == (like.shape, like.stride(), dtype)
    address, view = first.data_ptr(), first[1]
    del first
    second = allocate()
    assert second.data_ptr() != address
    del view
    assert allocate().data_ptr() == address
