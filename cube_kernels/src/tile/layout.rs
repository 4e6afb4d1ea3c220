//! The format of a tile's values, and where each of them lies.

use cubecl::ir::{ElemType, FloatKind, UIntKind};

/// The bytes that shared memory's 32 banks span. A swizzle permutes the 16-byte chunks of each such *line*.
pub const LINE_BYTES: usize = 128;
const CHUNK_BYTES: usize = 16;

/// How a value is stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Format {
    Bf16,
    F16,
    /// The tensor cores multiply it as TF32, so it is rounded on its way into a product.
    F32,
    E4m3,
    Int8,
}

impl Format {
    /// Of a tensor that the tensor cores take.
    pub fn of(dtype: ElemType) -> Self {
        [Self::Bf16, Self::F16].into_iter().find(|format| format.dtype() == dtype).unwrap_or(Self::F32)
    }

    pub fn dtype(self) -> ElemType {
        match self {
            Self::Bf16 => ElemType::Float(FloatKind::BF16),
            Self::F16 => ElemType::Float(FloatKind::F16),
            Self::F32 => ElemType::Float(FloatKind::F32),
            Self::E4m3 | Self::Int8 => ElemType::UInt(UIntKind::U8),
        }
    }

    /// What PTX calls it in a product.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::F32 => "tf32",
            Self::E4m3 => "e4m3",
            Self::Int8 => "s8",
        }
    }

    /// The bytes of one value.
    pub fn size(self) -> usize {
        self.dtype().size()
    }

    /// The values in 16 bytes, which is what one lane copies at a time.
    pub fn chunk(self) -> usize {
        CHUNK_BYTES / self.size()
    }

    /// The terms that one instruction of a product sums.
    pub fn terms(self) -> usize {
        2 * self.chunk()
    }

    /// The values in one line.
    pub fn line(self) -> usize {
        LINE_BYTES / self.size()
    }
}

/// How a tile keeps the same channel of eight rows in eight different banks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Swizzle {
    /// It does not: rows follow each other.
    None,
    /// Each row is followed by a spare chunk.
    Padded,
    /// Each row is whole lines, and in row `r`, chunk `i` of a line lies at place `i ^ r % 8`. Or each row is half a
    /// line, and that place is `i ^ r % 8 / 2`.
    Lines,
    /// TMA's 128-byte swizzle. Chunks are permuted as in `Lines`, but the first lines of all rows come first, then
    /// their second lines, and so on. Each such group is a *panel*.
    Panels,
}

/// The type of a tile.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct TileLayout {
    pub format: Format,
    pub rows: usize,
    pub channels: usize,
    pub swizzle: Swizzle,
}

impl TileLayout {
    /// A plain row-major tile of f32.
    pub fn floats(rows: usize, channels: usize) -> Self {
        Self { format: Format::F32, rows, channels, swizzle: Swizzle::None }
    }

    pub fn is_swizzled(self) -> bool {
        matches!(self.swizzle, Swizzle::Lines | Swizzle::Panels)
    }

    /// The lines that one row reaches into.
    pub fn lines(self) -> usize {
        self.channels.div_ceil(self.format.line())
    }

    /// The bytes within which a swizzle permutes chunks.
    fn span(self) -> usize {
        let is_half = self.swizzle == Swizzle::Lines && 2 * self.channels == self.format.line();
        if is_half { LINE_BYTES / 2 } else { LINE_BYTES }
    }

    /// The neighbouring rows whose chunks a swizzle permutes alike.
    pub(super) fn rows_alike(self) -> usize {
        LINE_BYTES / self.span()
    }

    /// The bytes from one row to the next.
    pub fn pitch(self) -> usize {
        match self.swizzle {
            Swizzle::None => self.channels * self.format.size(),
            Swizzle::Padded => self.channels * self.format.size() + CHUNK_BYTES,
            Swizzle::Lines => self.lines() * self.span(),
            Swizzle::Panels => LINE_BYTES,
        }
    }

    pub fn bytes(self) -> usize {
        self.rows * self.pitch() * if self.swizzle == Swizzle::Panels { self.lines() } else { 1 }
    }

    /// The swizzle is a function of the address, so a tile must start where its pattern does. Copies are fastest
    /// into whole lines.
    pub(super) fn alignment(self) -> usize {
        match self.swizzle {
            Swizzle::Padded => CHUNK_BYTES,
            Swizzle::None | Swizzle::Lines => LINE_BYTES,
            Swizzle::Panels => 8 * LINE_BYTES,
        }
    }

    /// The bytes before a value, if chunks were not permuted.
    pub(super) fn offset(self, row: usize, channel: usize) -> usize {
        let byte = channel * self.format.size();
        let other_rows = if self.swizzle == Swizzle::Panels { byte / LINE_BYTES * (self.rows - 1) } else { 0 };
        row * self.pitch() + other_rows * LINE_BYTES + byte
    }

    /// How an address moves on by `rows` and `channels`: the bits to flip, and then the bytes to add. In a swizzled
    /// tile, neither count may have a bit in common with the row and channel that the address has reached.
    pub(super) fn advance(self, rows: usize, channels: usize) -> (usize, usize) {
        let offset = self.offset(rows, channels);
        let within_line = if self.is_swizzled() { offset % self.span() } else { 0 };
        (
            if self.is_swizzled() { within_line ^ (rows % 8 / self.rows_alike() * CHUNK_BYTES) } else { 0 },
            offset - within_line,
        )
    }
}
