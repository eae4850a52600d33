"""The page format's building blocks: the rotation, and codes to and from their packed cells.

A 16-bit cell holds one channel of the tokens t, t + 64 / planes, and so on. Key cells are
token-major and value cells channel-major, so that in both products the two halves of a 32-bit
word are neighbours along the summed axis. The unpacked tile then never leaves its registers.
"""

from __future__ import annotations

import triton
import triton.language as tl

from kvquant.kernels.triton.arguments import BLOCK, INTERPRETED, PAGE


@triton.jit
def load_order(RECORD: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The channels [1, width] in rising order, padded for `to_places`, and which of them are real."""
    BLOCKS: tl.constexpr = RECORD.head_dim // BLOCK
    PADDED: tl.constexpr = RECORD.width // BLOCK
    index = tl.arange(0, RECORD.width)[None, :]
    return index if BLOCKS == PADDED else index // PADDED * BLOCKS + index % PADDED, index % PADDED < BLOCKS


@triton.jit
def to_places(x: tl.tensor) -> tl.tensor:
    """[rows, channels] in `load_order` to fp32 by place, where each block mixes all rotary frequencies."""
    blocks = tl.reshape(x, (x.shape[0], BLOCK, x.shape[1] // BLOCK))
    return tl.reshape(tl.permute(blocks, (0, 2, 1)), x.shape).to(tl.float32)


@triton.jit
def to_channels(x: tl.tensor) -> tl.tensor:
    """The way back."""
    return tl.reshape(tl.permute(tl.reshape(x, (x.shape[0], x.shape[1] // BLOCK, BLOCK)), (0, 2, 1)), x.shape)


@triton.jit
def butterflies(x: tl.tensor) -> tl.tensor:
    """The orthonormal Hadamard transform along the first axis of fp32 x [16, rows, blocks]. It is its own inverse."""
    # Triton spreads the last axis over threads. Keeping the long one there leaves each sum within a thread.
    REST: tl.constexpr = x.shape[1] * x.shape[2]
    y = tl.reshape(x, (BLOCK, REST))
    for _ in tl.static_range(4):
        a, b = tl.split(tl.permute(tl.reshape(y, (BLOCK // 2, 2, REST)), (0, 2, 1)))
        y = tl.reshape(tl.permute(tl.join(a + b, a - b), (2, 0, 1)), (BLOCK, REST))
    return tl.reshape(y, x.shape) * 0.25


@triton.jit
def to_blocks(x: tl.tensor) -> tl.tensor:
    """[rows, channels] to [16, rows, blocks]."""
    return tl.permute(tl.reshape(x, (x.shape[0], x.shape[1] // BLOCK, BLOCK)), (2, 0, 1))


@triton.jit
def rotate(x: tl.tensor) -> tl.tensor:
    """Transform each block of 16 channels of fp32 x [rows, channels]."""
    return tl.reshape(tl.permute(butterflies(to_blocks(x)), (1, 2, 0)), x.shape)


@triton.jit
def rotation_matrix() -> tl.tensor:
    """`rotate` as an fp16 operand for the tensor cores."""
    bits = tl.arange(0, BLOCK)[:, None] & tl.arange(0, BLOCK)[None, :]
    odd = (0x6996 >> bits) & 1  # the parity of a four-bit number
    return (0.25 - 0.5 * odd).to(tl.float16)


@triton.jit
def stack_blocks(x: tl.tensor) -> tl.tensor:
    """[rows, channels] to [blocks * rows, 16], where `rotation_matrix` applies. It only renames registers."""
    BLOCKS: tl.constexpr = x.shape[1] // BLOCK
    return tl.reshape(tl.permute(tl.reshape(x, (x.shape[0], BLOCKS, BLOCK)), (1, 0, 2)), (BLOCKS * x.shape[0], BLOCK))


@triton.jit
def rotate_fast(x: tl.tensor, matrix: tl.tensor) -> tl.tensor:
    """`rotate` of fp16 x on the tensor cores, with an fp32 result."""
    y = tl.reshape(tl.dot(stack_blocks(x), matrix), (x.shape[1] // BLOCK, x.shape[0], BLOCK))
    return tl.reshape(tl.permute(y, (1, 0, 2)), x.shape)


@triton.jit
def _halves(word: tl.tensor) -> tl.tensor:
    return tl.join(word.to(tl.uint16), (word >> 16).to(tl.uint16)).to(tl.float16, bitcast=True)


@triton.jit
def _load_unpadded(ptr: tl.tensor, index: tl.tensor, USED: tl.constexpr, END: tl.constexpr) -> tl.tensor:
    """Zero where a tile reaches past head_dim. Otherwise there is no mask to pay for."""
    return tl.load(ptr) if USED >= END else tl.load(ptr, mask=index < USED, other=0)


@triton.jit
def _load_channel_field(
    ptr: tl.tensor, FIRST: tl.constexpr, END: tl.constexpr, WARPS: tl.constexpr, RECORD: tl.constexpr
) -> tl.tensor:
    """Triton pipelines no load of less than four bytes a thread, so a field too short for that is loaded as words."""
    if END - FIRST < 64 * WARPS:
        word = tl.arange(FIRST // 2, END // 2)
        x = _load_unpadded(ptr.to(tl.pointer_type(tl.uint32)) + word, word, RECORD.head_dim // 2, END // 2)
        x = tl.reshape(_halves(x), (END - FIRST,))
    else:
        place = tl.arange(FIRST, END)
        x = _load_unpadded(ptr.to(tl.pointer_type(tl.float16)) + place, place, RECORD.head_dim, END)
    return x


@triton.jit
def load_key_scales(
    record_ptr: tl.tensor, FIRST: tl.constexpr, END: tl.constexpr, WARPS: tl.constexpr, RECORD: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """fp16 zero, gain and step of the places [FIRST, END)."""
    return (
        _load_channel_field(record_ptr + RECORD.key_zero, FIRST, END, WARPS, RECORD),
        _load_channel_field(record_ptr + RECORD.key_gain, FIRST, END, WARPS, RECORD),
        _load_channel_field(record_ptr + RECORD.key_step, FIRST, END, WARPS, RECORD),
    )


@triton.jit
def load_value_scales(record_ptr: tl.tensor, RECORD: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """fp16 zero and step, per token."""
    token = tl.arange(0, PAGE)
    zero = tl.load((record_ptr + RECORD.value_zero).to(tl.pointer_type(tl.float16)) + token)
    step = tl.load((record_ptr + RECORD.value_step).to(tl.pointer_type(tl.float16)) + token)
    return zero, step


@triton.jit
def store_field(ptr: tl.tensor, x: tl.tensor, USED: tl.constexpr) -> None:
    index = tl.arange(0, x.numel)
    tl.store(ptr.to(tl.pointer_type(tl.float16)) + index, tl.reshape(x, index.shape).to(tl.float16), mask=index < USED)


@triton.jit
def _every_other_byte(word: tl.tensor, ODD: tl.constexpr) -> tl.tensor:
    """As two 16-bit halves. LLVM would take the halves apart to mask them, at two and a half times the instructions."""
    if INTERPRETED:
        x = (word >> (8 if ODD else 0)) & 0x00FF00FF
    else:
        PERMUTE: tl.constexpr = "prmt.b32 $0, $1, 0, 0x4341;" if ODD else "prmt.b32 $0, $1, 0, 0x4240;"
        x = tl.inline_asm_elementwise(PERMUTE, "=r,r", [word], tl.uint32, is_pure=True, pack=1)
    return x


@triton.jit
def _every_other_fp8(word: tl.tensor, ODD: tl.constexpr) -> tl.tensor:
    """The same for e4m3, whose sign stays at the top of each half."""
    if INTERPRETED:
        high = word if ODD else word << 8
        x = ((high >> 1) & 0x3F803F80) | (high & 0x80008000)
    else:
        EXTEND: tl.constexpr = "prmt.b32 $0, $1, 0, 0xB391;" if ODD else "prmt.b32 $0, $1, 0, 0xA280;"
        PLACE: tl.constexpr = EXTEND + " shl.b32 $0, $0, 7; and.b32 $0, $0, 0xBF80BF80;"
        x = tl.inline_asm_elementwise(PLACE, "=r,r", [word], tl.uint32, is_pure=True, pack=1)
    return x


@triton.jit
def _unpack(word: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Words [rows, words] to fp16 [rows, words, planes, 2] by masking alone, two codes per instruction.

    An integer code is already an fp16 subnormal. `code_scale` has the factor that each plane lacks.
    """
    if FORMAT.bits == 4:
        high = word >> 8
        x = tl.join(tl.join(word & 0x000F000F, high & 0x000F000F), tl.join(word & 0x00F000F0, high & 0x00F000F0))
    elif FORMAT.floating:
        x = tl.join(_every_other_fp8(word, False), _every_other_fp8(word, True))
    else:
        x = tl.join(_every_other_byte(word, False), _every_other_byte(word, True))
    return tl.reshape(_halves(x), (word.shape[0], word.shape[1], FORMAT.planes, 2))


@triton.jit
def code_scale(VALUES: tl.constexpr, RECORD: tl.constexpr) -> tl.tensor:
    """For each token of a page, the factor that turns its unpacked fp16 numbers into codes."""
    FORMAT: tl.constexpr = RECORD.values if VALUES else RECORD.keys
    if FORMAT.bits == 4:
        scale = tl.where(tl.arange(0, PAGE) // 16 % 2 == 0, 2.0**24, 2.0**20)
    else:
        scale = tl.full((PAGE,), 2.0**8 if FORMAT.floating else 2.0**24, tl.float32)
    return scale


@triton.jit
def load_key_codes(record_ptr: tl.tensor, FIRST: tl.constexpr, END: tl.constexpr, RECORD: tl.constexpr) -> tl.tensor:
    """fp16 [tokens, places from FIRST to END], short of `code_scale`."""
    FORMAT: tl.constexpr = RECORD.keys
    row, word = tl.arange(0, PAGE // FORMAT.planes)[:, None], tl.arange(FIRST // 2, END // 2)[None, :]
    ptr = (record_ptr + RECORD.key_codes).to(tl.pointer_type(tl.uint32)) + row * (RECORD.head_dim // 2) + word
    x = _unpack(_load_unpadded(ptr, word, RECORD.head_dim // 2, END // 2), FORMAT)
    return tl.reshape(tl.permute(x, (2, 0, 1, 3)), (PAGE, END - FIRST))


@triton.jit
def load_value_codes(record_ptr: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, RECORD: tl.constexpr) -> tl.tensor:
    """fp16 [COUNT channels from `first` on, tokens], short of `code_scale`."""
    FORMAT: tl.constexpr = RECORD.values
    WORDS: tl.constexpr = PAGE // FORMAT.planes // 2
    row, word = first + tl.arange(0, COUNT)[:, None], tl.arange(0, WORDS)[None, :]
    ptr = (record_ptr + RECORD.value_codes).to(tl.pointer_type(tl.uint32)) + row * WORDS + word
    x = _unpack(_load_unpadded(ptr, row, RECORD.head_dim, RECORD.width), FORMAT)
    return tl.reshape(tl.permute(x, (0, 2, 1, 3)), (COUNT, PAGE))


@triton.jit
def exact_ptr(
    record_ptr: tl.tensor, token: tl.tensor, VALUES: tl.constexpr, DTYPE: tl.constexpr, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    """The first channel of a token's key or value in an exact record."""
    return record_ptr.to(tl.pointer_type(DTYPE)) + (VALUES * PAGE + token) * HEAD_DIM


@triton.jit
def round_to_even(x: tl.tensor) -> tl.tensor:
    """The nearest whole number, for |x| < 2^22, without libdevice."""
    return (x + 1.5 * 2.0**23) - 1.5 * 2.0**23


@triton.jit
def to_codes(x: tl.tensor, MID: tl.constexpr, FORMAT: tl.constexpr) -> tl.tensor:
    """The bits of the nearest code, saturating. It needs no fp8 type, so it runs on sm_80."""
    if FORMAT.floating:
        size = tl.minimum(tl.abs(x), FORMAT.top)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 15
        code = tl.where(size < 2.0**-6, subnormal, normal) | ((x.to(tl.int32, bitcast=True) >> 24) & 128)
    else:
        clamped = tl.minimum(tl.maximum(x, -MID), FORMAT.top - MID)
        code = (clamped + (2.0**23 + MID)).to(tl.int32, bitcast=True)
    return code & ((1 << FORMAT.bits) - 1)


@triton.jit
def _pack(code: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """int32 codes [a, tokens, b] to cells [a, tokens / planes, b]."""
    planes = tl.reshape(code, (code.shape[0], FORMAT.planes, PAGE // FORMAT.planes, code.shape[2]))
    return tl.sum(planes << (FORMAT.bits * tl.arange(0, FORMAT.planes))[None, :, None, None], 1).to(tl.uint16)


@triton.jit
def store_key_codes(record_ptr: tl.tensor, code: tl.tensor, RECORD: tl.constexpr) -> None:
    """Pack codes [tokens, channels] into the record."""
    FORMAT: tl.constexpr = RECORD.keys
    row, channel = tl.arange(0, PAGE // FORMAT.planes)[:, None], tl.arange(0, RECORD.width)[None, :]
    cell = tl.reshape(_pack(tl.reshape(code, (1, PAGE, RECORD.width)), FORMAT), (row.shape[0], RECORD.width))
    ptr = (record_ptr + RECORD.key_codes).to(tl.pointer_type(tl.uint16)) + row * RECORD.head_dim + channel
    tl.store(ptr, cell, mask=channel < RECORD.head_dim)


@triton.jit
def store_value_codes(record_ptr: tl.tensor, code: tl.tensor, RECORD: tl.constexpr) -> None:
    """Pack codes [16, tokens, blocks] into the record."""
    FORMAT: tl.constexpr = RECORD.values
    channel, row = tl.arange(0, RECORD.width)[:, None], tl.arange(0, PAGE // FORMAT.planes)[None, :]
    cell = tl.reshape(tl.permute(_pack(code, FORMAT), (2, 0, 1)), (RECORD.width, row.shape[1]))
    ptr = (record_ptr + RECORD.value_codes).to(tl.pointer_type(tl.uint16)) + channel * row.shape[1] + row
    tl.store(ptr, cell, mask=channel < RECORD.head_dim)
