"""Decides how a call runs: which loop drives it, and which savings it may make.

`plan_call` is pure. The report's notes and the manual's table both come from `LIMITS`.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from hfaccel.errors import END_DROPOUT
from hfaccel.patches.model.traits import ModelTraits


class Loop(enum.Enum):
    FREE = enum.auto()
    IN_STEP = enum.auto()
    BEAM = enum.auto()
    STOCK = enum.auto()  # transformers' own, around hfaccel's forward pass.


class Saving(enum.Flag):
    OWN_LOOP = enum.auto()
    FREE_ROWS = enum.auto()  # Rows may be at different steps.
    WAIT = enum.auto()  # A batch that is too large runs in waves.
    LEAVE = enum.auto()  # Finished rows stop running.
    DRAFT = enum.auto()
    SHARE = enum.auto()  # With other threads' calls.
    RUN_AHEAD = enum.auto()


class Arguments(NamedTuple):
    """What a call asks for. A string names the argument or the callback in question."""

    mode: str = "_sample"  # Stock's decoding method.
    num_rows: int = 1
    max_length: int = 0
    do_sample: bool = False
    is_plain_search: bool = False
    is_assistant: bool = False
    has_synced_gpus: bool = False
    shows_layers: bool = False
    may_restart: bool = False
    cache_is_supplied: bool = False
    cache_has_past: bool = False  # Or is the caller's own object, even if empty.
    cache_is_kept: bool = False
    cache_is_static: bool = False
    has_media: bool = False  # Images or embeddings.
    media_can_wait: bool = False  # The towers can run first, and their features be kept.
    whole_input: str | None = None  # One that cannot be split by row.
    has_only_prompts: bool = True  # Left-padded ids, with their positions.
    pads_finished_rows: bool = False
    pad_token_id: int | None = None  # None unless there is exactly one.
    per_step_output: str | None = None
    has_processors: bool = False  # Beyond those that the sampler does itself.
    whole_processor: str | None = None  # One that needs every row.
    merges_rows: bool = False  # A processor does: it gets more rows than the batch has.
    has_criteria: bool = False  # Beyond the length and EOS.
    whole_criterion: str | None = None
    has_streamer: bool = False
    has_user_streamer: bool = False
    has_user_callbacks: bool = False
    path_to_model: str | None = None  # That of the user's callbacks.


class Limit(NamedTuple):
    case: str  # For the manual.
    applies: Callable[[ModelTraits, Arguments], Any]
    forbids: Saving
    reason: str  # With the remedy. Braces take the result of `applies`.
    executor: str | None = None  # If it holds only for one.


_ALL = ~Saving(0)
_IN_STEP = Saving.FREE_ROWS | Saving.WAIT
_OWN_BATCH = _IN_STEP | Saving.SHARE
_STOCKS_BATCH = _OWN_BATCH | Saving.LEAVE | Saving.DRAFT
_EVERY_ROW = "is shown every row at every step"

# The first that applies gives the reason.
LIMITS = (
    Limit(
        "Replaced sampling, stopping or beam code",
        lambda model, call: model.has_own_loop,
        _ALL,
        "transformers' sampling, stopping or beam code has been replaced",
    ),
    Limit(
        "A hook or a wrapper on the model itself; on the generic executor, any hook",
        lambda model, call: model.is_wrapped,
        _ALL,
        f"a hook or a wrapper on the model {_EVERY_ROW}; remove it",
    ),
    Limit(
        "`synced_gpus`",
        lambda model, call: call.has_synced_gpus,
        _ALL,
        "`synced_gpus` keeps the rows of every rank in step",
    ),
    Limit(
        "An EOS id without exactly one `pad_token_id`",
        lambda model, call: call.pads_finished_rows and call.pad_token_id is None,
        _ALL,
        "`pad_token_id` is not one id; set it",
    ),
    Limit(
        "Phi-3 passing its original context length",
        lambda model, call: call.may_restart,
        _ALL,
        "the model may drop its cache and begin again",
        "fused",
    ),
    Limit(
        "Assisted decoding; beam search with processors or criteria of your own",
        lambda model, call: call.mode != "_sample" and not call.is_plain_search,
        _ALL,
        "beams and drafts need all their rows at once",
    ),
    Limit(
        "Other beam searches",
        lambda model, call: call.mode != "_sample",
        _STOCKS_BATCH,
        "beams and drafts need all their rows at once",
    ),
    Limit(
        "`output_hidden_states` or `output_attentions` without beams",
        lambda model, call: call.shows_layers and call.mode == "_sample",
        _ALL,
        "this kind of call runs in stock's own loop",
    ),
    Limit(
        "Generation methods of your own; MusicGen's guidance",
        lambda model, call: model.has_own_steps or call.merges_rows,
        _ALL,
        "this kind of call runs in stock's own loop",
        "generic",
    ),
    Limit(
        "A model that is split over ranks",
        lambda model, call: model.is_split,
        _OWN_BATCH | Saving.DRAFT,
        "the model is split over ranks",
    ),
    Limit(
        "The same with `do_sample=True`, since the ranks' generators may differ",
        lambda model, call: model.is_split and call.do_sample,
        Saving.LEAVE,
        "the model is split over ranks",
    ),
    Limit(
        "A module of your own; a hook on the embedding or the head",
        lambda model, call: model.runs_user_code,
        _STOCKS_BATCH,
        f"a hook or a module of yours {_EVERY_ROW}; remove it",
    ),
    Limit(
        "A layer that quantises or normalises over the batch, as LLM.int8() does",
        lambda model, call: model.mixes_rows,
        _STOCKS_BATCH,
        f"a layer that quantises or normalises over the batch {_EVERY_ROW}",
        "generic",
    ),
    Limit(
        "Active dropout",
        lambda model, call: model.draws_numbers,
        _STOCKS_BATCH,
        f"dropout draws numbers for the whole batch; {END_DROPOUT}",
        "generic",
    ),
    Limit(
        "Dynamic RoPE or longrope",
        lambda model, call: model.rope_depends_on_length,
        _STOCKS_BATCH,
        "this kind of RoPE depends on the batch's longest row",
    ),
    Limit(
        "The model is another's assistant",
        lambda model, call: call.is_assistant,
        _OWN_BATCH | Saving.DRAFT | Saving.RUN_AHEAD,
        "the model is an assistant",
    ),
    Limit(
        "An encoder-decoder",
        lambda model, call: model.has_encoder,
        Saving.WAIT | Saving.SHARE | Saving.DRAFT,
        "the encoder reads the whole batch at once; pass fewer rows",
    ),
    Limit(
        "A returned or supplied cache",
        lambda model, call: call.cache_is_kept,
        _OWN_BATCH | Saving.LEAVE,
        "the cache is kept; leave out `return_dict_in_generate` and `past_key_values`",
        "generic",
    ),
    Limit(
        "A supplied cache",
        lambda model, call: call.cache_has_past,
        _OWN_BATCH,
        "`past_key_values` has to be filled; leave it out",
    ),
    Limit(
        "A returned static cache",
        lambda model, call: call.cache_is_kept and call.cache_is_static,
        _OWN_BATCH,
        "a static cache is returned; leave `cache_implementation` out",
    ),
    Limit(
        "A stopping criterion of your own",
        lambda model, call: call.whole_criterion,
        _IN_STEP,
        f"{{}} {_EVERY_ROW}; leave it out",
    ),
    Limit(
        "A streamer with several rows",
        lambda model, call: call.has_streamer and call.num_rows > 1,
        _IN_STEP,
        "the streamer is given every row at every step; leave it out",
    ),
    Limit(
        "`output_scores`, `output_logits`",
        lambda model, call: call.per_step_output,
        _IN_STEP | Saving.LEAVE,
        "`{}` has every row at every step; leave it out",
    ),
    Limit(
        "A logits processor of your own, or one that is tied to the batch",
        lambda model, call: call.whole_processor,
        _IN_STEP | Saving.LEAVE,
        f"{{}} {_EVERY_ROW}; leave it out",
    ),
    Limit(
        "Stopping criteria without an `eos_token_id`",
        lambda model, call: call.has_criteria and not call.pads_finished_rows,
        _IN_STEP | Saving.LEAVE,
        "without `eos_token_id`, stopped rows go on generating; set one",
    ),
    Limit(
        "A `pad_token_id` outside the vocabulary",
        lambda model, call: not 0 <= (call.pad_token_id or 0) < model.vocab_size,
        _IN_STEP | Saving.LEAVE | Saving.RUN_AHEAD,
        "`pad_token_id` is outside the vocabulary; set another",
    ),
    Limit(
        "Any callback of your own",
        lambda model, call: call.has_user_callbacks,
        _IN_STEP,
        "a callback or a hook of yours may change the model; leave it out",
    ),
    Limit(
        "Any callback of your own",
        lambda model, call: call.has_user_callbacks,
        Saving.DRAFT,
        "a callback of yours may change the cache; leave it out",
        "generic",
    ),
    Limit(
        "A callback that could reach the model",
        lambda model, call: call.path_to_model,
        Saving.LEAVE | Saving.DRAFT,
        "your callback could hook the model, since it uses {}",
    ),
    Limit(
        "A callback that could reach the model; a streamer of your own",
        lambda model, call: call.path_to_model or call.has_user_streamer,
        Saving.RUN_AHEAD,
        "a pass of the model's own cannot be taken back",
        "generic",
    ),
    Limit(
        "Images with hooks or `prefill_chunk_size`; those or `inputs_embeds` with a kept cache",
        lambda model, call: call.has_media and (call.cache_is_kept or not call.media_can_wait),
        Saving.WAIT | Saving.SHARE,
        "these images or `inputs_embeds` cannot be computed again; pass fewer rows",
        "fused",
    ),
    Limit(
        "A `_prefill` of your own",
        lambda model, call: model.has_own_steps,
        Saving.WAIT | Saving.SHARE,
        "the model has a `_prefill` of yours; remove it",
    ),
    Limit(
        "Images, and other inputs that cannot be split by row",
        lambda model, call: call.whole_input,
        Saving.WAIT | Saving.SHARE | Saving.LEAVE,
        "`{}` cannot be split by row; pass fewer rows",
        "generic",
    ),
    Limit(
        "Layers that are not shown to treat each row alone",
        lambda model, call: not model.rows_can_leave and call.num_rows > 1,
        Saving.LEAVE,
        "the model's layers are not known to treat each row alone",
        "generic",
    ),
    Limit(
        "The same; layers that count columns; holes or right padding; autocast",
        lambda model, call: not (model.rows_can_join and call.has_only_prompts),
        Saving.SHARE,
        "the result may depend on the batch's padding or on this thread's settings",
        "generic",
    ),
    Limit(
        "A call that may pass `max_position_embeddings`, without RoPE",
        lambda model, call: call.max_length > model.max_positions,
        Saving.SHARE,
        "the call may run out of positions, and fail the others too; lower `max_new_tokens`",
        "generic",
    ),
    Limit(
        "Recurrent layers; any layers but transformers' own and LoRA",
        lambda model, call: model.has_recurrent_layers or not model.has_known_layers,
        Saving.DRAFT,
        "the layers cannot take back a draft",
        "generic",
    ),
)


class CallPlan(NamedTuple):
    executor: str
    loop: Loop  # For a batch that fits, and that shares no steps.
    reasons: dict[Saving, str]  # Why each saving that is ruled out is.

    def allows(self, saving: Saving) -> bool:
        return saving not in self.reasons


def plan_call(model: ModelTraits, call: Arguments) -> CallPlan:
    reasons: dict[Saving, str] = {}
    for limit in LIMITS:
        if limit.executor in (None, model.executor) and (cause := limit.applies(model, call)):
            reasons = dict.fromkeys(limit.forbids, limit.reason.format(cause)) | reasons
    if in_step := reasons.get(Saving.FREE_ROWS):
        if call.cache_is_kept:  # Only the free loop leaves a cache that can be completed.
            reasons.setdefault(Saving.LEAVE, f"the cache is kept, and {in_step}")
        if call.num_rows > 1:
            reasons.setdefault(Saving.DRAFT, in_step)
        # The generic executor's rows cannot sit a pass out, and images cannot leave a worker.
        if model.executor == "generic" or call.has_media:
            reasons.setdefault(Saving.SHARE, in_step)
    return CallPlan(model.executor, _choose_loop(call, reasons), reasons)


def _choose_loop(call: Arguments, reasons: dict[Saving, str]) -> Loop:
    if Saving.OWN_LOOP in reasons:
        return Loop.STOCK
    if call.mode != "_sample":
        return Loop.BEAM
    if Saving.FREE_ROWS in reasons or (Saving.LEAVE in reasons and call.num_rows > 1):
        return Loop.IN_STEP
    # In step, processors get their ids from the device. But there no row can leave a kept cache.
    frees_kept_rows = call.cache_is_kept and call.pads_finished_rows and call.num_rows > 1
    return Loop.IN_STEP if call.has_processors and not frees_kept_rows else Loop.FREE
