"""Real Whisper checkpoints against transformers, on speech from eSpeak NG in three languages."""

import subprocess

import pytest

from tests.runtimes.generation import run
from tests.runtimes.text_fixtures import pretrained
from tests.speech.recordings import decoded, encoded
from tests.speech.whispers import Stock, load

SCRIPTS = {
    "en": "The ferry leaves the harbour at nine. We had soup and bread by the window. "
    "Later the wind rose, and nobody went out on deck. The captain asked us to stay in our seats. "
    "By noon the island was in sight. A bus was waiting at the end of the pier. "
    "It took us up the hill to a small white hotel. From there we could see the whole bay. "
    "In the evening we walked down to the village, and bought some fish for dinner.",
    "fr": "Bonjour, je voudrais un billet de train pour demain matin, s'il vous plaît.",
    "de": "Guten Morgen, ich möchte heute mit dem Zug in die Stadt fahren.",
}


def spoken(folder, language, kind):
    file = folder / f"{language}.wav"
    command = ["espeak-ng", "-v", language, "-s", "115", "-w", file, SCRIPTS[language]]
    subprocess.run(command, check=True)
    return encoded(decoded(file), kind, rate=48_000, layout="stereo")


@pytest.mark.parametrize("name", ["whisper-tiny", "whisper-tiny.en", "whisper-base"])
def test_recordings_in_one_batch_get_what_transformers_gives_each_alone(name, tmp_path):
    folder = pretrained(f"openai/{name}")
    jobs = [(spoken(tmp_path, "en", "m4a"), {"prompt": "A ferry trip."})]
    if name.endswith(".en"):
        jobs.append((spoken(tmp_path, "en", "mp3"), {"num_beams": 2}))
    else:
        jobs.append((spoken(tmp_path, "fr", "webm"), {}))
        jobs.append((spoken(tmp_path, "de", "ogg"), {"language": "de", "task": "translate"}))

    answers, stock = run(load(folder), jobs, joins_per_step=3), Stock(folder)

    assert [it.output for it in answers] == [stock.transcribe(*job) for job in jobs]
    assert answers[0].output["duration_s"] > 30 and answers[0].batch_size == len(jobs)
