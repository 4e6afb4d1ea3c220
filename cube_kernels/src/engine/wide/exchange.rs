//! What the two warps that have the same rows hand to each other. A lane trades with the lane of the same number.

use super::tiles::WideTiles;
use crate::{
    engine::tensor_core::{lane, warp_in_group},
    launch::Real,
    tile::{Buffers, SharedMemory, Tile, ptx},
};
use cubecl::prelude::*;

/// The first of four named barriers, one for each strip.
const STRIP_BARRIER: u32 = 8;

#[derive(CubeType)]
pub(super) struct Exchange {
    pub shared: SharedMemory,
    #[cube(comptime)]
    pub tiles: WideTiles,
}

#[cube]
impl Exchange {
    /// Waits for the other warp.
    pub fn sync_strip(&self) {
        ptx::warp_pair_sync(STRIP_BARRIER + warp_in_group(), comptime!(self.tiles.has_leader));
    }

    /// This warp's tile of `buffers`, and the other warp's.
    pub fn tiles_of(&self, #[comptime] buffers: Buffers) -> (Tile, Tile) {
        (self.shared.tile(buffers, UNIT_POS_X / 32), self.shared.tile(buffers, (UNIT_POS_X / 32) ^ 4))
    }

    /// Trades a value of each of the unit's rows. The warps must meet between two such trades.
    pub fn trade_rows(&self, values: &Sequence<Real>) -> Sequence<Real> {
        let (own, other) = self.tiles_of(comptime!(self.tiles.layout().statistics));
        #[unroll]
        for r in 0..values.len() {
            ptx::store_own_shared(own.from(0u32, lane()).at(r, 0usize), u32::reinterpret(f32::cast_from(values[r])));
        }
        self.sync_strip();
        let mut received = Sequence::<Real>::new();
        #[unroll]
        for r in 0..values.len() {
            received.push(ptx::load_shared::<Real>(other.from(0u32, lane()).at(r, 0usize)));
        }
        received
    }

    /// Leaves a step's [weights](WideTiles::weights) for the other warp. The warps must have met since it read the last.
    pub fn send_weights(&self) {
        let (own, sent) =
            (self.tiles_of(comptime!(self.tiles.layout().weights)).0, comptime!(self.tiles.weights()[0].registers));
        #[unroll]
        for quad in 0..comptime!(sent.len / 4) {
            ptx::store_shared_registers(own.from(0u32, lane() * 4).at(quad, 0usize), comptime!(sent.chunk(quad, 4)));
        }
    }

    /// Waits for the other warp's weights.
    pub fn receive_weights(&self) {
        let (other, received) =
            (self.tiles_of(comptime!(self.tiles.layout().weights)).1, comptime!(self.tiles.weights()[1].registers));
        self.sync_strip();
        #[unroll]
        for quad in 0..comptime!(received.len / 4) {
            ptx::load_shared_registers(
                comptime!(received.chunk(quad, 4)),
                other.from(0u32, lane() * 4).at(quad, 0usize),
            );
        }
    }
}
