"""What the methods share: proposals, moves, optimisers and diagnostics."""
