//! The shapes of the Ampere kernels, and the layouts of their shared memory.

use crate::{
    engine::tensor_core::{
        BackwardKind, BackwardProducts, ForwardProducts, Operand, Operands, statistics_tile, warp_fragment,
    },
    geometry::Tiling,
    tile::{Allocator, Buffers, Format, Fragment, LINE_BYTES, Region, Swizzle, TileLayout},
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
    /// As in [`Tiling`].
    pub slot_heads: usize,
    pub is_split: bool,
    /// Whether tiles are swizzled where they can be, and not padded.
    pub swizzles: bool,
    pub pipeline: Mainloop,
    /// A forward kernel tests if a step has raised any maximum before it rescales O.
    pub rescales_lazily: bool,
    /// Of the bias, if it is loaded as tiles.
    pub bias: Option<Format>,
    /// Only for an FP8 cache.
    pub widening: Option<Widening>,
}

/// Where the codes of an FP8 cache become operands.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Widening {
    /// Once for all warps, in the tile.
    InPlace,
    /// On their way into a product, to 16 bits. The tile stays small, and its rows' scales lie beside it.
    InRegisters,
}

/// How a forward kernel's loads overlap its products.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Mainloop {
    /// V arrives during the scores, and the next K during the rest.
    Alternating,
    /// The same, but the first V comes with the first K, since there is little else to wait for.
    Short,
    /// These are the tiles of one warp among [`DecodeTiles`].
    Decode,
}

/// The tiles of a forward kernel's cube, or of one decoding warp.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ForwardBuffers {
    pub q: Buffers,
    pub k: Buffers,
    pub v: Buffers,
    /// Those of K and those of V, if they are widened in registers.
    pub scales: Buffers,
    pub bias: Buffers,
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
        let slot_queries = self.packs_gqa.then_some(2 * self.strips / self.slot_heads);
        Tiling {
            slot_queries,
            slot_heads: self.slot_heads,
            is_split: self.is_split,
            ..Tiling::new(self.rows(), self.columns, transposed)
        }
    }

    pub fn is_decode(self) -> bool {
        self.pipeline == Mainloop::Decode
    }

    pub fn tile(self, Operand { format, channels }: Operand, rows: usize) -> TileLayout {
        // Copies are up to a tenth slower where padding makes them straddle lines. A swizzle needs whole lines or a
        // half, and a power of two of them for warps to start anywhere among its channels.
        let is_half = format.size() <= 2 && 2 * channels == format.line();
        let fills_lines = channels >= format.line()
            && (channels.is_power_of_two() || self.is_decode() && channels % format.line() == 0);
        let swizzle = match self.swizzles && (fills_lines || is_half) {
            true => Swizzle::Lines,
            // Rows that lie as they do in a page are copied line by line, which gains more than conflicts of banks cost,
            // unless long rows all start in the same two banks.
            false if self.is_decode() && (channels < format.line() || 2 * channels % format.line() != 0) => {
                Swizzle::None
            }
            false => Swizzle::Padded,
        };
        TileLayout { format, rows, channels, swizzle }
    }

    pub fn forward_products(self) -> ForwardProducts {
        ForwardProducts::new(self.operands, self.strips, self.columns)
    }

    /// The scores that a unit of a forward kernel holds. With PackGQA, its rows are the queries of a slot.
    pub fn forward_fragment(self) -> Fragment {
        Fragment {
            row_step: if self.packs_gqa { 2 - self.slot_heads } else { 8 },
            ..warp_fragment(self.strips, self.columns, false)
        }
    }

    /// The keys or the values, as their tile holds them.
    pub fn held(self, operand: Operand) -> Operand {
        if self.widening == Some(Widening::InRegisters) { Operand { format: Format::E4m3, ..operand } } else { operand }
    }

    fn allocate(self, memory: &mut Allocator) -> ForwardBuffers {
        let Operands { q, k, v } = self.operands;
        let [q, k, v] = [(q, self.rows()), (self.held(k), self.columns), (self.held(v), self.columns)]
            .map(|(of, rows)| memory.tiles(self.tile(of, rows), 1));
        let scales = if self.widening == Some(Widening::InRegisters) { 2 } else { 0 };
        let scales = memory.tiles(TileLayout::floats(1, self.columns), scales);
        ForwardBuffers { q, k, v, scales, bias: self.allocate_bias(memory, false) }
    }

    /// Its rows are queries, in a `transposed` kernel too.
    fn allocate_bias(self, memory: &mut Allocator, transposed: bool) -> Buffers {
        let (rows, channels) = self.tiling(transposed).orient(self.rows(), self.columns);
        let layout = TileLayout { format: self.bias.unwrap_or(Format::F32), rows, channels, swizzle: Swizzle::Padded };
        memory.tiles(layout, self.bias.is_some().into())
    }

    /// The shared memory of the forward kernel, and its bytes.
    pub fn forward_layout(self) -> (ForwardBuffers, usize) {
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
    pub fn layout(self) -> (Region, ForwardBuffers, usize) {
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
    /// The card adds four floats at once, as those from Hopper on do.
    pub has_vector_adds: bool,
}

/// The shared memory of a backward kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct BackwardLayout {
    pub row_qk: Buffers,
    pub row_vo: Buffers,
    /// Each holds the next four.
    pub stages: Region,
    pub qk: Buffers,
    pub vo: Buffers,
    pub statistics: Buffers,
    pub bias: Buffers,
    /// These two exist as far as the warps exchange them.
    pub ds: Buffers,
    pub p: Buffers,
    pub bytes: usize,
}

impl WarpBackward {
    pub fn tiling(self) -> Tiling {
        self.tiles.tiling(self.kind.is_transposed())
    }

    /// The scores that a unit holds.
    pub fn fragment(self) -> Fragment {
        warp_fragment(self.tiles.strips, self.tiles.own_columns(), self.kind.is_transposed())
    }

    pub fn shares_rows(self) -> bool {
        self.tiles.warps_across > 1
    }

    /// Whether a warp needs the dS of other warps.
    pub fn exchanges_ds(self) -> bool {
        self.shares_rows() || self.kind.multiplies_dq()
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
        let (stages, ([qk, vo], statistics, bias)) = memory.repeat(self.stages, |stage| {
            let operands = columns.map(|operand| stage.tiles(tiles.tile(operand, tiles.columns), 1));
            let statistics = stage.tiles(statistics_tile(tiles.columns), self.kind.is_transposed().into());
            (operands, statistics, tiles.allocate_bias(stage, true))
        });
        let [ds, p] = [(columns[0], self.exchanges_ds()), (columns[1], self.shares_rows())].map(|(with, exists)| {
            let layout = tiles.tile(Operand { channels: tiles.columns, ..with }, tiles.rows());
            // Padding would add a quarter to rows of half a line. One tile has no registers left for a swizzle.
            let is_swizzled = layout.pitch() < LINE_BYTES && self.kind != BackwardKind::OneTile;
            let swizzle = if is_swizzled { layout.swizzle } else { Swizzle::Padded };
            memory.tiles(TileLayout { swizzle, ..layout }, exists.into())
        });
        BackwardLayout { row_qk, row_vo, stages, qk, vo, statistics, bias, ds, p, bytes: memory.bytes }
    }
}
