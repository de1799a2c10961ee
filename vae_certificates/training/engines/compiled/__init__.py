"""The fast step of one model on one CPU core, with its passes over the weights in machine code.

PyTorch spends half of such a step moving the weights, their gradient and Adam's moments between
the caches, and most of the rest multiplying by zeros: blank pixels and inactive units. The sparse
kernels here skip the zeros, and hand each row's gradient to Adam while it is still in registers.
Those in `dense` skip only blank pixels. Those in `bfloat16` skip nothing, but multiply faster.
"""
