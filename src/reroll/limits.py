"""Limits on input, each well above real use. Past one, the answer is a quick refusal."""

from reroll.errors import InputError

MAX_RECORD_CHARACTERS = 16 * 2**20
MAX_REQUEST_BYTES = 16 * 2**20  # from an agent
MAX_NESTING = 64
MAX_IMAGE_PIXELS = 64_000_000
MAX_EXPRESSION_CHARACTERS = 1000

# A compressed file may grow to the floor whatever its size, and beyond that by the ratio, up to the ceiling.
DECOMPRESSED_FLOOR_BYTES = 256 * 2**20
DECOMPRESSED_RATIO = 100
DECOMPRESSED_CEILING_BYTES = 8 * 2**30


def max_decompressed_bytes(compressed_bytes: int) -> int:
    """Return the most bytes that a compressed file of this size may decompress to."""
    allowed = max(DECOMPRESSED_FLOOR_BYTES, DECOMPRESSED_RATIO * compressed_bytes)
    return min(allowed, DECOMPRESSED_CEILING_BYTES)


class Allowance:
    """Counts the bytes that are decompressed from one file, and refuses the file once there are too many."""

    def __init__(self, name: str, compressed_bytes: int) -> None:
        self._name = name
        self._limit = max_decompressed_bytes(compressed_bytes)
        self._decompressed_bytes = 0

    def spend(self, size: int) -> None:
        """Count `size` more decompressed bytes, and refuse the file once they pass its limit."""
        self._decompressed_bytes += size
        if self._decompressed_bytes > self._limit:
            mebibytes = self._limit // 2**20
            raise InputError(
                f"{self._name} decompresses to more than {mebibytes:,} MiB, the limit for a file of its size. "
                "If it is real data, save it as JSON Lines or CSV, without compression."
            )


def too_deep(where: str) -> InputError:
    return InputError(f"{where}: the record is nested more than {MAX_NESTING} deep. Flatten it.")


def too_long(where: str) -> InputError:
    limit = f"{MAX_RECORD_CHARACTERS:,} characters"
    return InputError(f"{where}: the record has more than {limit}. Write one example a record.")
