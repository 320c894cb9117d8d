"""Block formats: what a format's body says about its bits, and the layout in which kernels read them."""
