//! Writing accumulators to global memory.

use super::{
    lanes::{Warp, first_column, lane},
    ptx::{self, Registers},
};
use crate::{
    algorithm::{Item, Layout, Scale, Softmax, Task, Totals},
    call::Targets,
    engine::backward::Side,
    launch::{Real, View},
    rule::Site,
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
    /// For a query of the item's sequence, or for a key.
    pub fn new(item: Item, row: i32, channel: u32, #[comptime] is_key: bool) -> Destination {
        let segment = item.segment;
        let exists = (is_key || row >= 0) && row < segment.rows(is_key);
        Destination { batch: segment.batch, head: item.head, row: segment.origin(is_key) + row, exists, channel }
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
    #[comptime] layout: Layout,
    #[comptime] r: usize,
    factor: Real,
) {
    let octets = comptime!(from.len / (2 * layout.rows));
    let mut pairs = Sequence::<Real>::new();
    #[unroll]
    for column in 0..comptime!(2 * octets) {
        pairs.push(ptx::get::<Real>(from, comptime!(layout.index(r, column))) * factor);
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

/// What a forward kernel writes.
#[derive(CubeType, CubeLaunch)]
pub struct Results {
    out: View,
    totals: Totals,
}

impl Results {
    pub fn bind(targets: Targets<'_>) -> ResultsLaunch {
        ResultsLaunch::new(View::write(targets.out), Totals::bind(targets))
    }
}

/// Rows whose softmax is done, and whose sums are still to be stored.
#[derive(CubeType)]
pub struct Closed {
    pub batch: i32,
    pub head: i32,
    /// The unit's first.
    pub row: i32,
    /// Of the first sum.
    channel: u32,
    /// A bit for each of the unit's rows.
    existing: u32,
    pub factors: Array<Real>,
    #[cube(comptime)]
    layout: Layout,
}

#[cube]
impl Closed {
    pub fn has_all_rows(&self) -> bool {
        self.existing == comptime!((1u32 << self.layout.rows) - 1)
    }
}

#[cube]
impl Results {
    /// Finishes the softmax of the unit's rows, and stores their totals. `first` holds the query and the channel at
    /// which the unit's sums start.
    pub fn close(
        &self,
        task: &Task,
        site: &Site,
        item: Item,
        first: (i32, u32),
        softmax: &Softmax,
        scale: Scale,
    ) -> Closed {
        let (layout, segment) = (comptime!(softmax.layout), item.segment);
        let (query, channel) = first;
        let mut factors = Array::<Real>::new(layout.rows);
        let mut existing = 0u32;
        #[unroll]
        for r in 0..layout.rows {
            let total = softmax.finish::<Warp>(site, scale, r);
            let row = query + comptime!(layout.row_offset(r));
            let exists = row >= 0 && row < segment.queries;
            existing |= select(exists, comptime!(1u32 << r), 0u32);
            factors[r] = total.factor;
            if exists && channel == 0 && first_column() == 0 {
                self.totals.store(task, segment, item.head, row, &total);
            }
        }
        let row = segment.first_query + query;
        Closed { batch: segment.batch, head: item.head, row, channel, existing, factors, layout }
    }

    pub fn store(&self, closed: &Closed, #[comptime] sums: Registers) {
        let layout = comptime!(closed.layout);
        #[unroll]
        for r in 0..layout.rows {
            let (row, exists) =
                (closed.row + comptime!(layout.row_offset(r)), closed.existing & comptime!(1u32 << r) != 0);
            let to = Destination { batch: closed.batch, head: closed.head, row, exists, channel: closed.channel };
            store_row(&self.out, to, sums, layout, r, closed.factors[r]);
        }
    }
}

/// Stores the unit's row `r` of a backward kernel's sums.
#[cube]
pub(in crate::engine) fn store_gradients(
    task: &Task,
    gradients: &Side,
    to: Destination,
    weighting_channel: u32,
    #[comptime] sums: (Registers, Registers),
    #[comptime] layout: Layout,
    #[comptime] r: usize,
) {
    store_row(&gradients.scoring, to, comptime!(sums.0), layout, r, task.scale.get::<Real>());
    if comptime!(layout.transposed) {
        let to =
            Destination { batch: to.batch, head: to.head, row: to.row, exists: to.exists, channel: weighting_channel };
        store_row(&gradients.weighting, to, comptime!(sums.1), layout, r, task.survivor_scale.get::<Real>());
    }
}
