"""A packed weight's format as its user sees it: the kind of codes, and which share a scale."""

from typing import Literal, NamedTuple, get_args

import torch

Format = Literal["lossless", "fp8", "int8", "int4", "mxfp4"]
GroupSize = int | tuple[int, int]

WHOLE = -1  # As a group's extent: all rows, or all columns.
SMALLEST_GROUP = 32
_FP8_BLOCK = 128


class Scheme(NamedTuple):
    format: Format
    group_rows: int = 1
    group_columns: int = WHOLE
    has_zero_points: bool = False
    # What to_codes returns.
    code_dtype: torch.dtype = torch.bfloat16
    scale_dtype: torch.dtype = torch.float32

    @property
    def group_size(self) -> GroupSize | None:
        """The argument that has `pack` make these groups."""
        if self.format == "lossless":
            return None
        is_fp8_block = self.format == "fp8" and self.group_columns != WHOLE
        if self.group_rows == 1 and not is_fp8_block:
            return self.group_columns
        return (self.group_rows, self.group_columns)

    @property
    def middle_code(self) -> int:
        """The zero point of unsigned integer codes that have none of their own."""
        return {"int4": 8, "int8": 128}.get(self.format, 0)

    def scale_shape(self, n: int, k: int) -> tuple[int, int]:
        return (count_groups(n, self.group_rows), count_groups(k, self.group_columns))


def count_groups(size: int, extent: int) -> int:
    return 1 if extent == WHOLE else -(-size // extent)


def check_format(op: str, format: object) -> None:
    if format not in get_args(Format):
        names = ", ".join(map(repr, get_args(Format)))
        raise ValueError(f"{op}: expected one of {names} as format, got {format!r}")


def parse_group_size(op: str, format: Format, group_size: object, k: int) -> tuple[int, int]:
    """A group's rows and columns."""
    if group_size is None:
        return (1, {"int4": 128, "mxfp4": SMALLEST_GROUP}.get(format, WHOLE))
    if format == "lossless" or (format == "mxfp4" and group_size != SMALLEST_GROUP):
        expected = "None" if format == "lossless" else f"{SMALLEST_GROUP} or None"
        raise ValueError(f"{op}: expected {expected} as {format}'s group_size, got {group_size!r}")
    match group_size:
        case int(columns):
            is_square = format == "fp8" and columns > 0 and columns % SMALLEST_GROUP == 0
            rows = columns if is_square and (columns != k or columns == _FP8_BLOCK) else 1
        case (int(rows), int(columns)):
            pass
        case _:
            rows = columns = 0
    is_multiple = columns > 0 and columns % SMALLEST_GROUP == 0
    if (rows > 0 or rows == WHOLE) and (is_multiple or columns == WHOLE or columns == k > 0):
        return (rows, columns if is_multiple else WHOLE)
    raise ValueError(
        f"{op}: expected a multiple of {SMALLEST_GROUP}, -1 for a whole row, or a block's (rows, "
        f"columns) as group_size, got {group_size!r}"
    )


def infer_group_size(op: str, n: int, k: int, scale_shape: tuple[int, int]) -> tuple[int, int]:
    """A group's rows and columns, if the number of scales leaves one likely answer."""
    scale_rows, scale_columns = scale_shape
    likely_rows = (1, _FP8_BLOCK, WHOLE) if scale_columns > 1 else (1, WHOLE, _FP8_BLOCK)
    rows = [each for each in likely_rows if count_groups(n, each) == scale_rows]

    likely_columns = {SMALLEST_GROUP << shift for shift in range(k.bit_length())}
    if 0 < scale_columns <= k and k % (scale_columns * SMALLEST_GROUP) == 0:
        likely_columns.add(k // scale_columns)
    columns = sorted(each for each in likely_columns if count_groups(k, each) == scale_columns)
    if scale_columns == 1 or scale_columns == k == 0:
        columns = [WHOLE if scale_columns else SMALLEST_GROUP]

    if rows and len(columns) == 1:
        return (rows[0], columns[0])
    given = f"{[*scale_shape]} scales for {[n, k]} codes"
    if rows and columns:
        raise ValueError(f"{op}: {given} fit groups of {columns}, so group_size must be given")
    raise ValueError(
        f"{op}: expected scales for the tensor, each row, groups of a multiple of {SMALLEST_GROUP} "
        f"columns or blocks of {_FP8_BLOCK} rows, or else a group_size, got {given}"
    )
