"""The loop of a plain beam search, in place of stock's `_beam_search`.

Stock's launches dozens of tiny operations per step, and the card waits for them. Here the device
only chooses the running beams. The host keeps the finished ones, while the next pass runs.
"""

from typing import Any

import torch

from hfaccel.kernels.runtime import upload
from hfaccel.patches.call.arguments import Call
from hfaccel.patches.call.context import CallContext
from hfaccel.patches.call.fused.context import FusedCall
from hfaccel.patches.call.generic.context import GenericCall
from hfaccel.patches.call.outputs import StepOutputs
from hfaccel.patches.call.stopping import whole_length
from hfaccel.patches.modes.beam_search.beams import Beams
from hfaccel.patches.modes.beam_search.candidates import RunningBeams
from hfaccel.patches.modes.beam_search.passes import BeamPasses, FusedBeams, GenericBeams


def beam_loop(context: CallContext, call: Call) -> Any:
    input_ids = call.input_ids
    config = call.config
    device = input_ids.device
    prompts = input_ids[:: config.num_beams]
    max_steps = whole_length(config.max_length) - input_ids.shape[1]
    graphs = context.state.graphs
    outputs = StepOutputs(call)
    processors = call.called(call.processors)
    passes = _passes(context, call, max_steps)
    keeps_ids = bool(processors) or passes.needs_ids
    running = RunningBeams(call.model, input_ids, call.criteria, config, keeps_ids)
    beams = Beams(len(prompts), max_steps, config, device)

    while True:
        outputs.add_layers(passes.layer_outputs)
        choice = None
        may_replay = passes.is_ahead and not outputs.has_scores
        if may_replay and not processors:
            choice = running.replay(passes.logits, True, graphs)
        if choice is None:
            logits = passes.logits.to(device, torch.float32, copy=outputs.has_scores)
            scores = processors(running.input_ids, logits.log_softmax(-1))  # [rows, vocab_size]
            outputs.add_scores(logits, scores.clone() if outputs.has_scores else scores)
            if may_replay and processors and scores.dtype == torch.float32:
                choice = running.replay(scores, False, graphs)
            choice = choice or running.extend(scores, outputs.scores)
        passes.launch(choice, is_last=running.num_columns >= running.stopping.max_length)
        tokens, rows = beams.advance(choice.read_candidates())
        passes.reorder(rows)
        if not beams.goes_on:
            break
        passes.advance(tokens, running.input_ids)

    count = config.num_return_sequences
    best = beams.best(count, _pad_token_id(config))
    answers, beam_indices, final = (upload(x, device) for x in best)
    sequences = torch.cat([prompts.repeat_interleave(count, 0), answers], 1)
    final_scores = final if config.output_scores else None
    return outputs.result(
        sequences, passes.cache, beam_indices=beam_indices, sequences_scores=final_scores
    )


def _passes(context: CallContext, call: Call, max_steps: int) -> BeamPasses:
    if isinstance(context, FusedCall):
        return FusedBeams(context, call, max_steps)
    assert isinstance(context, GenericCall)
    return GenericBeams(context, call, max_steps)


def _pad_token_id(config: Any) -> int:
    """Return what follows a finished sequence. Stock takes a pad id of 0 for none."""
    if config._eos_token_tensor is None:
        return -1
    return int(config._pad_token_tensor or config._eos_token_tensor[0])
