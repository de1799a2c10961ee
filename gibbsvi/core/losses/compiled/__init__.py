"""A loss of one row, fused into one loop over the data.

Torch makes a pass through memory for every operation of a loss, and a sweep spends its time in
those passes. Here the loss is run once on symbols (`tracing`, `operations`), which gives its
formula (`terms`), and LLVM turns the formula and its gradient into vector code (`kernels`). That
takes hundredths of a second, where torch.compile takes many seconds and needs a C compiler.

The code is used only after it has matched torch on the problem's own data, extreme rows included,
and torch evaluates again any point where it is not finite (`blocks`). Any loss that cannot be
followed is evaluated by torch, and the fit says why.
"""
