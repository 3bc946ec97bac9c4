"""Compares patched with stock on one batch, for `hfaccel check`: accuracy, speed and memory."""

import statistics
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import hfaccel
from hfaccel.bench.accuracy import Logits, keeps_its_precision, logits_along
from hfaccel.bench.floor import timed
from hfaccel.cli import CommandError, printable
from hfaccel.cli.progress import Progress

ERROR_RATIO = 1.5  # A few prompts give a noisy estimate of stock's own error.
TIE_IN_ERRORS = 8  # Two logits this many mean errors apart may trade places.
# The most that rounding explains of stock's own error, as a share of the logits' spread.
MAX_STOCK_ERRORS = {
    torch.bfloat16: 0.15,
    torch.float16: 0.05,
    torch.float32: 0.002,
    torch.float64: 0.002,
}
_WITH_LOGITS = {"return_dict_in_generate": True, "output_logits": True}


class Run(NamedTuple):
    rate: float  # Tokens per second.
    peak_bytes: int  # On all cards.


class Comparison(NamedTuple):
    agrees: bool
    speed_up: float  # Of the median times.
    speed_ups: list[float]  # Of each repeat.


def check_stock(model: Any, inputs: dict[str, Tensor], count: int) -> Tensor:
    """Return the unpatched model's tokens, if it is sound enough to be compared with."""
    output = model.generate(**inputs, max_new_tokens=count, **_WITH_LOGITS)
    _check_finite(model, *output.logits)
    return output.sequences


def compare(
    model: Any, inputs: dict[str, Tensor], stock_answers: Tensor, repeats: int, eos: Any
) -> Comparison | None:
    """Print the findings. Returns None if the call falls back, and both sides would be stock.

    The tokens that are compared go on past `eos`, and those that are timed do not.
    """
    count = stock_answers.shape[1]
    hfaccel.patch(model)
    if model.config.is_encoder_decoder:  # Whisper's plain result lacks the decoder's prompt.
        ids = model.generate(**inputs, max_new_tokens=count, return_dict_in_generate=True).sequences
    else:
        ids = model.generate(**inputs, max_new_tokens=count)  # It also compiles.
    report = hfaccel.report(model)
    if report.reason:
        print(printable(f"not compared, because it falls back: {report.reason}"))
        return None
    logits = _logits(model, inputs, ids, count)
    _check_finite(model, logits.stock, logits.exact)
    # Some models rule tokens out with a logit of -inf, which has no error.
    is_possible = (logits.exact > -1e30).flatten(0, 1).all(0)
    possible = logits if is_possible.all() else Logits(*(x[..., is_possible] for x in logits))
    errors = possible.mean_errors()
    spread = float(possible.exact.std())
    _check_reference(model, errors["stock"], spread)
    # Where the exact logits are in the model's own precision, stock's error may be near 0.
    rounding = 4 * torch.finfo(model.dtype).eps if keeps_its_precision(model) else 0
    allowed = max(ERROR_RATIO * errors["stock"], max(rounding, 1e-4) * spread)
    shortfalls = logits.stock.amax(2) - logits.stock.gather(2, ids[:, -count:, None])[..., 0]
    agrees = errors["hfaccel"] <= allowed and bool(shortfalls.max() <= TIE_IN_ERRORS * allowed)
    del logits, possible  # Or they would count towards the peaks.

    same = int((ids[:, -count:] == stock_answers).all(1).sum())
    tokens = shortfalls.numel()
    print("agree" if agrees else "DISAGREE")
    print(
        f"  Agreement    {same} of {len(ids)} answers identical;"
        f" stock would choose {int((shortfalls == 0).sum())} of the {tokens} tokens"
    )
    print(f"  Logit error  {errors['hfaccel']:.2g}; stock's own rounding {errors['stock']:.2g}")
    if report.graph_obstacle:
        print(printable(f"  Slow         no CUDA graphs: {report.graph_obstacle}"))
    # Text that is forced past its end soon repeats itself, which would flatter speculation.
    call = {**inputs, "max_new_tokens": count, "eos_token_id": eos}
    lengths = [_answered(x[:, -count:], eos) for x in (ids, stock_answers)]
    return Comparison(agrees, *_compare_costs(model, call, lengths, repeats))


def _check_reference(model: Any, stock_error: float, spread: float) -> None:
    """hfaccel's error is measured by stock's, so a large one of stock's would excuse anything."""
    is_quantized = getattr(model, "is_quantized", False)  # It may round its activations too.
    limit = MAX_STOCK_ERRORS[torch.bfloat16 if is_quantized else model.dtype]
    if not stock_error <= limit * spread:
        print("cannot be judged")
        advice = "" if model.dtype == torch.float32 else "; try --dtype float32"
        raise CommandError(
            f"no verdict: stock's own logits are {stock_error:.2g} from the reference's, whose"
            f" spread is {spread:.2g}, and that is more than rounding explains{advice}"
        )


def _answered(new_tokens: Tensor, eos: Any) -> int:
    """Count all rows' tokens up to and with each one's first EOS."""
    eos_ids = new_tokens.new_tensor([] if eos is None else eos)
    is_eos = torch.isin(new_tokens, eos_ids).long()
    return int((is_eos.cumsum(1) == is_eos).sum())


def _check_finite(model: Any, *stock_logits: Tensor) -> None:
    if all(logits.amax(-1).isfinite().all() for logits in stock_logits):
        return
    cause = "its weights are finite, so check its config or try --dtype float32"
    for name, weight in model.named_parameters():
        is_plain = type(weight.data) is Tensor and weight.itemsize > 1  # Not quantised.
        if is_plain and not weight.is_meta and not weight.isfinite().all():
            cause = f"the weight {name} is not finite"
            break
    raise CommandError(f"the model gives NaN or infinite logits on stock transformers: {cause}")


def _compare_costs(
    model: Any, call: dict[str, Any], lengths: list[int], repeats: int
) -> tuple[float, list[float]]:
    """Print speed and memory. The two sides take turns, so that other load falls on both."""
    sides = {"hfaccel": hfaccel.patch, "stock": hfaccel.unpatch}
    runs: dict[str, list[Run]] = {side: [] for side in sides}
    progress = Progress(repeats * len(sides))
    for _ in range(repeats):
        for side, tokens in zip(sides, lengths, strict=True):
            with progress.step(f"{side} on a batch of {len(next(iter(call.values())))}"):
                runs[side].append(_measure(sides[side](model), call, tokens))
    rounds = list(zip(*runs.values(), strict=True))
    own, stock = (statistics.median(run.rate for run in side) for side in runs.values())
    speed_ups = [patched.rate / unpatched.rate for patched, unpatched in rounds]
    print(
        f"  Speed        {own:.1f} tokens/s; stock {stock:.1f}: {own / stock:.2f}x"
        f" (median of {repeats}, from {min(speed_ups):.2f} to {max(speed_ups):.2f})"
    )
    own_peak, stock_peak = (run.peak_bytes for run in rounds[-1])
    if own_peak and stock_peak:
        peaks = f"{own_peak / 2**30:.2f} GiB; stock {stock_peak / 2**30:.2f}"
    else:
        peaks = f"{model.get_memory_footprint() / 2**30:.2f} GiB of weights; peaks need a GPU"
    print(f"  Memory       {peaks}")
    return own / stock, speed_ups


def _measure(model: Any, call: dict[str, Any], tokens: int) -> Run:
    cards = {weight.device for weight in model.parameters() if weight.is_cuda}
    if cards:
        model.generate(**call)  # Captures the graphs that unpatch dropped.
    for card in cards:
        torch.cuda.reset_peak_memory_stats(card)
    seconds = timed(lambda: model.generate(**call), model.device)
    return Run(tokens / seconds, sum(map(torch.cuda.max_memory_allocated, cards)))


def _logits(model: Any, inputs: dict[str, Tensor], ids: Tensor, count: int) -> Logits:
    """Compute the logits of the last `count` of `ids`. Leaves the model unpatched."""
    stays_as_it_is = model.dtype == torch.float32 or keeps_its_precision(model)
    is_text = inputs.keys() == {"input_ids", "attention_mask"}
    if stays_as_it_is and is_text and not model.config.is_encoder_decoder:
        return logits_along(model, inputs, ids)
    rows = ids.tolist()
    forcing = {"prefix_allowed_tokens_fn": lambda row, so_far: [rows[row][len(so_far)]]}

    def forced(model: Any) -> Tensor:
        output = model.generate(**inputs, max_new_tokens=count, **forcing, **_WITH_LOGITS)
        return torch.stack(output.logits, 1)

    own, stock = forced(hfaccel.patch(model)), forced(hfaccel.unpatch(model))
    # A generate() too, since only that knows how each model places its images.
    with nullcontext() if stays_as_it_is else _InFP32():
        return Logits(own, stock, forced(model))


class _InFP32(TorchFunctionMode):
    """Upcasts each operation's arguments, so that no more than one weight is copied at a time.

    Hooks on modules would miss the code that casts to another module's dtype, or reads its weight.
    """

    _LOOKUPS = ("__get__", "__getitem__", "size", "dim", "transpose")  # They compute nothing.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in self._LOOKUPS:
            return func(*args, **kwargs or {})
        return func(*map(_upcast, args), **{name: _upcast(x) for name, x in (kwargs or {}).items()})


def _upcast(x: Any) -> Any:
    if x is torch.float16 or x is torch.bfloat16:
        return torch.float32
    if type(x) in (list, tuple):
        return type(x)(map(_upcast, x))
    return x.to(_upcast(x.dtype)) if isinstance(x, Tensor) else x
