"""The names by which GGUF models and voices on the Hub are known."""

import re

from tokenmill.checkpoint.gguf import SPLIT

_TAG = re.compile(r"(?i)(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d\w*|B?F\d\d|(?:MX|NV)FP4\w*))$")
_DRAFTER = re.compile(r"(?i)(?:^|/)(?:mtp/|(?:mtp|dflash|dspark|eagle3)-[^/]*$)")
_MTP_HEAD = re.compile(r"(?i)(?:^|/)(?:mtp/|mtp-)[^/]*\.gguf$")


def tag_of(file: str) -> str:
    """The quantization at the end of a GGUF file's name, a voice's name, or else the name."""
    if file.lower().endswith((".onnx", ".onnx.json")):
        return re.sub(r"(?i)\.onnx(\.json)?$", "", file.rpartition("/")[2])
    match = _TAG.search(SPLIT.sub("", file).removesuffix(".gguf"))
    if match and not is_mmproj(file) and not is_drafter(file):
        return match[1]
    return file


def is_mmproj(file: str) -> bool:
    """Such a file holds a vision tower, and lies beside its models."""
    name = file.lower().rpartition("/")[2]
    return name.endswith(".gguf") and "mmproj" in name


def is_drafter(file: str) -> bool:
    """Such a file is for speculative decoding. It lies beside its models, and its name ends in a type as theirs do."""
    return bool(_DRAFTER.search(file))


def is_mtp_head(file: str) -> bool:
    return bool(_MTP_HEAD.search(file))


def canonical(model: str) -> str:
    """One spelling for a type and for the name of its file."""
    name, colon, tag = model.partition(":")
    if model.startswith("/") or not colon:
        return model
    return f"{name}:{tag_of(tag.lower()).upper()}"
