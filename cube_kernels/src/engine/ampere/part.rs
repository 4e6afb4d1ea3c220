//! Storing a warp's unfinished result, and adding up several.
//!
//! A *part* is a softmax and its weighted values, stored row by row as a warp's lanes hold them. Only rows that are
//! `live` are touched: with one query for each head, most are not. Each warp of a cube adds up a run of the channels.

use crate::{
    algorithm::{Scale, Softmax},
    engine::tensor_core::{
        lanes::{Warp, lane},
        ptx::{self, Registers},
    },
    launch::{Real, real},
    plan::Streams,
};
use cubecl::prelude::*;

/// The most parts that are added up together.
pub(super) const GROUP: u32 = 16;
/// The rows of a lane.
const ROWS: usize = 2;
/// Two registers of each lane.
const PAIR_BYTES: u64 = 32 * 8;
/// What a lane may fill with parts that it has asked for at once.
const BURST_REGISTERS: usize = 160;

impl Streams {
    /// Where a warp has its run of the joined channels.
    pub(super) fn joined(self) -> Registers {
        self.tiles.output().result.chunk(0, self.joined_channels() / 2)
    }

    fn joined_octets(self) -> usize {
        self.joined_channels() / 8
    }

    /// The parts that a warp asks for at once. A join is a chain of waits for memory, and little else.
    fn burst(self) -> usize {
        (BURST_REGISTERS / (2 + 2 * self.joined_octets())).clamp(1, GROUP as usize)
    }

    /// For one row of each part of a burst, the softmax and then the warp's channels.
    pub(super) fn fetched(self) -> Registers {
        Registers::new("fetched", self.burst() * (2 + 2 * self.joined_octets()))
    }

    fn fetched_pair(self, slot: usize, pair: usize) -> Registers {
        self.fetched().chunk(slot * (1 + self.joined_octets()) + pair, 2)
    }
}

/// The first of the channels that this unit's warp joins.
#[cube]
pub(super) fn own_channel(#[comptime] streams: Streams) -> u32 {
    UNIT_POS_X / 32 * comptime!(streams.joined_channels() as u32)
}

/// Where a part has the softmax of this lane's row `r`.
#[cube]
fn softmax_in(part: u64, #[comptime] r: usize, #[comptime] streams: Streams) -> u64 {
    part + comptime!((r * streams.part_bytes() / ROWS) as u64) + lane() as u64 * 8
}

/// Where it has that row's values in the octet that starts at `channel`.
#[cube]
fn values_in(part: u64, channel: u32, #[comptime] r: usize, #[comptime] streams: Streams) -> u64 {
    softmax_in(part, r, streams) + (1 + channel / 8) as u64 * PAIR_BYTES
}

/// Stores the warp's `values`, which start at `channel`. One warp of those that fill a part is `with_softmax`.
#[cube]
pub(super) fn store_part(
    part: u64,
    softmax: &Softmax,
    with_softmax: bool,
    live: i32,
    channel: u32,
    #[comptime] values: Registers,
    #[comptime] streams: Streams,
) {
    let layout = comptime!(softmax.layout);
    #[unroll]
    for r in 0..ROWS {
        if comptime!(r as i32) < live {
            if with_softmax {
                let (max, sum) = softmax.own_share(r);
                ptx::store_pair_anywhere(softmax_in(part, r, streams), max, sum);
            }
            let to = values_in(part, channel, r, streams);
            #[unroll]
            for octet in 0..comptime!(values.len / 4) {
                let (i, address) = (comptime!(layout.index(r, 2 * octet)), to + comptime!(octet as u64 * PAIR_BYTES));
                ptx::store_pair_anywhere(
                    address,
                    ptx::get::<Real>(values, i),
                    ptx::get::<Real>(values, comptime!(i + 1)),
                );
            }
        }
    }
}

/// Parts that lie `spacing` bytes apart.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct Group {
    pub first: u64,
    pub spacing: u64,
    pub count: u32,
}

#[cube]
impl Group {
    /// Loads row `r` of `burst` parts, from number `done` on.
    fn fetch(&self, done: u32, #[comptime] burst: usize, #[comptime] r: usize, #[comptime] streams: Streams) {
        #[unroll]
        for slot in 0..burst {
            let number = done + comptime!(slot as u32);
            let (part, exists) = (self.first + number as u64 * self.spacing, number < self.count);
            ptx::load_pair_anywhere(comptime!(streams.fetched_pair(slot, 0)), softmax_in(part, r, streams), exists);
            let values = values_in(part, own_channel(streams), r, streams);
            #[unroll]
            for octet in 0..comptime!(streams.joined_octets()) {
                let pair = comptime!(streams.fetched_pair(slot, 1 + octet));
                ptx::load_pair_anywhere(pair, values + comptime!(octet as u64 * PAIR_BYTES), exists);
            }
        }
    }

    /// As [`Self::join`], for row `r`.
    fn gather(
        &self,
        softmax: &mut Softmax,
        scale: Scale,
        #[comptime] burst: usize,
        #[comptime] r: usize,
        #[comptime] streams: Streams,
    ) {
        let (joined, layout) = (comptime!(streams.joined()), comptime!(softmax.layout));
        softmax.clear(r);
        #[unroll]
        for octet in 0..comptime!(streams.joined_octets()) {
            ptx::clear(comptime!(joined.chunk(layout.index(r, 2 * octet) / 2, 2)));
        }
        for done in range_stepped(0u32, self.count, comptime!(burst as u32)) {
            self.fetch(done, burst, r, streams);
            let mut maxima = Sequence::<Real>::new();
            let mut sums = Sequence::<Real>::new();
            #[unroll]
            for slot in 0..burst {
                let (pair, exists) =
                    (comptime!(streams.fetched_pair(slot, 0)), done + comptime!(slot as u32) < self.count);
                maxima.push(select(exists, ptx::get::<Real>(pair, 0usize), real(f64::NEG_INFINITY)));
                sums.push(ptx::get::<Real>(pair, 1usize));
            }
            let factors = softmax.absorb::<Warp>(r, &maxima, &sums, scale);
            #[unroll]
            for column in 0..comptime!(2 * streams.joined_octets()) {
                let i = comptime!(layout.index(r, column));
                let mut total = ptx::get::<Real>(joined, i) * softmax.correction[r];
                #[unroll]
                for slot in 0..burst {
                    let pair = comptime!(streams.fetched_pair(slot, 1 + column / 2));
                    total = fma(ptx::get::<Real>(pair, comptime!(column % 2)), factors[slot], total);
                }
                ptx::set::<Real>(joined, i, total);
            }
        }
    }

    /// Replaces the warp's result with its channels of the join of the parts, of which there are `most` at most.
    pub fn join(
        &self,
        softmax: &mut Softmax,
        scale: Scale,
        live: i32,
        #[comptime] most: usize,
        #[comptime] streams: Streams,
    ) {
        #[unroll]
        for r in 0..ROWS {
            if comptime!(r as i32) < live {
                self.gather(softmax, scale, comptime!(streams.burst().min(most)), r, streams);
            }
        }
    }
}
