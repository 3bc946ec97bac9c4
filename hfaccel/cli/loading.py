"""Loads a model that writes text, or an adapter on its base model, for a command."""

import logging
import os
import re
import sys
import warnings
from collections.abc import Collection
from importlib.util import find_spec
from itertools import filterfalse
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import find_adapter_config_file, has_file

import hfaccel
from hfaccel.cli import CommandError
from hfaccel.cli.diagnosis import CONFIG_FILES, TOKENIZER_FILES, explained
from hfaccel.quantization.damage import check_undamaged

# What checkpoints store besides weights: buffers that models now compute, and scales for FP8 KV.
_NOT_A_WEIGHT = re.compile(
    r"(attn|attention)\.(bias|causal_mask)$|\b(masked_bias|position_ids|inv_freq|(k|v|kv)_scale)$"
)


def load(auto_class: Any, name: str) -> Any:
    """Load a config, a tokenizer or a processor."""
    _check_folder(name)
    files = CONFIG_FILES[:1] + (() if auto_class is transformers.AutoConfig else TOKENIZER_FILES)
    with explained(f"cannot load {name!r}", name, files):
        return auto_class.from_pretrained(name, trust_remote_code=False)


def load_weights(model_class: Any, name: str, must_be_whole: bool = False, **options: Any) -> Any:
    """Load a model, whose weights must have the shapes that its config gives them.

    With `must_be_whole`, it has to get all its weights, and use all of the checkpoint's.
    """
    _check_folder(name)
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    # transformers logs a table of the weights that do not fit, and raises an error that names none.
    logger = logging.getLogger("transformers.modeling_utils")
    held: list[logging.LogRecord] = []

    def hold(record: logging.LogRecord) -> bool:
        held.append(record)
        return False

    logger.addFilter(hold)
    try:
        with explained(f"cannot load {name!r}", name, weights="pytorch_model"):
            model, outcome = model_class.from_pretrained(
                name,
                trust_remote_code=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **options,
            )
    finally:
        logger.removeFilter(hold)
    if mismatched := sorted(outcome["mismatched_keys"]):
        key, stored, wanted = mismatched[0]
        raise CommandError(
            f"cannot load {name!r}: shape mismatch: {key} is {list(stored)} in the checkpoint, but"
            f" config.json makes it {list(wanted)}; {len(mismatched)} weights differ in all"
        )
    with explained(f"cannot load {name!r}"):
        check_undamaged(model)
    if must_be_whole:
        _check_whole(name, model, outcome["missing_keys"], outcome["unexpected_keys"])
    for record in held:
        logger.handle(record)
    return model


def load_model(
    name: str,
    device: torch.device,
    dtype: str | None = None,
    for_images: bool = False,
    for_judging: bool = False,
) -> Any:
    """Load a model that writes text. Most CPUs are slow in half precision, and default to fp32.

    `for_judging`, it has to be whole, and is loaded as a user's script would load it.
    """
    base = base_of(name)
    try:
        config = load(transformers.AutoConfig, base)
    except CommandError as error:
        if base == name:
            raise
        raise CommandError(f"{name!r} is an adapter, and needs its base model: {error}") from error
    adapter = {} if base == name else _adapter_weights(name)
    if for_images and not (_is_vision(config) or _encodes_images(config)):
        raise CommandError(
            f"--image needs a vision model, and {name!r} is a {config.model_type} model"
        )
    if (getattr(config, "quantization_config", None) or {}).get("quant_method") == "mxfp4":
        hfaccel.register_mxfp4()
    is_on_gpu = device.type == "cuda"
    model = load_weights(
        _auto_class(config, adapter, for_images),
        base,
        must_be_whole=for_judging,
        dtype=dtype or ("auto" if is_on_gpu or for_judging else "float32"),
        device_map="auto" if is_on_gpu and for_judging else device,
    )
    return model if base == name else _with_adapter(model, name, adapter, for_judging)


def load_processor(name: str, model: Any, for_images: bool) -> Any:
    """Load the tokenizer, or a vision-language model's processor.

    An adapter's own is preferred, since it may have more tokens or another chat template.
    """
    auto_class = transformers.AutoTokenizer
    files = ["tokenizer_config.json", "tokenizer.json"]
    # Without images the tokenizer will do, except where only the processor knows the chat format.
    if for_images or _is_only_vision(model.config):
        auto_class = transformers.AutoProcessor
        files = ["processor_config.json", "preprocessor_config.json"]
    base = base_of(name)
    with explained(f"cannot load {name!r}"):
        source = name if base == name or any(has_file(name, file) for file in files) else base
    processor = load(auto_class, source)
    if for_images and not hasattr(processor, "image_processor"):
        raise CommandError(f"cannot load {source!r}: it has no image processor")
    return processor


def base_of(name: str) -> str:
    """Return the name of an adapter's base model, or `name` itself if that is a whole model."""
    _check_folder(name)
    with explained(f"cannot load {name!r}", name):
        if Path(name, "config.json").exists() or not find_adapter_config_file(name):
            return name
        if not find_spec("peft"):
            raise ImportError("it is an adapter, which needs `pip install peft`")
        import peft

        if not (base := peft.PeftConfig.from_pretrained(name).base_model_name_or_path):
            raise ValueError("adapter_config.json has no base_model_name_or_path")
        return os.fspath(base)


def _auto_class(config: Any, adapter: Collection[str], for_images: bool) -> Any:
    """Choose the class of the whole checkpoint. Many also load, in part, as a causal model."""
    if config.is_encoder_decoder:
        for auto_class in (
            transformers.AutoModelForSeq2SeqLM,
            transformers.AutoModelForSpeechSeq2Seq,
            transformers.AutoModelForImageTextToText,
        ):
            if type(config) in auto_class._model_mapping:
                return auto_class
    if not _is_vision(config):
        return transformers.AutoModelForCausalLM
    if adapter:  # A text model's weights have other names.
        wants_vision = any(".language_model." in key for key in adapter)
    else:
        vision_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
        wants_vision = vision_class.__name__ in (config.architectures or ())
    if for_images or wants_vision or _is_only_vision(config):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _check_whole(name: str, model: Any, missing: Collection[str], unused: Collection[str]) -> None:
    faults = {
        "are not in the checkpoint, and would be random": sorted(missing),
        "of the checkpoint would be dropped": sorted(filterfalse(_NOT_A_WEIGHT.search, unused)),
    }
    for fault, keys in faults.items():
        if keys:
            raise CommandError(
                f"cannot load all of {name!r} as a {type(model).__name__}:"
                f" {len(keys)} weights {fault}, such as {keys[0]}"
            )


def _is_vision(config: Any) -> bool:
    reads_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return reads_images and not config.is_encoder_decoder


def _encodes_images(config: Any) -> bool:
    return config.model_type in ("vision-encoder-decoder", "pix2struct")


def _is_only_vision(config: Any) -> bool:
    return _is_vision(config) and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def _check_folder(name: str) -> None:
    if os.path.isfile(name):
        raise CommandError(f"cannot load {name!r}: it is a file; name the model's folder")
    if name.startswith(("/", "./", "../")) and not os.path.isdir(name):
        raise CommandError(f"cannot load {name!r}: there is no such folder")


def _adapter_weights(name: str) -> dict[str, torch.Size]:
    """Return the shape of each of an adapter's weights."""
    import peft

    if os.path.isdir(name) and not any(Path(name).glob("adapter_model.*")):
        raise CommandError(f"cannot load {name!r}: it has no adapter_model.safetensors")
    with explained(f"cannot load {name!r}", name, weights="adapter_model"):
        return {key: x.shape for key, x in peft.load_peft_weights(name, device="cpu").items()}


def _with_adapter(model: Any, name: str, shapes: dict[str, torch.Size], must_be_whole: bool) -> Any:
    import peft

    with explained(f"cannot load {name!r}", name), warnings.catch_warnings():
        # Without them the answers would be the base model's.
        warnings.filterwarnings("error", "Found missing adapter keys")
        if must_be_whole:  # They get an error below.
            warnings.filterwarnings("ignore", "Found unexpected adapter keys")
        embedding = model.get_input_embeddings()
        path = next(path for path, module in model.named_modules() if module is embedding)
        for key in (f"{path}.weight", f"{path}.base_layer.weight"):
            if shape := shapes.get(f"base_model.model.{key}"):  # Training may have added tokens.
                model.resize_token_embeddings(shape[0], mean_resizing=False)
        try:
            wrapped = peft.PeftModel.from_pretrained(model, name)
        except UserWarning:
            raise ValueError("its weights do not match its base model's layers") from None
        config = wrapped.active_peft_config
        if must_be_whole and not config.is_prompt_learning:  # Only this says what PEFT left out.
            weights = peft.load_peft_weights(name, "cpu")
            outcome: Any = peft.set_peft_model_state_dict(wrapped, weights)
            _check_whole(name, model, (), outcome.unexpected_keys)
    # Other adapters are inside the model's layers, and need no wrapper.
    changes_inputs = config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None)
    return wrapped if changes_inputs else wrapped.get_base_model()
