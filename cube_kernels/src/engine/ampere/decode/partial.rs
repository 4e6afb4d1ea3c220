//! Storing a warp's partial result, and merging several.
//!
//! A [partial result](DecodeTiles::partial) is a softmax and its weighted values, as a warp's lanes hold them. Only the
//! queries that exist are touched: with one for each head, most do not. Each warp of a cube merges some of the channels.

use crate::{
    engine::{
        ampere::tiles::DecodeTiles,
        tensor_core::{Attended, Warp, lane},
    },
    launch::{Real, real},
    tile::{GlobalTile, Registers, TileLayout, ptx},
};
use cubecl::prelude::*;

/// The most results that are merged together.
pub(super) const GROUP: u32 = 16;
/// The queries of a lane.
const ROWS: usize = 2;
/// What a lane may fill with results that it loads at once.
const BURST_REGISTERS: usize = 160;

impl DecodeTiles {
    /// Where a warp has its channels of the merged result.
    pub(super) fn merged(self) -> Registers {
        self.tiles.forward_products().o.result.chunk(0, 4 * self.merged_octets())
    }

    /// The results that a warp loads at once. A merge is a chain of waits for memory, and little else.
    fn burst(self) -> usize {
        (BURST_REGISTERS / (2 + 2 * self.merged_octets())).clamp(1, GROUP as usize)
    }

    /// For one query of each result of a burst, the softmax and then the warp's channels.
    pub(super) fn fetched(self) -> Registers {
        Registers::new("fetched", self.burst() * (2 + 2 * self.merged_octets()))
    }

    fn fetched_pair(self, member: usize, pair: usize) -> Registers {
        self.fetched().chunk(member * (1 + self.merged_octets()) + pair, 2)
    }
}

/// The first of the channels that this unit's warp merges.
#[cube]
pub(super) fn merged_channel(#[comptime] decode: DecodeTiles) -> u32 {
    UNIT_POS_X / 32 * comptime!(8 * decode.merged_octets() as u32)
}

/// The softmax of this lane's query `r`.
#[cube]
fn softmax_in(partial: GlobalTile, #[comptime] r: usize) -> u64 {
    GlobalTile::nth(
        partial.at(comptime!(r * partial.layout.rows / ROWS), 0usize),
        lane(),
        comptime!(TileLayout::floats(1, 2)),
    )
    .address
}

/// That query's values, from `channel` on.
#[cube]
fn values_in(partial: GlobalTile, #[comptime] r: usize, channel: u32) -> GlobalTile {
    GlobalTile::nth(softmax_in(partial, r), 1 + channel / 8, comptime!(TileLayout { rows: 1, ..partial.layout }))
}

/// Stores the warp's `values`, which start at `channel`. One warp of those that fill a result is `with_softmax`.
#[cube]
pub(super) fn store_partial(
    partial: GlobalTile,
    attended: &Attended,
    with_softmax: bool,
    channel: u32,
    #[comptime] values: Registers,
) {
    #[unroll]
    for r in 0..ROWS {
        if attended.has_row(r) {
            if with_softmax {
                let (max, sum) = attended.softmax.own_share(r);
                ptx::store_pair_generic(softmax_in(partial, r), max, sum);
            }
            let to = values_in(partial, r, channel);
            #[unroll]
            for octet in 0..comptime!(values.len / 4) {
                let pair = comptime!(values.chunk(octet * ROWS + r, 2));
                ptx::store_pair_generic(
                    to.at(octet, 0usize),
                    ptx::get::<Real>(pair, 0usize),
                    ptx::get::<Real>(pair, 1usize),
                );
            }
        }
    }
}

/// Partial results that lie `stride` bytes apart, in shared or in global memory.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct Group {
    pub first: u64,
    pub stride: u64,
    pub count: u32,
}

#[cube]
impl Group {
    pub fn member(&self, number: u32, #[comptime] decode: DecodeTiles) -> GlobalTile {
        GlobalTile { address: self.first + number as u64 * self.stride, layout: comptime!(decode.partial()) }
    }

    /// Loads query `r` of `burst` results, from number `done` on.
    fn fetch(&self, done: u32, #[comptime] burst: usize, #[comptime] r: usize, #[comptime] decode: DecodeTiles) {
        #[unroll]
        for member in 0..burst {
            let number = done + comptime!(member as u32);
            let (partial, exists) = (self.member(number, decode), number < self.count);
            ptx::load_pair_generic(comptime!(decode.fetched_pair(member, 0)), softmax_in(partial, r), exists);
            let values = values_in(partial, r, merged_channel(decode));
            #[unroll]
            for octet in 0..comptime!(decode.merged_octets()) {
                ptx::load_pair_generic(
                    comptime!(decode.fetched_pair(member, 1 + octet)),
                    values.at(octet, 0usize),
                    exists,
                );
            }
        }
    }

    /// As [`Self::merge`], for query `r`.
    fn merge_row(
        &self,
        attended: &mut Attended,
        #[comptime] burst: usize,
        #[comptime] r: usize,
        #[comptime] decode: DecodeTiles,
    ) {
        let (merged, fragment, scale) =
            (comptime!(decode.merged()), comptime!(attended.softmax.fragment), attended.scale);
        let softmax = &mut attended.softmax;
        softmax.clear(r);
        #[unroll]
        for octet in 0..comptime!(decode.merged_octets()) {
            ptx::clear(comptime!(merged.chunk(octet * ROWS + r, 2)));
        }
        for done in range_stepped(0u32, self.count, comptime!(burst as u32)) {
            self.fetch(done, burst, r, decode);
            let mut maxima = Sequence::<Real>::new();
            let mut sums = Sequence::<Real>::new();
            #[unroll]
            for member in 0..burst {
                let (pair, exists) =
                    (comptime!(decode.fetched_pair(member, 0)), done + comptime!(member as u32) < self.count);
                maxima.push(select(exists, ptx::get::<Real>(pair, 0usize), real(f64::NEG_INFINITY)));
                sums.push(ptx::get::<Real>(pair, 1usize));
            }
            let factors = softmax.merge::<Warp>(r, &maxima, &sums, scale);
            #[unroll]
            for column in 0..comptime!(2 * decode.merged_octets()) {
                let i = comptime!(fragment.index(r, column));
                let mut total = ptx::get::<Real>(merged, i) * softmax.correction[r];
                #[unroll]
                for member in 0..burst {
                    let pair = comptime!(decode.fetched_pair(member, 1 + column / 2));
                    total = fma(ptx::get::<Real>(pair, comptime!(column % 2)), factors[member], total);
                }
                ptx::set::<Real>(merged, i, total);
            }
        }
    }

    /// Replaces the warp's result with its channels of the merge of the group, which has `most` members at most.
    pub fn merge(&self, attended: &mut Attended, #[comptime] most: usize, #[comptime] decode: DecodeTiles) {
        #[unroll]
        for r in 0..ROWS {
            if attended.has_row(r) {
                self.merge_row(attended, comptime!(decode.burst().min(most)), r, decode);
            }
        }
    }
}
