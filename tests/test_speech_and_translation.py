"""Trained encoder-decoders give stock's fp32 output, through the clients that people use."""

import json
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
import transformers

import hfaccel
from tests.helpers.pairs import DEVICE, Pair, check

pytestmark = [pytest.mark.download, pytest.mark.exhaustive, pytest.mark.usefixtures("graphs")]
STORY = (
    "The harbour was quiet before dawn. Two boats left early, and the third waited for the tide."
    " By noon the wind had turned to the west, and the market was full of people. A child asked"
    " why the sea is salty, and an old sailor told her about rivers, rocks and rain. In the"
    " afternoon the clouds grew dark. The keeper climbed the stairs of the lighthouse and lit the"
    " lamp. One after another the boats came home, heavy with fish. Nobody was lost that day. In"
    " the evening the whole town ate together in the square, and there was music until midnight."
    " The next morning the child went down to the water with a glass jar, filled it, and left it"
    " in the sun. A week later there was nothing in it but a thin white crust. She tasted it, and"
    " ran to tell the sailor that he had been right. He laughed, and gave her a bigger jar. Years"
    " later she studied the oceans, and she kept that jar on her desk for the rest of her life."
)


def speak(text, file):
    if not (shutil.which("espeak-ng") and shutil.which("ffmpeg")):
        pytest.skip("needs espeak-ng and ffmpeg")
    subprocess.run(["espeak-ng", "-s", "160", "-w", file, text], check=True)
    return str(file)


def assert_replayed(model):
    report = hfaccel.report(model)
    assert report.cuda_graph and not report.graph_obstacle, report


def test_whispers_pipeline_with_word_times_on_a_minute_of_speech(tmp_path):
    file = speak(STORY, tmp_path / "story.wav")
    pipe = transformers.pipeline(
        "automatic-speech-recognition", "openai/whisper-tiny", dtype="float32", device=DEVICE
    )
    expected = pipe(file, return_timestamps="word")
    assert hfaccel.patch(pipe, strict=True)(file, return_timestamps="word") == expected
    assert "lighthouse" in expected["text"] and expected["chunks"][-1]["timestamp"][1] > 55
    assert_replayed(pipe)


def test_t5_small_with_beams():
    name = "google-t5/t5-small"
    load = transformers.AutoModelForSeq2SeqLM.from_pretrained
    stock, fast = (load(name, dtype="float32").to(DEVICE) for _ in range(2))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [f"summarize: {STORY}", "translate English to German: The house is small."]
    inputs = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
    pair = Pair(stock, hfaccel.patch(fast, strict=True))
    ids = check(pair, **inputs, num_beams=4, no_repeat_ngram_size=3, max_new_tokens=40)
    assert tokenizer.decode(ids[1], skip_special_tokens=True) == "Das Haus ist klein."
    assert_replayed(fast)


def test_the_transcription_example(tmp_path, capsys):
    wav = speak("The weather is fine today.", tmp_path / "b.WAV")
    padded = ["-af", "apad=whole_dur=25", "-c:a", "alac"]  # Too large to be read from a pipe.
    subprocess.run(["ffmpeg", "-i", wav, *padded, tmp_path / "memo: 1.m4a"], check=True)
    (tmp_path / "._b.WAV").write_text("a Mac's notes on b.WAV")
    (tmp_path / "a.mp3").write_text("not sound")
    target = tmp_path / "out.jsonl"
    main = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "transcribe.py"))["main"]
    main(str(tmp_path), str(target))
    damaged, spoken, memo = map(json.loads, target.read_text().splitlines())
    assert damaged["file"] == "a.mp3" and damaged["error"]
    assert spoken["file"] == "b.WAV" and "fine today" in spoken["text"]
    assert memo["file"] == "memo: 1.m4a" and "fine today" in memo["text"]
    assert "hfaccel: accelerated" in capsys.readouterr().out
    with pytest.raises(FileExistsError):
        main(str(tmp_path), str(target))
