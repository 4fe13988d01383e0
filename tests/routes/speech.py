"""Whisper through a real server, against transformers: python -m tests.routes.speech

Needs espeak-ng, which speaks the test sentences.
"""

import argparse
import io
import json
import logging
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, product

import numpy as np
import openai
import soundfile
import soxr
import torch
import transformers
from vllm.multimodal.audio import split_audio
from vllm.multimodal.media.audio import load_audio

from tests.support.server import serving

RATE = 16_000
ENGLISH = "On Monday morning, we walked to the station."
SPANISH = "Hoy vamos a comer en la casa de mi madre."
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
PLACES = ("station", "market", "library", "hospital", "river", "office", "garden")
failures = []


def report(name, is_right, detail):
    print(f"{'ok  ' if is_right else 'FAIL'} {name}: {detail!r}", flush=True)
    failures.extend([] if is_right else [name])


def decoded(data):
    """As the server does. MP3 decoders differ enough to tip a doubtful word."""
    return load_audio(io.BytesIO(data), sr=RATE)[0]


def spoken(text, voice="en-us"):
    command = ["espeak-ng", "-v", voice, "-s", "135", "--stdout", text]
    data = subprocess.run(command, capture_output=True, check=True).stdout
    samples, rate = soundfile.read(io.BytesIO(data), dtype="float32")
    return 0.8 * soxr.resample(samples, rate, RATE)


def encoded(samples, kind="WAV", rate=RATE, channels=1):
    gains, file = np.array([1, 0.6][:channels]), io.BytesIO()
    soundfile.write(file, soxr.resample(samples, RATE, rate)[:, None] * gains, rate, format=kind)
    return f"speech.{kind.lower()}", file.getvalue()


class Reference:
    def __init__(self, name):
        self.processor = transformers.WhisperProcessor.from_pretrained(name)
        self.model = transformers.WhisperForConditionalGeneration.from_pretrained(
            name, dtype=torch.float32
        )

    def __call__(self, samples, **options):
        mel = self.processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
        tokens = self.model.generate(mel, **options)[0]
        return self.processor.decode(tokens, skip_special_tokens=True).split()


def transcribe(client, file, **options):
    return client.audio.transcriptions.create(model="model", file=file, **options)


def streamed(route, file, **fields):
    fields["stream"] = True
    with route.with_streaming_response.create(model="model", file=file, extra_body=fields) as reply:
        events = [json.loads(x[5:]) for x in reply.iter_lines() if x.startswith("data: {")]
    return [event["choices"][0]["delta"]["content"] for event in events]


def check_formats(client, reference):
    """All at once, beside requests that must fail alone."""
    samples = spoken(ENGLISH)
    files = {
        own: encoded(samples, *own)
        for own in product(("WAV", "MP3", "FLAC"), (RATE, 44_100), (1, 2))
    }
    bad = {
        "a file of no bytes": (("speech.wav", b""), {}, "audio"),
        "a WAV of no samples": (encoded(samples[:0]), {"language": "en"}, "empty"),
        "the same, with no language": (encoded(samples[:0]), {}, "empty"),
        "a file that is not audio": (("speech.wav", b"text" * 99), {}, "audio"),
        "an over-long prompt": (encoded(samples), {"prompt": "word " * 500}, "448"),
        "an unknown language": (encoded(samples), {"language": "xx"}, "language"),
    }
    with ThreadPoolExecutor(len(files) + len(bad)) as pool:
        texts = {own: pool.submit(transcribe, client, files[own], language="en") for own in files}
        errors = {name: pool.submit(transcribe, client, x[0], **x[1]) for name, x in bad.items()}
    for (kind, rate, channels), future in texts.items():
        text = future.result().text
        expected = reference(decoded(files[kind, rate, channels][1]), language="en")
        report(f"{kind}, {rate} Hz, {channels} channel(s)", text.split() == expected, text)
    for name, future in errors.items():
        error = future.exception()
        is_named = isinstance(error, openai.BadRequestError) and bad[name][2] in error.message
        report(name, is_named, str(error)[:170])


def check_languages(client, reference):
    file = encoded(spoken(SPANISH, "es"))
    samples = decoded(file[1])
    text = transcribe(client, file).text
    report("a detected language", text.split() == reference(samples), text)
    expected = reference(samples, language="es", task="translate")
    route, fields = client.audio.translations, {"language": "es"}
    text = route.create(model="model", file=file, extra_body=fields).text
    report("translation", text.split() == expected, text)
    pieces = streamed(route, file, language="es")
    report("streamed translation", len(pieces) > 1 and "".join(pieces) == text, len(pieces))


def check_long_audio(client, reference):
    days = zip(DAYS, PLACES, strict=True)
    story = (
        f"On {day} morning, we walked to the {place} and had a cup of tea." for day, place in days
    )
    file = encoded(np.concatenate([np.pad(spoken(line), (0, RATE)) for line in story]))
    chunks = split_audio(samples := decoded(file[1]), RATE, 30, 1, 1600)  # as the server does
    expected = [word for chunk in chunks for word in reference(chunk, language="en")]
    text = transcribe(client, file, language="en").text
    report(f"{len(samples) // RATE} s of audio", len(chunks) > 1 and text.split() == expected, text)
    pieces = streamed(client.audio.transcriptions, file, language="en")
    report("the same, streamed", len(pieces) > 2 and "".join(pieces) == text, len(pieces))
    reply = transcribe(client, file, response_format="verbose_json")
    times = [round(time, 2) for own in reply.segments for time in (own.start, own.end)]
    is_ordered = all(earlier <= later for earlier, later in pairwise(times))
    is_whole = reply.language == "en" and 30 < times[-1] <= reply.duration + 1
    report("timestamps", is_ordered and is_whole, times)
    options = {"language": "en", "return_timestamps": True, "force_unique_generate_call": True}
    # transformers may leave a piece's last segment for another pass.
    text = " ".join(reply.text.split())
    agrees = all(" ".join(reference(chunk, **options)) in text for chunk in chunks)
    report("their text", agrees and all(day in text for day in DAYS), text)


def check_options(client, reference):
    file, hint = encoded(spoken(ENGLISH)), "A day out."
    ids = reference.processor.get_prompt_ids(hint, return_tensors="pt")
    expected = reference(decoded(file[1]), language="en", prompt_ids=ids)
    text = transcribe(client, file, language="en", prompt=hint).text
    report("a prompt", text.split() == expected, text)
    beams = {"use_beam_search": True, "n": 2, "max_completion_tokens": 16}
    expected = reference(decoded(file[1]), language="en", num_beams=2)
    text = transcribe(client, file, language="en", extra_body=beams).text
    report("beam search", text.split() == expected, text)
    silence = encoded(np.zeros(RATE, np.float32))
    reply = transcribe(client, silence, language="en", response_format="verbose_json")
    report("silence", reply.duration == 1, reply.text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--backend", default="portable")
    args = parser.parse_args()
    if not shutil.which("espeak-ng"):
        sys.exit("Install espeak-ng: apt install espeak-ng, or brew install espeak-ng")
    transformers.logging.set_verbosity_error()
    logging.getLogger(load_audio.__module__).setLevel(logging.ERROR)
    reference = Reference(args.model)
    with serving(args.model, args.backend, "--dtype", "float32") as server:
        try:
            for check in (check_formats, check_languages, check_long_audio, check_options):
                check(server.client, reference)
        except Exception:
            print(server.log[-6000:])
            raise
    sys.exit(f"Failed: {', '.join(failures)}" if failures else 0)


if __name__ == "__main__":
    main()
