"""A slow PNG reader and writer that follow the specification and share nothing with Pillow."""

import struct
import zlib

import numpy as np

SIGNATURE = b"\x89PNG\r\n\x1a\n"
CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
# Each interlacing pass's first row and column, and its strides.
PASSES = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]


def write_png(width, height, depth, colour_type, scanlines):
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(scanlines), b"IEND"]
    return SIGNATURE + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def read_png(data):
    """The image over white, as RGB on [0, 255] without rounding."""
    chunks, position = {}, len(SIGNATURE)
    while position < len(data):
        length, kind = struct.unpack_from(">I4s", data, position)
        chunks[kind] = chunks.get(kind, b"") + data[position + 8 : position + 8 + length]
        position += length + 12
    width, height, depth, colour_type, _, _, interlaced = struct.unpack(">IIBBBBB", chunks[b"IHDR"])
    stream = iter(zlib.decompress(chunks[b"IDAT"]))
    samples = np.zeros((height, width, CHANNELS[colour_type]), np.int64)
    for top, left, down, across in PASSES if interlaced else [(0, 0, 1, 1)]:
        _fill(samples[top::down, left::across], stream, depth)

    transparency = chunks.get(b"tRNS", b"")
    colour, alpha = samples / (2**depth - 1), 1.0
    if colour_type == 3:
        colour = np.frombuffer(chunks[b"PLTE"], np.uint8).reshape(-1, 3)[samples[..., 0]] / 255
        alpha = np.frombuffer(transparency.ljust(256, b"\xff"), np.uint8)[samples] / 255
    elif colour_type in (4, 6):
        colour, alpha = colour[..., :-1], colour[..., -1:]
    elif transparency:
        alpha = (samples != np.frombuffer(transparency, ">u2")).any(axis=2, keepdims=True) * 1.0
    return np.broadcast_to(255 * (colour * alpha + 1 - alpha), (height, width, 3))


def _fill(rows, stream, depth):
    _, width, channels = rows.shape
    step, length = max(1, depth * channels // 8), (width * channels * depth + 7) // 8
    above = [0] * (step + length)
    for row in rows:
        kind, line = next(stream), [0] * step
        for at in range(length):
            left, up, corner = line[at], above[at + step], above[at]
            paeth = min((left, up, corner), key=lambda value: abs(left + up - corner - value))
            line.append((next(stream) + (0, left, up, (left + up) // 2, paeth)[kind]) % 256)
        bits = np.unpackbits(np.array(line[step:], np.uint8))[: width * channels * depth]
        row[:] = bits.reshape(width, channels, depth) @ (1 << np.arange(depth)[::-1])
        above = line
