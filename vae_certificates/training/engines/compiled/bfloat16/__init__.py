"""The compiled step's kernels for a CPU with the BF16 extension of AVX-512.

One instruction there multiplies 16 pairs of bfloat16 numbers by 16 others, and adds each pair's two
products to a float32 sum. A pair takes the room of one float32, and is called a word here. Its two
numbers are neighbours along the axis that the product sums over. The products are dense, so these
kernels serve tanh as well as ReLU.
"""
