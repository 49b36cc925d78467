"""Files of models on the Hugging Face Hub."""

import functools
import os
import re

from tcm_ray.errors import MissingError, TcmError
from tcm_ray.io import console


def is_name(text: str) -> bool:
    """Whether this is `owner/model`. A path comes first, and so does a misspelt one below a folder that exists."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text)) and not os.path.exists(text.partition("/")[0])


def download(name: str, file: str) -> str:
    """A local path to the file, which is fetched once. Raises `MissingError` if the model lacks it."""
    from huggingface_hub import errors, hf_hub_download
    from huggingface_hub.utils import tqdm

    bar = type("Bar", (tqdm,), {"__init__": functools.partialmethod(tqdm.__init__, disable=not console.is_live())})
    try:
        return hf_hub_download(name, file, tqdm_class=bar)
    except errors.RemoteEntryNotFoundError as error:
        raise MissingError(f"{name}: has no {file}") from error
    except Exception as error:  # the Hub's errors share no base class
        cause = type(error).__name__
        raise TcmError(f"{name}: is no folder here, and could not be fetched from Hugging Face ({cause})") from error
