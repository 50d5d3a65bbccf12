"""The few operations that a transformer's time goes in, for each kind of device.

`interface` defines them. `portable` implements them in plain torch, which is also the reference
that `cpu` (C++, in `csrc`) and `gpu` (Triton) are tested against.
"""
