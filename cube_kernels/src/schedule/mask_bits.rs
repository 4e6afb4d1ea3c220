//! A costly mask as bits, so that no head and no pass evaluates it again.
//!
//! Only a cell that the mask cuts has bits, in a slot of a bounded pool. If the pool runs out, the block lists say
//! which tiles must evaluate the mask after all.

use crate::{
    geometry::{CELL, Segment},
    launch::{Binding, Buffer, DeviceTensor},
};
use cubecl::prelude::*;

/// The bits of a cell's class: the mask keeps a pair in it, and it hides one.
pub const KEEPS: u32 = 1;
pub const HIDES: u32 = 2;
/// It hides a pair that [`MaskBits`] do not know of.
pub const EVALUATES: u32 = 4;
pub const CLASS_BITS: u32 = 3;

/// The words of one row of a cell.
pub const ROW_WORDS: usize = CELL / 32;
/// A slot has the rows of its cell, and then its columns.
pub const SLOT_WORDS: usize = 2 * CELL * ROW_WORDS;

/// Absent for a mask that is cheap to evaluate.
#[derive(CubeType, CubeLaunch)]
pub struct MaskBits {
    /// `[batch, heads, query cells, key cells]`: a cell's class, and above that its slot.
    cells: Buffer,
    pool: Buffer,
    /// Zero if the mask is the same for all.
    batch_stride: u32,
    head_stride: u32,
    query_cells: u32,
    key_cells: u32,
}

impl MaskBits {
    pub fn bind(tensors: Option<&[DeviceTensor; 2]>) -> MaskBitsLaunch {
        let Some([cells, pool]) = tensors else {
            return MaskBitsLaunch::new(Binding::absent(), Binding::absent(), 0, 0, 0, 0);
        };
        let [batch_stride, head_stride] =
            [0, 1].map(|axis| if cells.shape[axis] == 1 { 0 } else { cells.strides[axis] as u32 });
        let (query_cells, key_cells) = (cells.shape[2] as u32, cells.shape[3] as u32);
        MaskBitsLaunch {
            cells: Binding::read(cells),
            pool: Binding::read(pool),
            batch_stride,
            head_stride,
            query_cells,
            key_cells,
        }
    }
}

/// The bits of one head of one batch entry.
#[derive(CubeType)]
pub struct MatrixBits {
    cells: Buffer,
    pool: Buffer,
    first: u32,
    query_cells: u32,
    key_cells: u32,
}

#[cube]
impl MaskBits {
    pub fn of(&self, segment: Segment, head: i32) -> MatrixBits {
        let first = segment.batch as u32 * self.batch_stride + head as u32 * self.head_stride;
        let (query_cells, key_cells) = (self.query_cells, self.key_cells);
        MatrixBits { cells: self.cells.alias(), pool: self.pool.alias(), first, query_cells, key_cells }
    }
}

#[cube]
impl MatrixBits {
    pub fn is_bound(&self) -> comptime_type!(bool) {
        self.cells.is_bound()
    }

    /// The word of the cell that holds a row and a column, or of the nearest cell.
    pub fn cell(&self, row: i32, column: i32, #[comptime] transposed: bool) -> u32 {
        let (query, key) = if transposed { (column, row) } else { (row, column) };
        let down = min(query as u32 / comptime!(CELL as u32), self.query_cells - 1);
        let across = min(key as u32 / comptime!(CELL as u32), self.key_cells - 1);
        self.cells.load::<u32>((self.first + down * self.key_cells + across) as usize)
    }

    /// A row's bits in that `cell`, from `column` to the end of its word. They are set where the mask may keep a pair.
    pub fn row(&self, cell: u32, row: i32, column: i32, #[comptime] transposed: bool) -> u32 {
        let line = row as u32 % comptime!(CELL as u32) + comptime!(if transposed { CELL as u32 } else { 0 });
        let word = line * comptime!(ROW_WORDS as u32) + column as u32 % comptime!(CELL as u32) / 32;
        let bits = self.pool.load::<u32>(((cell >> CLASS_BITS) * comptime!(SLOT_WORDS as u32) + word) as usize);
        let has_bits = cell & (KEEPS | HIDES | EVALUATES) == KEEPS | HIDES;
        select(has_bits, bits, select(cell & KEEPS != 0, u32::MAX, 0u32)) >> (column as u32 % 32)
    }
}
