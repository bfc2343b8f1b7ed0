"""All that the commands do ahead of a server. A server imports none of it."""
