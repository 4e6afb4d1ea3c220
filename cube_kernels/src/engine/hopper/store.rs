//! Writing accumulators to global memory.

use super::{
    lanes::lane,
    ptx::{self, Half, Registers},
};
use crate::launch::{Real, View};
use cubecl::prelude::*;

/// The address of a row of 16-bit values.
#[cube]
pub(super) fn row_address(view: &View, batch: i32, head: i32, row: i32) -> u64 {
    ptx::address_of(&view.buffer) + view.offset(batch, head, row) as u64 * 2
}

/// Where one row of an accumulator goes.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct Destination {
    pub batch: i32,
    pub head: i32,
    pub row: i32,
    pub exists: bool,
    /// The channel of the accumulator's first column.
    pub channel: u32,
}

/// Trades with the lane `distance` away, so that the lower lane has both `first` and the upper both `second`.
#[cube]
fn trade(first: u32, second: u32, #[comptime] distance: u32) -> (u32, u32) {
    let upper = lane() & distance != 0;
    let received = ptx::shuffle_xor::<u32>(select(upper, first, second), distance);
    (select(upper, received, first), select(upper, second, received))
}

/// Stores the unit's row `r` times `factor`. The four lanes of a row trade their pairs of columns
/// until each holds eight adjacent ones, which is one store of 16 bytes.
#[cube]
pub(super) fn store_row(
    view: &View,
    to: Destination,
    #[comptime] from: Registers,
    #[comptime] r: usize,
    factor: Real,
    #[comptime] half: Half,
) {
    let channel = to.channel + lane() % 4 * 8;
    let address = row_address(view, to.batch, to.head, to.row) + (channel * 2) as u64;
    #[unroll]
    for run in 0..comptime!(from.len / 16) {
        let mut words = Sequence::<u32>::new();
        #[unroll]
        for block in 0..4usize {
            let i = comptime!(run * 16 + block * 4 + r * 2);
            words.push(ptx::pack(
                ptx::get::<Real>(from, i) * factor,
                ptx::get::<Real>(from, comptime!(i + 1)) * factor,
                half,
            ));
        }
        let (near, far) = (trade(words[0usize], words[1usize], 1u32), trade(words[2usize], words[3usize], 1u32));
        let (even, odd) = (trade(near.0, far.0, 2u32), trade(near.1, far.1, 2u32));
        let inside = to.exists && channel + comptime!(run as u32 * 32) < view.channels as u32;
        ptx::store_quad_if(inside, address + comptime!(run as u64 * 64), even.0, odd.0, even.1, odd.1);
    }
}
