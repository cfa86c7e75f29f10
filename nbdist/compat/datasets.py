"""Private names of Hugging Face Datasets. This module does not import that library."""

import sys


def get_dataset_fingerprint(data: object) -> str | None:
    """Returns the fingerprint of a `datasets.Dataset`, and None for any other object."""
    module = sys.modules.get("datasets.arrow_dataset")
    return data._fingerprint if module and isinstance(data, module.Dataset) else None
