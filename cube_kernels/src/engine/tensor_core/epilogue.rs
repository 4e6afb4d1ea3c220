//! The epilogue: writing accumulators from registers to global memory.

use super::{
    products::BackwardProducts,
    warp::{Warp, first_column, lane},
};
use crate::{
    algorithm::{Output, Partials, Scale, Softmax},
    engine::common::Side,
    geometry::{Bounds, KernelParams, Segment, Tiling},
    launch::{Real, View, real},
    rule::Site,
    schedule::{Slot, WorkItem},
    tile::{Fragment, Registers, ptx},
};
use cubecl::prelude::*;

/// Where one row of an accumulator goes.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct Destination {
    pub batch: i32,
    pub head: i32,
    pub row: i32,
    pub exists: bool,
    /// The channel of the accumulator's first column.
    pub channel: u32,
}

#[cube]
impl Destination {
    /// For a gradient of one of the item's rows.
    pub fn new(item: WorkItem, row: i32, channel: u32, #[comptime] tiling: Tiling) -> Destination {
        let (segment, is_key) = (item.segment, comptime!(tiling.transposed));
        let head = if comptime!(tiling.is_split) { item.partial } else { item.head };
        let exists = (is_key || row >= 0) && row < segment.rows(is_key);
        Destination { batch: segment.batch, head, row: segment.origin(is_key) + row, exists, channel }
    }
}

/// Trades with the lane `distance` away, so that the lower lane has both `first` and the upper both `second`.
#[cube]
fn trade(first: u32, second: u32, #[comptime] distance: u32) -> (u32, u32) {
    let upper = lane() & distance != 0;
    let received = ptx::shuffle_xor::<u32>(select(upper, first, second), distance);
    (select(upper, received, first), select(upper, second, received))
}

/// Stores the unit's row `r` times `factor`. The accumulator has the rows of `layout`.
#[cube]
pub fn store_row(
    view: &View,
    to: Destination,
    #[comptime] from: Registers,
    #[comptime] fragment: Fragment,
    #[comptime] r: usize,
    factor: Real,
) {
    let octets = comptime!(from.len / (2 * fragment.rows));
    let mut pairs = Sequence::<Real>::new();
    #[unroll]
    for column in 0..comptime!(2 * octets) {
        pairs.push(ptx::get::<Real>(from, comptime!(fragment.index(r, column))) * factor);
    }
    let packing = view.packing();
    if comptime!(packing.is_some()) {
        store_packed(view, to, &pairs, octets);
    } else {
        let address = view.address(to.batch, to.head, to.row, to.channel + first_column() as u32);
        #[unroll]
        for octet in 0..octets {
            ptx::store_pair_if(
                to.exists && view.has(to.channel + comptime!(octet as u32 * 8)),
                address + comptime!(octet as u64 * 32),
                pairs[comptime!(2 * octet)],
                pairs[comptime!(2 * octet + 1)],
            );
        }
    }
}

/// The four lanes of a row trade their pairs of columns until each holds eight adjacent ones, which
/// is one store of 16 bytes.
#[cube]
fn store_packed(view: &View, to: Destination, pairs: &Sequence<Real>, #[comptime] octets: usize) {
    let packing = view.packing();
    let channel = to.channel + lane() % 4 * 8;
    let address = view.address(to.batch, to.head, to.row, channel);
    #[unroll]
    for run in 0..comptime!(octets.div_ceil(4)) {
        let mut words = Sequence::<u32>::new();
        #[unroll]
        for block in 0..4usize {
            let i = comptime!(2 * (run * 4 + block).min(octets - 1));
            words.push(ptx::pack(pairs[i], pairs[comptime!(i + 1)], comptime!(packing.unwrap())));
        }
        let (near, far) = (trade(words[0usize], words[1usize], 1u32), trade(words[2usize], words[3usize], 1u32));
        let (even, odd) = (trade(near.0, far.0, 2u32), trade(near.1, far.1, 2u32));
        let is_held = lane() % 4 < comptime!((octets - run * 4) as u32);
        let inside = to.exists && is_held && view.has(channel + comptime!(run as u32 * 32));
        ptx::store_quad_if(inside, address + comptime!(run as u64 * 64), even.0, odd.0, even.1, odd.1);
    }
}

/// A unit's rows, whose softmax is done and whose output is still to be stored.
#[derive(CubeType)]
pub struct FinishedRows {
    pub batch: i32,
    pub head: i32,
    /// The unit's first.
    pub row: i32,
    /// Of the accumulator's first column.
    channel: u32,
    /// A bit for each of the unit's rows.
    existing: u32,
    pub factors: Array<Real>,
    #[cube(comptime)]
    fragment: Fragment,
}

/// What a unit knows of its rows after the forward mainloop. Their weighted values are in the registers of O.
#[derive(CubeType)]
pub struct Attended {
    pub segment: Segment,
    pub slot: Slot,
    pub site: Site,
    pub scale: Scale,
    pub softmax: Softmax,
}

#[cube]
impl Attended {
    /// Finishes the softmax of rows that have seen all their keys. The unit whose output starts at `channel` 0 also
    /// stores their log-sum-exp.
    pub fn finish(&self, params: &KernelParams, output: &Output, channel: u32) -> FinishedRows {
        self.finish_if(true, params, output, channel)
    }

    /// As [`Self::finish`], but it stores nothing unless the rows `are_whole`.
    pub fn finish_if(&self, are_whole: bool, params: &KernelParams, output: &Output, channel: u32) -> FinishedRows {
        let (fragment, segment, head) = (comptime!(self.softmax.fragment), self.segment, self.slot.head);
        let mut factors = Array::<Real>::new(fragment.rows);
        let mut existing = 0u32;
        #[unroll]
        for r in 0..fragment.rows {
            let finished = self.softmax.finish::<Warp>(&self.site, self.scale, r);
            let row = self.slot.query + comptime!(fragment.row_offset(r));
            let exists = row >= 0 && row < segment.queries;
            existing |= select(exists, comptime!(1u32 << r), 0u32);
            factors[r] = finished.factor;
            if are_whole && exists && channel == 0 && first_column() == 0 {
                output.store_lse(params, segment, head + comptime!(fragment.head_offset(r)), row, &finished);
            }
        }
        let row = segment.first_query + self.slot.query;
        FinishedRows { batch: segment.batch, head, row, channel, existing, factors, fragment }
    }

    /// Leaves the unit's rows unnormalised, for the combine launch. The first is row `first` of the tile's slots.
    /// `channel` is as in [`Self::finish`].
    pub fn store_partial(
        &self,
        partials: &Partials,
        item: WorkItem,
        first: i32,
        channel: u32,
        #[comptime] o: Registers,
    ) {
        let fragment = comptime!(self.softmax.fragment);
        #[unroll]
        for r in 0..fragment.rows {
            let offset = comptime!(fragment.row_offset(r));
            let (row, exists) = (first + comptime!(offset + fragment.head_offset(r)), self.has_row(r));
            let to = Destination { batch: item.partial, head: item.head, row, exists, channel };
            store_row(&partials.values, to, o, fragment, r, real(1.0));
            let max_and_sum = self.softmax.so_far::<Warp>(r);
            if exists && channel == 0 && first_column() == 0 {
                partials.store_softmax(item, row, max_and_sum);
            }
        }
    }

    /// Whether the unit's row `r` lies before the end of its sequence.
    pub fn has_row(&self, #[comptime] r: usize) -> bool {
        comptime!(self.softmax.fragment.row_offset(r)) < self.segment.queries - self.slot.query
    }
}

#[cube]
impl FinishedRows {
    pub fn all_exist(&self) -> bool {
        self.existing == comptime!((1u32 << self.fragment.rows) - 1)
    }

    pub fn store(&self, output: &Output, #[comptime] from: Registers) {
        let fragment = comptime!(self.fragment);
        #[unroll]
        for r in 0..fragment.rows {
            let (row, exists) =
                (self.row + comptime!(fragment.row_offset(r)), self.existing & comptime!(1u32 << r) != 0);
            let head = self.head + comptime!(fragment.head_offset(r));
            let to = Destination { batch: self.batch, head, row, exists, channel: self.channel };
            store_row(&output.out, to, from, fragment, r, self.factors[r]);
        }
    }
}

/// What the sums of dQ, or if `transposed` of dK, are multiplied by.
///
/// The only key of a sequence has no gradient, since dP equals delta. Tensor cores round dP otherwise than preprocess
/// rounds delta, and dK would sum that difference over all the queries.
#[cube]
pub fn gradient_scale(params: &KernelParams, bounds: Bounds, #[comptime] transposed: bool) -> Real {
    let scale = params.scale.get::<Real>();
    if transposed { select(bounds.end_row <= params.lone_keys, real(0.0), scale) } else { scale }
}

/// Stores the unit's row `r` of dK and dV, or of dQ. Its dV starts at `dv_channel`.
#[cube]
pub fn store_gradients(
    params: &KernelParams,
    bounds: Bounds,
    gradients: &Side,
    to: Destination,
    dv_channel: u32,
    #[comptime] products: BackwardProducts,
    #[comptime] fragment: Fragment,
    #[comptime] r: usize,
) {
    let scale = gradient_scale(params, bounds, comptime!(fragment.transposed));
    store_row(&gradients.qk, to, products.d_qk.result, fragment, r, scale);
    if comptime!(fragment.transposed) {
        let to = Destination { batch: to.batch, head: to.head, row: to.row, exists: to.exists, channel: dv_channel };
        store_row(&gradients.vo, to, products.dv.result, fragment, r, params.survivor_scale.get::<Real>());
    }
}
