//! The shape of a kernel for wide heads, the order in which it streams their panels, and the layout of its shared memory.

use crate::{
    engine::{
        hopper::Pipeline,
        tensor_core::{BackwardKind, BackwardProducts, Operands, statistics_tile, warp_fragment},
    },
    geometry::Tiling,
    tile::{Allocator, Buffers, Fragment, Product, Region, RegisterOperand, Registers, Swizzle, TileLayout},
};
use std::ops::Range;

/// The rows of a cube.
pub const WIDE_ROWS: usize = 64;
/// The units that compute: two warpgroups.
pub const WIDE_UNITS: usize = 256;

/// What a kernel sums.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum WideKind {
    Out,
    Dv,
    Dk,
    Dq,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct WideTiles {
    pub operands: Operands,
    pub kind: WideKind,
    /// TMA fills the ring, and the rows stay in shared memory. On Ampere they pass through the ring at every step.
    pub is_hopper: bool,
    pub columns: usize,
    /// Of the ring.
    pub stages: usize,
    /// The first panels of the rows that Hopper keeps in registers, which spares shared memory their reads.
    pub held_panels: usize,
    /// The first warpgroup computes all of S, in products that are wide enough not to wait for shared memory.
    pub has_leader: bool,
    pub packs_gqa: bool,
    /// As in [`Tiling`].
    pub slot_heads: usize,
    pub is_split: bool,
    /// The values are the first channels of the keys, whose stages stay until they have served as both.
    pub has_values_in_keys: bool,
    /// The columns are the codes of an FP8 cache, and are widened in their stage.
    pub widens: bool,
}

/// What one stage of the ring holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Chunk {
    /// Which tensor of a [`Side`]: 0 for Q and K, and 1 for dO and V.
    pub side: usize,
    /// The panels of the columns in its two places.
    pub panels: [Option<usize>; 2],
    /// The second place has the rows' panel that goes with the first.
    pub has_rows: bool,
}

/// The shared memory of a kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct WideLayout {
    /// By side, on Hopper.
    pub rows: [Buffers; 2],
    /// Each has two `panels`.
    pub stages: Region,
    pub panels: Buffers,
    /// For each warp, what it hands to the warp that has the same rows.
    pub weights: Buffers,
    /// For each warp, a [`statistics_tile`], or in forward a value for each row of each lane, to hand over.
    pub statistics: Buffers,
    pub barriers: Region,
    pub bytes: usize,
}

impl WideTiles {
    /// Of a backward kernel that has the same rows and columns.
    fn orientation(self) -> BackwardKind {
        if matches!(self.kind, WideKind::Dv | WideKind::Dk) { BackwardKind::DkDv } else { BackwardKind::Dq }
    }

    /// With PackGQA, the four lanes that share rows hold one slot.
    pub fn tiling(self) -> Tiling {
        let plain = Tiling::new(WIDE_ROWS, self.columns, self.orientation().is_transposed());
        let slot_queries = self.packs_gqa.then_some(2 / self.slot_heads);
        Tiling { slot_queries, slot_heads: self.slot_heads, is_split: self.is_split, ..plain }
    }

    /// The columns of a warpgroup's S.
    pub fn own_columns(self) -> usize {
        if self.has_leader { self.columns } else { self.columns / 2 }
    }

    /// Where those of the second warpgroup start.
    pub fn second_column(self) -> usize {
        self.own_columns() % self.columns
    }

    pub fn fragment(self) -> Fragment {
        let plain = warp_fragment(1, self.own_columns(), self.tiling().transposed);
        Fragment { row_step: if self.packs_gqa { 2 - self.slot_heads } else { 8 }, ..plain }
    }

    /// The channels of a panel.
    pub fn line(self) -> usize {
        self.operands.k.format.line()
    }

    pub fn channels(self, side: usize) -> usize {
        [self.operands.k, self.operands.v][side].channels
    }

    /// The sides whose rows and columns are multiplied: that of S, and perhaps that of dP.
    pub fn scored_sides(self) -> usize {
        if matches!(self.kind, WideKind::Dk | WideKind::Dq) { 2 } else { 1 }
    }

    /// The side whose columns are weighted and summed.
    pub fn summed_side(self) -> usize {
        2 - self.scored_sides()
    }

    /// The channels that a warpgroup sums. The second's last may lie past the tensor's.
    pub fn own_channels(self) -> usize {
        self.channels(self.summed_side()).div_ceil(2 * self.line()) * self.line()
    }

    /// The `panels` of a side, each of the first half with one of the second.
    fn pairs(self, side: usize, panels: Range<usize>) -> Vec<Chunk> {
        let (half, all) = (panels.len().div_ceil(2), self.channels(side).div_ceil(self.line()));
        let pair = |first| [first, first + half].map(|panel| (panel < panels.end.min(all)).then_some(panel));
        (panels.start..panels.start + half).map(|first| Chunk { side, panels: pair(first), has_rows: false }).collect()
    }

    /// What the sums take: a panel for each warpgroup.
    pub fn summed(self) -> Vec<Chunk> {
        let side = if self.has_values_in_keys { 0 } else { self.summed_side() };
        self.pairs(side, 0..2 * self.own_channels() / self.line())
    }

    /// What S and dP take. Keys that are values too come last, so that the ring need not hold the others behind them.
    pub fn scored(self) -> Vec<Chunk> {
        let of_side = |side| match self.channels(side).div_ceil(self.line()) {
            all if self.has_values_in_keys => [self.pairs(side, 2 * self.summed().len()..all), self.summed()].concat(),
            all if self.is_hopper => self.pairs(side, 0..all),
            all => (0..all).map(|panel| Chunk { side, panels: [Some(panel), None], has_rows: true }).collect(),
        };
        (0..self.scored_sides()).flat_map(of_side).collect()
    }

    /// All that a step loads, in order.
    pub fn chunks(self) -> Vec<Chunk> {
        [self.scored(), if self.has_values_in_keys { Vec::new() } else { self.summed() }].concat()
    }

    pub fn products(self) -> BackwardProducts {
        let [_, columns] = self.operands.sides(self.orientation());
        BackwardProducts::new(columns, 1, self.own_columns(), self.own_columns(), [self.own_channels(); 2])
    }

    /// The share of S or dP that one place of a [scored](Self::scored) chunk gives.
    pub fn score_product(self, number: usize, place: usize) -> Product {
        let (chunks, products) = (self.scored(), self.products());
        let Chunk { side, panels, .. } = chunks[number];
        let depth = self.line().min(self.channels(side) - panels[place].expect("it has a panel") * self.line());
        let accumulate = place > 0 || (number > 0 && chunks[number - 1].side == side);
        Product { depth, accumulate, ..[products.s, products.dp][side] }
    }

    /// The warp's strip of the [held](Self::held_panels) panels.
    pub fn held(self) -> Registers {
        Registers::new("held", self.held_panels * self.line() / 4)
    }

    pub fn sums(self) -> Product {
        [self.products().d_qk, self.products().dv][self.summed_side()]
    }

    /// The warp's own P or dS, and that of the other half of the columns. A leader's are all there is.
    pub fn weights(self) -> [RegisterOperand; 2] {
        let own = [self.products().ds, self.products().p][self.summed_side()];
        [own, if self.has_leader { own } else { RegisterOperand { registers: self.received(), ..own } }]
    }

    pub fn received(self) -> Registers {
        Registers::new("received", self.products().p.registers.len)
    }

    pub fn layout(self) -> WideLayout {
        let (format, warps, mut memory) = (self.operands.k.format, WIDE_UNITS / 32, Allocator::default());
        let tile = |rows, channels| TileLayout { format, rows, channels, swizzle: Swizzle::Panels };
        let rows = [0, 1].map(|side| {
            memory.tiles(tile(WIDE_ROWS, self.channels(side)), (self.is_hopper && side < self.scored_sides()).into())
        });
        let (stages, panels) = memory.repeat(self.stages, |stage| stage.tiles(tile(self.columns, self.line()), 2));
        let weights = memory.tiles(
            TileLayout::floats(self.weights()[0].registers.len / 4, 4 * 32),
            if self.has_leader { warps / 2 } else { warps },
        );
        let of_warp =
            if self.kind == WideKind::Out { TileLayout::floats(2, 32) } else { statistics_tile(self.own_columns()) };
        let statistics = memory.tiles(of_warp, warps);
        let barriers = Pipeline::allocate(&mut memory, if self.is_hopper { self.stages } else { 0 });
        WideLayout { rows, stages, panels, weights, statistics, barriers, bytes: memory.bytes }
    }
}
