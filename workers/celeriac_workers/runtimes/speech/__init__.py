"""Whisper on recordings of any length, as transformers' `generate` transcribes them.

The `engine` cuts each recording's `spectrogram` into windows of 30 s, and gives each `window` to
the generators' engine as a job. Its tokens go into the `transcription`, whose last timestamp says
where the next window starts. `settings` reads the checkpoint's generation_config.json and a job's
params.
"""
