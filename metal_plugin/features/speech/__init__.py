"""Speech to text: an encoder hears each request's audio, and the paged decoder attends to it."""
