"""Whisper: mlx-audio's model behind the seam, and the audio that each request attends to."""
