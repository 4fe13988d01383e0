"""The models that a command uses when the user names none."""

REPORT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # Its download takes 270 MB.
