"""From the text of a spec to tile kernels and a launch plan. Nothing here knows a target's syntax."""
