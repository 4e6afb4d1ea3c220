//! The shapes of the Ampere kernels, and the layouts of their shared memory.

use crate::{
    engine::tensor_core::{BackwardKind, BackwardProducts, ForwardProducts, Operand, Operands, statistics_tile},
    geometry::Tiling,
    tile::{Allocator, Buffers, Region, Swizzle, TileLayout},
};

/// How a cube's warps divide a step. Each has one or two strips of 16 rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct WarpTiles {
    pub operands: Operands,
    pub warps: usize,
    pub strips: usize,
    /// The warps that have the same rows, for want of registers. They split the columns of S and the channels of the
    /// gradients.
    pub warps_across: usize,
    pub columns: usize,
    pub packs_gqa: bool,
}

impl WarpTiles {
    pub fn rows(self) -> usize {
        self.warps / self.warps_across * self.strips * 16
    }

    /// The columns of a warp's S.
    pub fn own_columns(self) -> usize {
        self.columns / self.warps_across
    }

    /// With PackGQA, the four lanes that share rows hold one slot.
    pub fn tiling(self, transposed: bool) -> Tiling {
        let slot_queries = self.packs_gqa.then_some(2 * self.strips);
        Tiling { rows: self.rows(), columns: self.columns, transposed, slot_queries }
    }

    /// Whether these are the tiles of one warp among [`DecodeTiles`].
    pub fn is_decode(self) -> bool {
        self.warps == 1
    }

    /// Decoding swizzles and does not pad, because copies are up to a tenth slower where they straddle lines.
    pub fn tile(self, Operand { format, channels }: Operand, rows: usize) -> TileLayout {
        TileLayout { format, rows, channels, swizzle: if self.is_decode() { Swizzle::Lines } else { Swizzle::Padded } }
    }

    /// The bytes of one key and its value.
    pub fn column_bytes(self) -> usize {
        self.tile(self.operands.k, 1).bytes() + self.tile(self.operands.v, 1).bytes()
    }

    pub fn forward_products(self) -> ForwardProducts {
        ForwardProducts::new(self.operands, self.strips, self.columns)
    }

    /// Q, K and V.
    fn allocate(self, memory: &mut Allocator) -> [Buffers; 3] {
        let Operands { q, k, v } = self.operands;
        [(q, self.rows()), (k, self.columns), (v, self.columns)].map(|(of, rows)| memory.tiles(self.tile(of, rows), 1))
    }

    /// The shared memory of the forward kernel, and its bytes.
    pub fn forward_layout(self) -> ([Buffers; 3], usize) {
        let mut memory = Allocator::default();
        (self.allocate(&mut memory), memory.bytes)
    }
}

/// A cube with so few rows that it waits for memory. Each warp has all the rows, and buffers of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct DecodeTiles {
    /// Of one warp.
    pub tiles: WarpTiles,
    pub warps: usize,
}

impl DecodeTiles {
    /// The octets of channels that each warp takes when partial results are merged. The last may lie past the output's.
    pub fn merged_octets(self) -> usize {
        self.tiles.operands.v.channels.div_ceil(8 * self.warps)
    }

    /// A partial result. A row holds a pair of floats for each lane. For each of a lane's two queries, there is a row
    /// for its maximum and sum, and then one for each octet of O.
    pub fn partial(self) -> TileLayout {
        TileLayout::floats(2 * (1 + self.warps * self.merged_octets()), 2 * 32)
    }

    /// The piece of each warp, its tiles, and the bytes of all. A warp's partial result later takes the tiles' place.
    pub fn layout(self) -> (Region, [Buffers; 3], usize) {
        let mut memory = Allocator::default();
        let (warps, tiles) = memory.repeat(self.warps, |own| {
            let tiles = self.tiles.allocate(own);
            own.overlay(self.partial());
            tiles
        });
        (warps, tiles, memory.bytes)
    }
}

/// The shape of a backward kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct WarpBackward {
    pub tiles: WarpTiles,
    pub kind: BackwardKind,
    /// Steps that can be in shared memory at once: one or two.
    pub stages: usize,
}

/// The shared memory of a backward kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct BackwardLayout {
    pub row_qk: Buffers,
    pub row_vo: Buffers,
    /// Each holds the next three.
    pub stages: Region,
    pub qk: Buffers,
    pub vo: Buffers,
    pub statistics: Buffers,
    /// These two exist as far as the warps exchange them.
    pub ds: Buffers,
    pub p: Buffers,
    pub bytes: usize,
}

impl WarpBackward {
    pub fn tiling(self) -> Tiling {
        self.tiles.tiling(self.kind.is_transposed())
    }

    pub fn shares_rows(self) -> bool {
        self.tiles.warps_across > 1
    }

    /// Whether a warp needs the dS of other warps.
    pub fn exchanges_ds(self) -> bool {
        self.shares_rows() || self.kind.accumulates_dq()
    }

    pub fn products(self) -> BackwardProducts {
        let (tiles, [_, columns]) = (self.tiles, self.tiles.operands.sides(self.kind));
        let own_channels = columns.map(|operand| operand.channels / tiles.warps_across);
        BackwardProducts::new(columns, tiles.strips, tiles.columns, tiles.own_columns(), own_channels)
    }

    pub fn layout(self) -> BackwardLayout {
        let (tiles, [rows, columns], mut memory) =
            (self.tiles, self.tiles.operands.sides(self.kind), Allocator::default());
        let [row_qk, row_vo] = rows.map(|operand| memory.tiles(tiles.tile(operand, tiles.rows()), 1));
        let (stages, ([qk, vo], statistics)) = memory.repeat(self.stages, |stage| {
            let operands = columns.map(|operand| stage.tiles(tiles.tile(operand, tiles.columns), 1));
            (operands, stage.tiles(statistics_tile(tiles.columns), self.kind.is_transposed().into()))
        });
        let [ds, p] = [(columns[0], self.exchanges_ds()), (columns[1], self.shares_rows())].map(|(with, exists)| {
            memory.tiles(tiles.tile(Operand { channels: tiles.columns, ..with }, tiles.rows()), exists.into())
        });
        BackwardLayout { row_qk, row_vo, stages, qk, vo, statistics, ds, p, bytes: memory.bytes }
    }
}
