"""A checkpoint of the user's choice for the demo, from a folder or from Hugging Face."""

from pathlib import Path

from moe_autotune.commands.paths import expanded
from moe_autotune.errors import InputError, describe
from moe_autotune.formats.model_config import Model

_OTHER_COPIES = ["consolidated*", "original/*", "metal/*", "*.gguf", "*.onnx"]
"""Files in which repositories repeat their weights for other programs."""


def folder_of(model: Model) -> Path:
    """Returns the folder that holds the weights. A Hugging Face id is downloaded first."""
    if expanded(model.name).exists():
        return model.config_file.parent.absolute()
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model.name, ignore_patterns=_OTHER_COPIES))
    except Exception as error:  # noqa: BLE001 - the errors of its HTTP library pass through
        raise InputError(f"cannot download {model.name}: {describe(error)}") from None


def verify_has_weights(folder: Path) -> None:
    if not any(path.suffix in (".safetensors", ".bin", ".pt") for path in folder.iterdir()):
        raise InputError(
            f"{folder} holds no weights, and the demo serves a whole checkpoint; "
            "`moe-autotune tune` needs only a config"
        )


def tokens_in(prompt: str, folder: Path) -> int:
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # noqa: BLE001 - each kind of tokenizer fails in its own way
        raise InputError(f"cannot load the tokenizer in {folder}: {describe(error)}") from None
    return len(tokenizer.encode(prompt))
