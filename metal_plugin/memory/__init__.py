"""Facts about the device, and how its memory is divided and wired."""
