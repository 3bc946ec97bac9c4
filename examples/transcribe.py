"""Transcribes a folder of audio files. Each transcript is written as it ends. It needs ffmpeg.

python examples/transcribe.py FOLDER TRANSCRIPTS.jsonl [MODEL]
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm
from transformers import pipeline
from transformers.pipelines.audio_utils import ffmpeg_read

import hfaccel

SUFFIXES = {".flac", ".mp3", ".ogg", ".opus", ".wav", ".webm"}


def main(folder: str, target: str, name: str = "openai/whisper-tiny") -> None:
    files = sorted(x for x in Path(folder).iterdir() if x.suffix.lower() in SUFFIXES)
    if not files:
        sys.exit(f"{folder} has no audio files ({', '.join(sorted(SUFFIXES))})")
    with Path(target).open("x") as transcripts:
        pipe = hfaccel.patch(pipeline("automatic-speech-recognition", name))
        rate = pipe.feature_extractor.sampling_rate

        def sounds() -> Iterator[dict[str, Any]]:
            for file in tqdm(files, unit="file"):
                try:
                    sound = ffmpeg_read(file.read_bytes(), rate)
                except (OSError, ValueError) as error:
                    print(json.dumps({"file": file.name, "error": str(error)}), file=transcripts)
                else:
                    yield {"raw": sound, "sampling_rate": rate, "file": file.name}

        # With timestamps, Whisper takes audio of any length.
        for result in pipe(sounds(), return_timestamps=True):
            line = {"file": result["file"][0], "text": result["text"], "parts": result["chunks"]}
            print(json.dumps(line), file=transcripts, flush=True)
    print(hfaccel.report(pipe))


if __name__ == "__main__":
    main(*sys.argv[1:])
