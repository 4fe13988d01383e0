"""Whisper through a real server, against transformers. espeak-ng speaks the test sentences."""

import io
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise, product

import numpy as np
import openai
import pytest
import soundfile
import soxr
import torch
import transformers
from vllm.multimodal.audio import split_audio
from vllm.multimodal.media.audio import load_audio

from tests.support.server import serving

pytestmark = pytest.mark.routes

RATE = 16_000
ENGLISH = "On Monday morning, we walked to the station."
SPANISH = "Hoy vamos a comer en la casa de mi madre."
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
PLACES = ("station", "market", "library", "hospital", "river", "office", "garden")
FORMATS = list(product(("WAV", "MP3", "FLAC"), (RATE, 44_100), (1, 2)))  # kind, rate, channels
# For each request that must be refused: its file, its options, and a word of the error.
REFUSALS = {
    "no-bytes": ("no bytes", {}, "audio"),
    "no-samples": ("no samples", {"language": "en"}, "empty"),
    "no-samples-or-language": ("no samples", {}, "empty"),
    "not-audio": ("text", {}, "audio"),
    "over-long-prompt": ("speech", {"prompt": "word " * 500}, "448"),
    "unknown-language": ("speech", {"language": "xx"}, "language"),
}


def decoded(data):
    """Decode a file as the server does, since MP3 decoders differ enough to change a word."""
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
    """transformers' Whisper. A call returns the words that it hears in the samples."""

    def __init__(self, name):
        self.processor = transformers.WhisperProcessor.from_pretrained(name)
        self.model = transformers.WhisperForConditionalGeneration.from_pretrained(
            name, dtype=torch.float32
        )

    def __call__(self, samples, **options):
        mel = self.processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
        tokens = self.model.generate(mel, **options)[0]
        return self.processor.decode(tokens, skip_special_tokens=True).split()


def transcribe(server, file, **options):
    return server.client.audio.transcriptions.create(model="model", file=file, **options)


def streamed(route, file, **fields):
    """Return the text of each event of a streamed reply."""
    fields["stream"] = True
    with route.with_streaming_response.create(model="model", file=file, extra_body=fields) as reply:
        lines = reply.iter_lines()
        events = [json.loads(line[5:]) for line in lines if line.startswith("data: {")]
    return [event["choices"][0]["delta"]["content"] for event in events]


@pytest.fixture(scope="module", autouse=True)
def espeak():
    if not shutil.which("espeak-ng"):
        pytest.fail("Install espeak-ng: apt install espeak-ng, or brew install espeak-ng")


@pytest.fixture(scope="module")
def reference(pytestconfig):
    return Reference(pytestconfig.getoption("speech_model"))


@pytest.fixture(scope="module")
def server(pytestconfig):
    model, backend = map(pytestconfig.getoption, ("speech_model", "speech_backend"))
    with serving(model, backend, "--dtype", "float32") as server:
        yield server


@pytest.fixture
def compare(record_property):
    """compare(text, words) records a transcript, and asserts that it is those words."""

    def compare(text, words):
        record_property("text", text)
        assert words, "the reference heard nothing"
        assert text.split() == words

    return compare


@pytest.fixture(scope="module")
def sent_together(server):
    """Send all of FORMATS and REFUSALS at once, so that the bad requests must fail alone.

    Each of their keys gives the file that was sent, and the finished future of its reply.
    """
    samples = spoken(ENGLISH)
    files = {
        "speech": encoded(samples),
        "no samples": encoded(samples[:0]),
        "no bytes": ("speech.wav", b""),
        "text": ("speech.wav", b"text" * 99),
    }
    requests = {key: (encoded(samples, *key), {"language": "en"}) for key in FORMATS}
    requests |= {key: (files[name], options) for key, (name, options, _) in REFUSALS.items()}
    with ThreadPoolExecutor(len(requests)) as pool:
        return {
            key: (file, pool.submit(transcribe, server, file, **options))
            for key, (file, options) in requests.items()
        }


@pytest.mark.parametrize(("kind", "rate", "channels"), FORMATS)
def test_formats(sent_together, reference, compare, kind, rate, channels):
    (_, data), future = sent_together[kind, rate, channels]
    compare(future.result().text, reference(decoded(data), language="en"))


@pytest.mark.parametrize("name", REFUSALS)
def test_a_bad_request_is_refused_by_its_cause(sent_together, name, record_property):
    (_, future), (*_, cause) = sent_together[name], REFUSALS[name]
    with pytest.raises(openai.BadRequestError) as error:
        future.result()
    record_property("error", str(error.value)[:170])
    assert cause in error.value.message


def test_the_language_is_detected(server, reference, compare):
    file = encoded(spoken(SPANISH, "es"))
    compare(transcribe(server, file).text, reference(decoded(file[1])))


def test_translation_whole_and_streamed(server, reference, compare, record_property):
    file, route = encoded(spoken(SPANISH, "es")), server.client.audio.translations
    text = route.create(model="model", file=file, extra_body={"language": "es"}).text
    compare(text, reference(decoded(file[1]), language="es", task="translate"))
    pieces = streamed(route, file, language="es")
    record_property("streamed pieces", len(pieces))
    assert len(pieces) > 1 and "".join(pieces) == text


@pytest.fixture(scope="module")
def long_audio():
    """A file of more than 30 s, and the chunks of samples into which the server splits it."""
    days = zip(DAYS, PLACES, strict=True)
    story = (
        f"On {day} morning, we walked to the {place} and had a cup of tea." for day, place in days
    )
    file = encoded(np.concatenate([np.pad(spoken(line), (0, RATE)) for line in story]))
    chunks = split_audio(decoded(file[1]), RATE, 30, 1, 1600)
    assert len(chunks) > 1
    return file, chunks


def test_long_audio_whole_and_streamed(server, reference, long_audio, compare, record_property):
    file, chunks = long_audio
    record_property("seconds", sum(map(len, chunks)) // RATE)
    text = transcribe(server, file, language="en").text
    compare(text, [word for chunk in chunks for word in reference(chunk, language="en")])
    pieces = streamed(server.client.audio.transcriptions, file, language="en")
    record_property("streamed pieces", len(pieces))
    assert len(pieces) > 2 and "".join(pieces) == text


def test_timestamps_of_long_audio(server, reference, long_audio, record_property):
    file, chunks = long_audio
    reply = transcribe(server, file, response_format="verbose_json")
    times = [round(time, 2) for segment in reply.segments for time in (segment.start, segment.end)]
    text = " ".join(reply.text.split())
    record_property("times", str(times))
    record_property("text", text)
    assert all(earlier <= later for earlier, later in pairwise(times))
    assert reply.language == "en" and 30 < times[-1] <= reply.duration + 1
    options = {"language": "en", "return_timestamps": True, "force_unique_generate_call": True}
    expected = [" ".join(reference(chunk, **options)) for chunk in chunks]
    # transformers may leave a chunk's last segment for another pass, so its text can be shorter.
    assert any(expected) and all(part in text for part in expected)
    assert all(day in text for day in DAYS)


def test_a_prompt(server, reference, compare):
    file, hint = encoded(spoken(ENGLISH)), "A day out."
    ids = reference.processor.get_prompt_ids(hint, return_tensors="pt")
    text = transcribe(server, file, language="en", prompt=hint).text
    compare(text, reference(decoded(file[1]), language="en", prompt_ids=ids))


def test_beam_search(server, reference, compare):
    file = encoded(spoken(ENGLISH))
    beams = {"use_beam_search": True, "n": 2, "max_completion_tokens": 16}
    text = transcribe(server, file, language="en", extra_body=beams).text
    compare(text, reference(decoded(file[1]), language="en", num_beams=2))


def test_silence(server, record_property):
    silence = encoded(np.zeros(RATE, np.float32))
    reply = transcribe(server, silence, language="en", response_format="verbose_json")
    record_property("text", reply.text)
    assert reply.duration == 1
