"""From a spec's text to a checked kernel, and from that to the index IR."""
