"""Images: the built-in data sets, users' own files and arrays, and generated pen strokes."""

from vae_certificates.data.dataset import Dataset, binarise
from vae_certificates.data.labels import mnist_labels
from vae_certificates.data.loading import DATASETS, built_in_name, fetch, load_dataset
from vae_certificates.data.split import split_indices
from vae_certificates.data.synthetic import strokes

__all__ = [
    "DATASETS",
    "Dataset",
    "binarise",
    "built_in_name",
    "fetch",
    "load_dataset",
    "mnist_labels",
    "split_indices",
    "strokes",
]
