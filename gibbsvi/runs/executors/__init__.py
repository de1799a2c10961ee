"""Where tasks run: on this machine, on Slurm or on Dask."""
