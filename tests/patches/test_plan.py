"""The plan of a call follows from the model's traits and the call's arguments alone."""

import pytest

from hfaccel.patches.call.plan import LIMITS, Arguments, Loop, Saving, plan_call
from hfaccel.patches.model.traits import ModelTraits

FUSED = ModelTraits("fused", 100)
GENERIC = ModelTraits("generic", 100)
BATCH = Arguments(num_rows=4, pads_finished_rows=True, pad_token_id=0)


@pytest.mark.parametrize("traits", [FUSED, GENERIC])
@pytest.mark.parametrize("arguments", [Arguments(), BATCH, BATCH._replace(do_sample=True)])
def test_a_plain_call_takes_the_free_loop_and_every_saving(traits, arguments):
    assert plan_call(traits, arguments) == (traits.executor, Loop.FREE, {})


@pytest.mark.parametrize(
    ("traits", "changes", "loop", "allowed"),
    [
        (FUSED, {"whole_criterion": "x"}, Loop.IN_STEP, "LEAVE SHARE"),
        (FUSED, {"whole_criterion": "x", "cache_is_kept": True}, Loop.IN_STEP, "SHARE"),
        (FUSED, {"cache_is_kept": True}, Loop.FREE, "WAIT LEAVE DRAFT SHARE"),
        (FUSED, {"has_media": True}, Loop.FREE, "LEAVE DRAFT"),
        (FUSED, {"has_media": True, "media_can_wait": True}, Loop.FREE, "WAIT LEAVE DRAFT SHARE"),
        (FUSED, {"mode": "_beam_search", "is_plain_search": True}, Loop.BEAM, ""),
        (FUSED, {"mode": "_assisted_decoding"}, Loop.STOCK, ""),
        (FUSED._replace(is_split=True), {}, Loop.IN_STEP, "LEAVE"),
        (FUSED._replace(is_split=True), {"do_sample": True}, Loop.IN_STEP, ""),
        (FUSED._replace(has_recurrent_layers=True), {}, Loop.FREE, "WAIT LEAVE DRAFT SHARE"),
        (GENERIC, {"whole_criterion": "x"}, Loop.IN_STEP, "LEAVE"),
        (GENERIC, {"cache_is_kept": True}, Loop.IN_STEP, ""),
        (GENERIC._replace(rows_can_join=False), {}, Loop.FREE, "WAIT LEAVE DRAFT"),
    ],
)
def test_what_a_batch_may_save(traits, changes, loop, allowed):
    plan = plan_call(traits, BATCH._replace(**changes))
    savings = (Saving.WAIT, Saving.LEAVE, Saving.DRAFT, Saving.SHARE)
    assert (plan.loop, " ".join(x.name for x in savings if plan.allows(x))) == (loop, allowed)


def test_the_first_limit_gives_the_reason_and_names_stay_text():
    arguments = BATCH._replace(whole_criterion="your `{0}`", per_step_output="output_scores")
    reasons = plan_call(FUSED, arguments).reasons
    assert reasons[Saving.WAIT].startswith("your `{0}` is shown every row")
    assert reasons[Saving.LEAVE].startswith("`output_scores` has every row")
    assert all(limit.case and limit.reason for limit in LIMITS)
