//! The shapes of the Hopper kernels, and the layouts of their shared memory.

use super::pipeline::{ItemQueue, Pipeline, QueueLayout};
use crate::{
    engine::tensor_core::{
        BackwardKind, BackwardProducts, ForwardProducts, Operand, Operands, statistics_tile, warp_fragment,
    },
    geometry::Tiling,
    tile::{Allocator, Buffers, Format, Fragment, Region, Swizzle, TileLayout},
};

/// The rows of a warpgroup's products.
pub const GROUP_ROWS: usize = 64;
/// The channels of a panel of 16-bit values.
pub const PANEL: usize = 64;
/// The consumer warpgroups of a backward kernel.
pub const BACKWARD_GROUPS: usize = 2;

/// With PackGQA, a warp's strip is a slot.
pub const STRIP: usize = 16;

/// With eight bits, the keys of a step. They are one line of the transposed values.
pub const SCALED_KEYS: usize = 128;

/// The scales that a step's keys share, or its values: one for each lane of a row, or for each panel.
pub const SCALE_WORDS: usize = 4;

/// With eight bits, weights are two to this power too large, since e4m3 has nothing between zero and 2^-9. What is left of
/// its range lets a row's maximum lag.
pub const HEADROOM: u32 = 7;

/// The channels that a tile has in shared memory. Products skip those past an operand's own.
pub fn width(operand: Operand) -> usize {
    operand.channels.next_multiple_of(PANEL)
}

fn panels(operand: Operand, rows: usize) -> TileLayout {
    TileLayout { format: operand.format, rows, channels: width(operand), swizzle: Swizzle::Panels }
}

/// The shape of the forward kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ForwardTiles {
    pub operands: Operands,
    /// Consumer warpgroups, of 64 queries each.
    pub groups: usize,
    /// Keys in one step.
    pub keys: usize,
    /// Items whose queries can be in shared memory at once.
    pub q_stages: usize,
    /// Steps that can be in shared memory at once.
    pub kv_stages: usize,
    /// Whether the output leaves through shared memory.
    pub has_tma_store: bool,
    /// Whether its tiles pack GQA, and may be split.
    pub packs_gqa: bool,
    /// The two cubes of a cluster have neighbouring tiles of one head. Each loads half of every K and V for both.
    pub is_paired: bool,
    /// The producer widens the codes of an FP8 cache, in place of TMA's loads.
    pub widens: bool,
    /// Of the bias, if it is loaded as tiles.
    pub bias: Option<Format>,
}

/// The shared memory of the forward kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ForwardLayout {
    /// Each holds a tile of Q for each warpgroup.
    pub q_stages: Region,
    pub q: Buffers,
    pub k: Buffers,
    /// With eight bits, its rows are channels.
    pub v: Buffers,
    pub bias: Buffers,
    /// With eight bits, the scales that come and go with K and with V.
    pub k_scales: Buffers,
    pub v_scales: Buffers,
    /// If several warps produce, where they learn their next item.
    pub next_items: Region,
    /// A strip for each consumer warp.
    pub out: Buffers,
    /// One for each warpgroup, so that it can start an item before the others have ended theirs.
    pub queues: Region,
    pub queue: QueueLayout,
    pub k_barriers: Region,
    pub v_barriers: Region,
    pub bytes: usize,
}

impl ForwardTiles {
    pub fn tiling(self) -> Tiling {
        let (slot_queries, is_split) = (self.packs_gqa.then_some(STRIP), self.packs_gqa);
        Tiling { slot_queries, is_split, ..Tiling::new(GROUP_ROWS * self.groups, self.keys, false) }
    }

    /// Of a cluster.
    pub fn cubes(self) -> usize {
        if self.is_paired { 2 } else { 1 }
    }

    /// At the widest heads the softmax is too short beside the products for ping-pong to pay.
    pub fn has_ping_pong(self) -> bool {
        width(self.operands.k) + width(self.operands.v) < 512 || self.operands.has_eight_bits()
    }

    /// Whether the `P V` of a step runs beside the next step's softmax. With eight bits it has sums of its own, and wide
    /// ones leave no registers for that.
    pub fn overlaps(self) -> bool {
        !self.operands.has_eight_bits() || self.operands.v.channels <= 2 * PANEL
    }

    /// Whether O is so large that it pays to test if a step has raised any maximum.
    pub fn rescales_lazily(self) -> bool {
        width(self.operands.v) > 128
    }

    pub fn fragment(self) -> Fragment {
        warp_fragment(1, self.keys, false)
    }

    pub fn products(self) -> ForwardProducts {
        ForwardProducts::new(self.operands, 1, self.keys)
    }

    pub fn layout(self) -> ForwardLayout {
        let (Self { operands, groups, .. }, mut memory) = (self, Allocator::default());
        let (q_stages, q) = memory.repeat(self.q_stages, |stage| stage.tiles(panels(operands.q, GROUP_ROWS), groups));
        let v = match operands.has_eight_bits() {
            true => panels(Operand { channels: self.keys, ..operands.v }, operands.v.channels),
            false => panels(operands.v, self.keys),
        };
        let [k, v] = [panels(operands.k, self.keys), v].map(|tile| memory.tiles(tile, self.kv_stages));
        let keys = Operand { format: self.bias.unwrap_or(operands.k.format), channels: self.keys };
        let bias = memory.tiles(panels(keys, GROUP_ROWS * groups), self.bias.map_or(0, |_| self.kv_stages));
        let out = memory.tiles(panels(operands.out(), STRIP), if self.has_tma_store { 4 * groups } else { 0 });
        let (queues, queue) = memory.repeat(groups, |own| ItemQueue::allocate(own, self.q_stages));
        let [k_barriers, v_barriers] = [(); 2].map(|()| Pipeline::allocate(&mut memory, self.kv_stages));
        let scaled = if operands.has_eight_bits() { self.kv_stages } else { 0 };
        let [k_scales, v_scales] =
            [self.keys + SCALE_WORDS, SCALE_WORDS].map(|len| memory.tiles(TileLayout::floats(1, len), scaled));
        let next_items = memory.words(1, if self.widens { 2 } else { 0 });
        ForwardLayout {
            q_stages,
            q,
            k,
            v,
            bias,
            k_scales,
            v_scales,
            next_items,
            out,
            queues,
            queue,
            k_barriers,
            v_barriers,
            bytes: memory.bytes,
        }
    }
}

/// The shape of a backward kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct BackwardTiles {
    pub operands: Operands,
    pub kind: BackwardKind,
    /// What a cube owns: 64 for each warpgroup, or 64 that both share.
    pub rows: usize,
    /// In one step.
    pub columns: usize,
    /// Items whose rows can be in shared memory at once.
    pub row_stages: usize,
    pub is_split: bool,
    /// Of the bias, if it is loaded as tiles.
    pub bias: Option<Format>,
}

/// The shared memory of a backward kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct BackwardLayout {
    /// These two come with an item of `queue`.
    pub row_qk: Buffers,
    pub row_vo: Buffers,
    /// These four have a tile for each stage of the pipeline with `barriers`.
    pub qk: Buffers,
    pub vo: Buffers,
    pub statistics: Buffers,
    pub bias: Buffers,
    /// Two, used in turn. Each holds dS and P as far as the warpgroups exchange them, with the step's columns for rows.
    pub exchanges: Region,
    pub ds: Buffers,
    pub p: Buffers,
    pub queue: QueueLayout,
    pub barriers: Region,
    /// If dQ lags, an mbarrier with one phase for each step.
    pub ds_barrier: Region,
    pub bytes: usize,
}

impl BackwardTiles {
    pub fn tiling(self) -> Tiling {
        Tiling { is_split: self.is_split, ..Tiling::new(self.rows, self.columns, self.kind.is_transposed()) }
    }

    /// An operand's channels in shared memory. Warpgroups that split them each get whole panels.
    pub fn width(self, operand: Operand) -> usize {
        operand.channels.next_multiple_of(if self.shares_rows() { BACKWARD_GROUPS * PANEL } else { PANEL })
    }

    /// Whether the warpgroups have the same rows, for want of registers. They then split the columns of S and the
    /// channels of the gradients.
    pub fn shares_rows(self) -> bool {
        self.rows == GROUP_ROWS
    }

    /// Whether each step's dQ is computed in the next step, so that neither warpgroup waits for the other's dS.
    pub fn dq_lags(self) -> bool {
        self.kind.accumulates_dq() && !self.shares_rows()
    }

    /// The rows and the columns of S that lie before those of the second warpgroup.
    pub fn second_corner(self) -> (usize, usize) {
        if self.shares_rows() { (0, self.columns / 2) } else { (GROUP_ROWS, 0) }
    }

    /// The columns of a warpgroup's S.
    pub fn own_columns(self) -> usize {
        self.columns - self.second_corner().1
    }

    /// The scores that a unit holds.
    pub fn fragment(self) -> Fragment {
        warp_fragment(1, self.own_columns(), self.kind.is_transposed())
    }

    pub fn products(self) -> BackwardProducts {
        let [_, columns] = self.operands.sides(self.kind);
        let own_channels =
            columns.map(|operand| if self.shares_rows() { self.width(operand) / 2 } else { operand.channels });
        BackwardProducts::new(columns, 1, self.columns, self.own_columns(), own_channels)
    }

    pub fn layout(self) -> BackwardLayout {
        let ([rows, columns], mut memory) = (self.operands.sides(self.kind), Allocator::default());
        // Warpgroups that do not wait for each other drift apart, and hold on to two stages.
        let stages = if self.dq_lags() { 3 } else { 2 };
        let tile = |operand, rows| panels(Operand { channels: self.width(operand), ..operand }, rows);
        let [row_qk, row_vo] = rows.map(|operand| memory.tiles(tile(operand, self.rows), self.row_stages));
        let [qk, vo] = columns.map(|operand| memory.tiles(tile(operand, self.columns), stages));
        let exchanged =
            [(columns[0], self.shares_rows() || self.kind.accumulates_dq()), (columns[1], self.shares_rows())];
        let (exchanges, [ds, p]) = memory.repeat(2, |own| {
            exchanged.map(|(with, exists)| {
                own.tiles(panels(Operand { channels: self.rows, ..with }, self.columns), exists.into())
            })
        });
        let keys = Operand { format: self.bias.unwrap_or(columns[0].format), channels: self.rows };
        let bias = memory.tiles(panels(keys, self.columns), self.bias.map_or(0, |_| stages));
        let statistics =
            memory.tiles(statistics_tile(self.columns), if self.kind.is_transposed() { stages } else { 0 });
        let (queue, barriers) =
            (ItemQueue::allocate(&mut memory, self.row_stages), Pipeline::allocate(&mut memory, stages));
        let (ds_barrier, bytes) = (memory.words(2, 1), memory.bytes);
        BackwardLayout {
            row_qk,
            row_vo,
            qk,
            vo,
            statistics,
            bias,
            exchanges,
            ds,
            p,
            queue,
            barriers,
            ds_barrier,
            bytes,
        }
    }
}
