"""The built-in data sets that come from files: where to get them and how to recognise them.

A download is checked by the checksum of its bytes. A local copy may have been unpacked or packed
again, so it is recognised by the digest of its decoded pixels instead.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    """One data set.

    Attributes:
        folders: Where its files may lie below the data folder. Downloads go to the first.
        files: Each one's name under the mirrors, and its checksum as "algorithm:hex". Those with
            the training images come first, and the one with the test images last.
        digest: `Dataset.digest` of the real data. Without one, the files' checksums decide.
    """

    description: str
    folders: tuple[str, ...]
    mirrors: tuple[str, ...]
    files: dict[str, str]
    digest: str | None
    notices: tuple[str, ...] = ()


_OTHER_WRITERS = (
    "MNIST's test images have other writers than its training images. A certificate concerns the "
    "training images' distribution, so a very tight one can fall slightly below the test loss."
)
_ONE_POOL = (
    "Omniglot's drawings are not independent. With a uniformly random split, a certificate "
    "concerns the mean over this pool of drawings, not over new alphabets."
)
_STAND_IN = (
    "omniglot-rebuilt is a stand-in made from the original drawings, not the file of Burda et al. "
    "that the paper uses. Its split and resizing filter are inferred."
)

CATALOGUE = {
    "binarized-mnist": Entry(
        "MNIST in the static binarisation of Larochelle and Murray: 60,000 + 10,000 images",
        ("binarized_mnist", "binarized-mnist"),
        (
            "https://www.cs.toronto.edu/~larocheh/public/datasets/binarized_mnist/",
            "http://www.cs.toronto.edu/~larocheh/public/datasets/binarized_mnist/",
            # A third party's copy, which like the others is used only if its checksums match.
            "https://github.com/mingzhang-yin/ARM-gradient/raw/"
            "bac893cfcec486bbd00b755b12cf8402053b0e84/",
        ),
        {
            "binarized_mnist_train.amat": (
                "sha256:ad693b29f94c14277b095f5238ddefbbdaaae0939789dd2f4f0205278cee3e4d"
            ),
            "binarized_mnist_valid.amat": (
                "sha256:1de3d397c40fe8eeb33dafd4099a1f665ec01e96d9be234aaeeac8a34930e2e2"
            ),
            "binarized_mnist_test.amat": (
                "sha256:e6687bfea3f820c174f33b7865140b2a2dd2930ef786f35d45795fc193b5ab2c"
            ),
        },
        "a151eda63d0f591351dc7d9d47a5f3882afc974cebb8e262bc95761ee64681b9",
        (_OTHER_WRITERS,),
    ),
    "mnist": Entry(
        "MNIST's grey digits: 60,000 + 10,000 images",
        ("mnist", "MNIST/raw", "MNIST"),
        (
            "https://ossci-datasets.s3.amazonaws.com/mnist/",
            "https://storage.googleapis.com/cvdf-datasets/mnist/",
        ),
        {
            "train-images-idx3-ubyte.gz": (
                "sha256:440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"
            ),
            "t10k-images-idx3-ubyte.gz": (
                "sha256:8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"
            ),
        },
        "5e759d347fd3b13b525a68c4a0cd7948ae75f1199bec61c4d176ce2024521e1a",
        (_OTHER_WRITERS,),
    ),
    "fashion-mnist": Entry(
        "Fashion-MNIST's grey clothes: 60,000 + 10,000 images",
        ("fashion_mnist", "fashion-mnist", "FashionMNIST/raw", "FashionMNIST"),
        ("http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",),
        {
            "train-images-idx3-ubyte.gz": "md5:8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "t10k-images-idx3-ubyte.gz": "md5:bef4ecab320f06d8554ea6380940ec79",
        },
        "6312365a99ac3fb326b0753759254688d2967ec9d44f99401b5d6e683899d9e7",
    ),
    "omniglot": Entry(
        "Omniglot in the 28x28 grey version of Burda et al.: 24,345 + 8,070 images",
        ("omniglot", "OMNIGLOT"),
        (
            "https://github.com/yburda/iwae/raw/"
            "78a6075484bd7dd6f47a4bb9880d2295bc7a5220/datasets/OMNIGLOT/",
        ),
        {"chardata.mat": "git-blob:016a3536ffe5e1d38e42563a18d7a78bfaf643ec"},
        None,
        (_ONE_POOL,),
    ),
    "omniglot-rebuilt": Entry(
        "A stand-in for omniglot, made from the original drawings: 24,345 + 8,070 images",
        ("omniglot", "omniglot-py"),
        ("https://github.com/brendenlake/omniglot/raw/master/python/",),
        {
            "images_background.zip": (
                "sha256:ad41ab679c8b5d90b271ef46be6987cc81211774a695c29dcc5367b2b26ee640"
            ),
            "images_evaluation.zip": (
                "sha256:1f61a8f3366785b057fc117d9228e78a16e3d976c8953b2a10fcc74cf0609cee"
            ),
        },
        "b19247dfbe373159c28ff51d3491bdc00a97ee1c1a6924712f97f2ae7093e118",
        (_STAND_IN, _ONE_POOL),
    ),
}
