"""The compiled step's float32 kernels for what the sparse ones lack: tanh, AVX2, noise per weight.

They take the weights a block of rows at a time, so every pass over them is in the order of memory.
A block is drawn, multiplied and, going backward, moved by Adam while it is in the L2 cache.
"""
