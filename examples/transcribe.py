"""Transcribes a folder of audio files. Each transcript is written as it ends. It needs ffmpeg.

python examples/transcribe.py FOLDER TRANSCRIPTS.jsonl [MODEL]
"""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm
from transformers import pipeline

import hfaccel


def read(file: Path, rate: int) -> np.ndarray:
    """ffmpeg gets the file's path, since it cannot read a long M4A from a pipe."""
    source = ["-protocol_whitelist", "file", "-i", f"file:{file}"]
    samples = ["-ac", "1", "-ar", str(rate), "-f", "f32le", "-"]
    run = subprocess.run(
        ["ffmpeg", "-nostdin", "-v", "error", *source, *samples], capture_output=True, check=False
    )
    if run.returncode or not run.stdout:
        raise ValueError(run.stderr.decode(errors="replace").strip() or "it has no sound")
    return np.frombuffer(run.stdout, np.float32)


def main(folder: str, target: str, name: str = "openai/whisper-tiny") -> None:
    files = sorted(x for x in Path(folder).glob("[!.]*") if x.is_file())
    if not files:
        sys.exit(f"there are no files in {folder}")
    if not shutil.which("ffmpeg"):
        sys.exit("ffmpeg is needed to read the files; install it")
    with Path(target).open("x") as transcripts:
        pipe = hfaccel.patch(pipeline("automatic-speech-recognition", name))
        rate = pipe.feature_extractor.sampling_rate

        def sounds() -> Iterator[dict[str, Any]]:
            for file in tqdm(files, unit="file"):
                try:
                    sound = read(file, rate)
                except ValueError as error:
                    tqdm.write(f"cannot read {file.name}", sys.stderr)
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
