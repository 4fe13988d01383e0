"""Speculation: drafts from a cheaper source, which the step then checks as ordinary rows."""
