"""The Hugging Face glue. It is imported only for a model of theirs."""

import transformers
from packaging.version import Version

if Version(transformers.__version__).release < (5, 17):
    raise ImportError(
        f"transformer_kernels needs transformers 5.17 or newer, and this is "
        f'{transformers.__version__}: pip install "transformers>=5.17"'
    )
