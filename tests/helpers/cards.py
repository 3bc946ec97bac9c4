"""Makes a GPU take another card's path: HFACCEL_TEST_CARD=75 stands for a T4.

hfaccel then chooses that card's tiles, and Triton compiles that card's PTX and keeps to its shared
memory. Only the last step, from PTX to machine code, is for the card that is there.
Triton's interpreter takes only the tiles.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch

from hfaccel.kernels import runtime

CARDS = {
    card.capability: card
    for card in (
        runtime.GPUProperties(75, 40, 64 * 1024),  # T4
        runtime.GPUProperties(80, 108, 163 * 1024),  # A100
        runtime.GPUProperties(86, 82, 99 * 1024),  # RTX 3090
        runtime.GPUProperties(89, 128, 99 * 1024),  # RTX 4090
        runtime.GPUProperties(90, 132, 227 * 1024),  # H100
        runtime.GPUProperties(100, 148, 227 * 1024),  # B200
        runtime.GPUProperties(120, 170, 99 * 1024),  # RTX 5090
    )
}


@contextmanager
def as_card(capability):
    """Triton keeps what it has compiled, so enter this before the process's first kernel."""
    card = CARDS[capability]
    on_gpu = _compiling_for(card) if torch.cuda.is_available() else nullcontext()
    with on_gpu, mock.patch.object(runtime, "gpu_properties", lambda device: card):
        yield


def has_fast_dot():
    """False on Turing's path, which leaves some launches to torch."""
    return runtime.gpu_properties(
        torch.device("cuda" if torch.cuda.is_available() else "cpu")
    ).has_fast_dot


@contextmanager
def _compiling_for(card):
    import triton
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import CUDABackend
    from triton.compiler import compiler

    capability = card.capability
    real = runtime.gpu_properties(torch.device("cuda", 0)).capability
    # PTX for sm_90 and later runs on no other card.
    possible = [x for x in CARDS if x == real or x < min(real, 90)]
    if capability not in possible:
        raise ValueError(f"this card can stand in for {possible}, but not for {capability}")
    assemble, backend_hash = CUDABackend.make_cubin, CUDABackend.hash
    patches = [
        (
            triton.runtime.driver.active,
            "get_current_target",
            lambda: GPUTarget("cuda", capability, 32),
        ),
        (compiler, "max_shared_mem", lambda device: card.shared_memory),
        (CUDABackend, "make_cubin", lambda *args: assemble(*args[:-1], real)),
        (CUDABackend, "hash", lambda self: f"{backend_hash(self)} on {real}"),  # For its cache.
    ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        if capability < 80:  # torch has neither FlashAttention nor cuDNN's there.
            stack.enter_context(sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]))
        yield
