"""`hfaccel check`."""

import copy
import itertools
import re
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers

from hfaccel.bench.floor import Ceilings
from hfaccel.cli import comparison, loading, main, sameness
from hfaccel.cli.prompts import read_prompts
from hfaccel.engine.sampler import Sampler
from hfaccel.executors.fused import decoder
from hfaccel.executors.fused.executor import FusedExecutor
from hfaccel.patches.call.generic.batch import DenseBatch
from tests.cli.test_bad_input import error_line, with_fields
from tests.helpers.cards import has_fast_dot
from tests.helpers.models import ON_GPU
from tests.helpers.pairs import TOLERANCE, WITH_LOGITS, build_model, prompts
from tests.helpers.processes import ROOT
from tests.helpers.tiny_models import image_prompts, text_model, text_prompts, vision_model

SHORT = ["--max-new-tokens", "6", "--repeats", "1"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_check_prints_every_finding(folder, dtype, capsys):
    assert main(["check", folder, "--dtype", dtype, *SHORT]) == 0
    output = capsys.readouterr().out
    assert "hfaccel: accelerated" in output and "Remedy" not in output and "Safe" in output
    for heading in ("Agreement", "Logit error", "stock's own rounding", "Speed", "Memory"):
        assert output.count(heading) == 2
    assert output.count("stock's speed") == 2
    assert dtype != "float32" or "4 of 4 answers identical" in output


@pytest.mark.parametrize("depends_on_the_batch", [False, True])
def test_check_counts_the_rows_that_keep_their_bits(depends_on_the_batch, capsys, monkeypatch):
    compute_logits = FusedExecutor.compute_logits

    def coarse(self, hidden_states):
        """On a CPU, only rounding makes rows equal. One case adds a trace of the batch."""
        logits = compute_logits(self, hidden_states)
        return logits.round() + depends_on_the_batch * 1e-3 * hidden_states[..., 0].numel()

    monkeypatch.setattr(FusedExecutor, "compute_logits", coarse)
    monkeypatch.setattr(sameness, "_why_not_promised", lambda model: None)
    sameness.print_sameness(build_model(), prompts(3, 7), 4)
    lines = capsys.readouterr().out.splitlines()[2:]
    assert [line.split()[0] for line in lines] == ["0" if depends_on_the_batch else "2"] * 3


def test_check_says_whether_the_same_bits_hold(folder, capsys):
    assert main(["check", folder, "--dtype", "bfloat16", *SHORT]) == 0
    output = capsys.readouterr().out
    if ON_GPU and has_fast_dot():
        assert output.count("  4 of 4 ") >= 3 and "4 of 4 with speculation" in output
    else:
        assert "Same bits: not promised" in output


def test_check_shows_each_timing_on_stderr(folder, capsys):
    capsys.readouterr()
    assert main(["check", folder, *SHORT]) == 0
    output, errors = capsys.readouterr()
    assert "] timing" not in output and errors.splitlines() == [
        f"[{number}/2] timing {side} on a batch of {rows}"
        for rows in (1, 4)
        for number, side in enumerate(["hfaccel", "stock"], 1)
    ]


@pytest.mark.parametrize("fault", ["logits", "nan", "choice"])
def test_check_fails_on_disagreement(folder, fault, capsys, monkeypatch):
    if fault == "choice":
        sample = Sampler.sample
        monkeypatch.setattr(
            Sampler, "sample", lambda self, x, *y: sample(self, x._replace(values=-x.values), *y)
        )
    else:
        factor = 1.01 if fault == "logits" else float("nan")
        compute = FusedExecutor.compute_logits
        monkeypatch.setattr(FusedExecutor, "compute_logits", lambda *args: compute(*args) * factor)
    assert main(["check", folder, *SHORT]) == 1
    output, errors = capsys.readouterr()
    assert "DISAGREE" in output and "Safe" not in output and "disagree" in errors


@pytest.mark.parametrize("kind", ["llama", "mixtral", "jamba", "gemma3", "smolvlm"])
def test_errors_are_measured_from_the_same_weights_in_fp32(kind):
    if kind in ("gemma3", "smolvlm"):
        model, inputs = vision_model(kind), image_prompts(kind, 30, 25)
        inputs["pixel_values"] = inputs["pixel_values"].bfloat16()
    else:
        model, inputs = text_model(kind), text_prompts(9, 5)
    model.bfloat16().generation_config = transformers.GenerationConfig(pad_token_id=0)
    inputs_in_fp32 = {name: x.float() if x.is_floating_point() else x for name, x in inputs.items()}
    wide = copy.deepcopy(model).float()
    expected = wide.generate(**inputs_in_fp32, max_new_tokens=3, **WITH_LOGITS)
    exact = comparison._logits(model, inputs, expected.sequences, 3).exact
    torch.testing.assert_close(exact, torch.stack(expected.logits, 1), **TOLERANCE)
    assert model.dtype == torch.bfloat16


def test_check_compares_nothing_for_a_model_that_falls_back(tmp_path, tokenizer, capsys):
    config = transformers.MptConfig(vocab_size=101, d_model=16, n_layers=1, n_heads=2)
    transformers.MptForCausalLM(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert main(["check", str(tmp_path), *SHORT]) == 0
    output = capsys.readouterr().out
    assert "Remedy: set use_cache=True" in output and "Not worth it" in output
    assert not any(word in output for word in ("Safe", "agree", "Speed", "stock's speed"))


def test_check_compares_nothing_for_a_batch_that_falls_back(folder, capsys, monkeypatch):
    def compare(model, inputs, *arguments):
        if len(inputs["input_ids"]) > 1:
            monkeypatch.setattr("hfaccel.patches.members.changed_internals", lambda: "changed")
        return comparison.compare(model, inputs, *arguments)

    monkeypatch.setattr("hfaccel.cli.check.compare", compare)
    assert main(["check", folder, *SHORT]) == 0
    output = capsys.readouterr().out
    assert "batch, 6 new tokens: not compared, because it falls back: changed" in output
    assert output.count("Speed") == output.count("stock's speed") == 1


@pytest.mark.parametrize(
    "patched_seconds, finding, is_worth_it",
    [
        ([0.5, 0.4, 0.8], "faster, at 2.00 times", True),
        ([2.0, 1.5, 9.0], "slower, at 0.50 times", False),
        ([0.3, 1.1, 0.9], "no clear difference", False),
        ([0.99, 0.98, 0.99], "no clear difference", False),
    ],
)
def test_checks_verdict_needs_every_timing(
    patched_seconds, finding, is_worth_it, folder, capsys, monkeypatch
):
    clock = itertools.cycle([seconds for own in patched_seconds for seconds in (own, 1.0)])
    monkeypatch.setattr(comparison, "timed", lambda *_: next(clock))
    assert main(["check", folder, "--max-new-tokens", "2"]) == 0
    output = capsys.readouterr().out
    assert output.count(finding) == output.count("median of 3") == 2
    assert ("Not worth it" not in output) == is_worth_it


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.embed_tokens.weight"])
def test_check_blames_the_weight_that_is_not_finite(name, value, folder, tokenizer, capsys):
    model = build_model()
    model.generation_config.do_sample = True
    # Of the built-in prompts, only a later one has a "?".
    model.get_parameter(name).data[tokenizer.convert_tokens_to_ids("?"), 0] = value
    model.save_pretrained(folder)
    capsys.readouterr()
    assert main(["check", folder, *SHORT]) == 1
    output, errors = capsys.readouterr()
    assert "Safe" not in output and "DISAGREE" not in output
    (line,) = errors.splitlines()
    assert name in line and "on stock transformers" in line


@pytest.mark.parametrize(
    "content",
    [b"the end\nin a", b"\xef\xbb\xbfthe end\r\n\r\nin a\r\n", b"\rthe end\r \t\rin a\r"],
    ids=["plain", "windows", "old-mac"],
)
def test_prompts_files_as_they_are_saved(content, tmp_path):
    (tmp_path / "prompts").write_bytes(content)
    assert read_prompts(tmp_path / "prompts") == ["the end", "in a"]


def test_check_names_right_padding(folder, capsys):
    transformers.AutoTokenizer.from_pretrained(folder, padding_side="right").save_pretrained(folder)
    assert main(["check", folder, *SHORT]) == 0
    assert 'padding_side="left"' in capsys.readouterr().out


def test_check_takes_the_first_prompts_of_a_long_file(folder, tmp_path, capsys):
    (tmp_path / "prompts").write_text("the end\n" * 5000)
    assert main(["check", folder, "--prompts", str(tmp_path / "prompts"), *SHORT]) == 0
    output = capsys.readouterr().out
    assert "first 16 of the 5000" in output and "16 of 16 answers identical" in output


def test_check_out_of_memory_is_one_line(folder, capsys, monkeypatch):
    def exhausted(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(decoder, "run_stage", exhausted)
    assert main(["check", folder, *SHORT]) == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith("hfaccel: out of memory; use fewer")


def test_check_says_what_a_folder_without_a_tokenizer_lacks(capsys):
    assert main(["check", str(ROOT / "tests" / "golden" / "solar")]) == 1
    line = capsys.readouterr().err.splitlines()[-1]
    assert line.startswith("hfaccel: cannot load") and "tokenizer" in line
    assert not line.rstrip().endswith(":")


@pytest.mark.parametrize(
    "content, cause",
    [
        (None, "No such file"),
        (b" \n", "no prompts"),
        *(("café".encode(name), "not UTF-8") for name in ("cp1252", "utf-16")),
        ("tea".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_check_refuses_a_bad_prompts_file_in_one_line(content, cause, tmp_path, capsys):
    if content is not None:
        (tmp_path / "prompts").write_bytes(content)
    assert main(["check", "any", "--prompts", str(tmp_path / "prompts")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert str(tmp_path / "prompts") in line and cause in line


@pytest.mark.parametrize("repeats", ["1", "2"])
@pytest.mark.parametrize("seconds", [0.1, 10.0])
def test_too_few_timings_give_no_verdict_on_speed(repeats, seconds, folder, capsys, monkeypatch):
    clock = itertools.cycle([seconds, 1.0])
    monkeypatch.setattr(comparison, "timed", lambda *_: next(clock))
    assert main(["check", folder, "--max-new-tokens", "2", "--repeats", repeats]) == 0
    output = capsys.readouterr().out
    assert output.count("too few timings") == 2
    assert not re.search("faster|slower|Not worth it", output)


def test_only_tokens_up_to_eos_are_timed(folder, tokenizer, tmp_path, capsys, monkeypatch):
    def one_second(call, device):
        lengths.append(call().shape[1] - ids.shape[1])
        return 1.0

    model = build_model()
    ids = tokenizer("the end", return_tensors="pt").input_ids.to(model.device)
    answer = model.generate(ids, max_new_tokens=3)[0, -3:].tolist()
    transformers.GenerationConfig(eos_token_id=answer[2]).save_pretrained(folder)
    (tmp_path / "prompts").write_text("the end")
    lengths = []
    monkeypatch.setattr(comparison, "timed", one_second)
    assert main(["check", folder, "--prompts", str(tmp_path / "prompts"), *SHORT]) == 0
    count = answer.index(answer[2]) + 1
    assert lengths == [count, count] and f" {count}.0 tokens/s" in capsys.readouterr().out


SIZES = {"vocab_size": 101, "d_model": 16, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
}
ENCODER_DECODERS = {
    "WhisperForConditionalGeneration": LAYERS,
    "BartForConditionalGeneration": LAYERS,
    "T5ForConditionalGeneration": {"num_layers": 1, "d_ff": 16},
}


def save_tiny(name, settings, folder):
    model_class = getattr(transformers, name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**SIZES, **settings, decoder_start_token_id=1))
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize("name", ENCODER_DECODERS)
def test_an_encoder_decoder_is_loaded_whole_and_compared(name, folder, capsys):
    save_tiny(name, ENCODER_DECODERS[name], folder)
    transformers.WhisperFeatureExtractor().save_pretrained(folder)
    assert main(["check", folder, *SHORT]) == 0
    output = capsys.readouterr().out
    assert output.startswith(name) and "accelerated, generic executor" in output
    assert "4 of 4 answers identical" in output and "Safe" in output
    assert "Same bits: not promised" in output


def test_a_wrong_step_of_an_encoder_decoder_is_not_called_safe(folder, capsys, monkeypatch):
    name = "BartForConditionalGeneration"
    save_tiny(name, ENCODER_DECODERS[name], folder)
    run = DenseBatch.run
    monkeypatch.setattr(DenseBatch, "run", lambda *args: run(*args).roll(1, -1))
    assert main(["check", folder, *SHORT]) == 1
    assert "DISAGREE" in capsys.readouterr().out


def test_generate_says_that_whisper_reads_no_text(folder, capsys):
    save_tiny("WhisperForConditionalGeneration", LAYERS, folder)
    assert "reads input_features" in error_line(["generate", "the", "--model", folder], capsys)


def test_generate_counts_an_encoder_decoders_tokens_and_bench_refuses_it(folder, capsys):
    name = "T5ForConditionalGeneration"
    save_tiny(name, ENCODER_DECODERS[name], folder)
    transformers.GenerationConfig(decoder_start_token_id=1).save_pretrained(folder)
    assert main(["generate", "a long prompt", "--model", folder, "--max-new-tokens", "3"]) == 0
    output = capsys.readouterr().out
    assert "\n3 tokens in" in output and "accelerated, generic executor" in output
    with mock.patch("hfaccel.cli.bench.measure_ceilings", return_value=Ceilings(1, 1)):
        assert "encoder-decoder" in error_line(["bench", "--model", folder], capsys)


def test_a_vision_tower_is_not_left_out(tmp_path):
    (model := vision_model("qwen3_5")).save_pretrained(tmp_path)
    assert type(loading.load_model(str(tmp_path), model.device)) is type(model)


@pytest.mark.parametrize("num_layers, cause", [(1, "would be dropped"), (3, "would be random")])
def test_check_refuses_a_model_that_is_not_the_checkpoint(num_layers, cause, folder, capsys):
    with_fields("config.json", num_hidden_layers=num_layers)(Path(folder))
    line = error_line(["check", folder, *SHORT], capsys)
    assert "9 weights" in line and cause in line and "model.layers." in line


def test_stored_buffers_and_kv_scales_are_no_weights(folder, capsys):
    file = Path(folder, "model.safetensors")
    names = ("bias", "masked_bias", "k_scale")
    extra = {f"model.layers.0.self_attn.{name}": torch.ones(1) for name in names}
    safetensors.torch.save_file(safetensors.torch.load(file.read_bytes()) | extra, file)
    assert main(["check", folder, *SHORT]) == 0
    assert "Safe" in capsys.readouterr().out


def test_no_verdict_where_stock_is_far_from_the_reference(folder, capsys):
    """In a padded batch, this decoder's one pass and its steps take other positions."""
    save_tiny("WhisperForCausalLM", LAYERS | {"init_std": 0.5}, folder)
    assert main(["check", folder, *SHORT]) == 1
    output, errors = capsys.readouterr()
    assert "Safe" not in output and "no verdict: stock's own logits" in errors


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_no_verdict_on_a_wrong_reference_in_half_precision(dtype, folder, capsys, monkeypatch):
    def spoilt(*args):
        logits = real(*args)
        return logits._replace(exact=logits.exact.flip(2))

    real = comparison._logits
    monkeypatch.setattr(comparison, "_logits", spoilt)
    assert "no verdict" in error_line(["check", folder, "--dtype", dtype, *SHORT], capsys)


def test_check_loads_as_a_script_does(folder, capsys, monkeypatch):
    def record(model_class, name, **options):
        given.update(options)
        return real(model_class, name, **options)

    build_model().bfloat16().save_pretrained(folder)
    given = {}
    real = loading.load_weights
    monkeypatch.setattr(loading, "load_weights", record)
    assert main(["check", folder, *SHORT]) == 0
    assert "torch.bfloat16" in capsys.readouterr().out
    assert str(given["device_map"]) == ("auto" if torch.cuda.is_available() else "cpu")


def test_check_judges_a_model_that_is_partly_offloaded(folder, tmp_path, capsys, monkeypatch):
    def offloading(model_class, name, **options):
        parts = (
            "model.embed_tokens",
            "model.layers.0",
            "model.norm",
            "model.rotary_emb",
            "lm_head",
        )
        places = dict.fromkeys(parts, 0 if ON_GPU else "cpu")
        options |= {"device_map": places | {"model.layers.1": "disk"}, "offload_folder": tmp_path}
        return real(model_class, name, **options)

    real = loading.load_weights
    monkeypatch.setattr(loading, "load_weights", offloading)
    assert main(["check", folder, "--dtype", "bfloat16", *SHORT]) == 0
    output = capsys.readouterr().out
    assert "Safe" in output and ("moves weights" in output) == ON_GPU


@pytest.mark.usefixtures("graphs")
def test_check_reports_a_call_that_is_long_enough_for_graphs(folder, capsys):
    text_model("gpt2").save_pretrained(folder)
    assert main(["check", folder, *SHORT]) == 0
    assert re.search(r"accelerated, generic executor, \w+ backend, CUDA", capsys.readouterr().out)
