"""Prompts in English, for the workloads whose speed depends on what the model says."""

_PASSAGE = (
    "The ferry to Halvern leaves the north pier at seven, and again at noon when the tide allows. "
    "Tickets are sold in the green hut beside the fish market, where Mara also keeps the lost "
    "gloves and the timetable for the island bus. Bicycles travel free, but a car must be booked "
    "two days ahead. In winter the crossing takes almost an hour, because the captain steers wide "
    "of the sandbank. Passengers who miss the last boat can sleep at the old customs house, which "
    "has twelve beds, one stove and a shelf of damp novels. Breakfast is bread, smoked herring and "
    "very strong tea. Anyone who wants to see the lighthouse should ask Mara for the key, and "
    "return it before dark."
)
# This prompt ends with the first words of the copy, so that a base model also continues it.
COPY = (
    f"Original text:\n{_PASSAGE}\n\n"
    "The same text, word for word, with Mara changed to Jonas and Halvern changed to Ostrey:\n"
    "The ferry to Ostrey leaves"
)
PROSE = "Here is a short history of how people learned to measure time, from the earliest days. "
