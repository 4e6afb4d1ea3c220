//! The gradients of a backward kernel whose tiles are split among cubes. Each split stores its own in f32, and a last
//! launch adds them in a fixed order, so the pass stays deterministic.

use crate::{
    engine::common::{Side, SideLaunch},
    geometry::Job,
    launch::{DeviceTensor, Launcher, Real, View, real},
    schedule::Work,
    tile::{OCTET, Registers, ptx},
};
use cubecl::prelude::*;

#[derive(CubeType, CubeLaunch)]
pub struct SplitSums {
    shares: Side,
    sums: Side,
    /// Of the sums.
    heads: usize,
    rows: usize,
    /// Of the wider tensor: in one row, and in all.
    octets_per_row: usize,
    octets: usize,
    splits: i32,
    /// The neighbouring units that share out the splits of one octet: a power of two.
    sharers: u32,
}

/// The shares that a unit loads at once.
const BURST: usize = 4;
/// A cube has a multiple of so many units.
const MOST_SHARERS: usize = 16;

/// Where an octet of a sum lies.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct Place {
    batch: i32,
    head: i32,
    row: i32,
    channel: u32,
}

/// For whole warps. Nothing is loaded or stored for a place that does not `exist`.
#[cube]
fn add_shares(shares: &View, sums: &View, at: Place, exists: bool, splits: i32, sharers: u32) {
    let (inside, loaded) = (exists && sums.has(at.channel), comptime!(loaded_shares()));
    let (own, stride) = ((UNIT_POS_X & (sharers - 1)) as i32, sharers as i32);
    let mut totals = Array::<Real>::new(OCTET);
    #[unroll]
    for i in 0..OCTET {
        totals[i] = real(0.0);
    }
    for first in range_stepped(0i32, splits, stride * comptime!(BURST as i32)) {
        #[unroll]
        for member in 0..BURST {
            let split = first + own + stride * comptime!(member as i32);
            let address = shares.address(at.batch, at.head * splits + split, at.row, at.channel);
            shares.load_octet(inside && split < splits, address, comptime!(loaded.chunk(member, OCTET)));
        }
        #[unroll]
        for i in 0..loaded.len {
            totals[comptime!(i % OCTET)] += ptx::get::<Real>(loaded, i);
        }
    }
    #[unroll]
    for level in 0..comptime!(MOST_SHARERS.ilog2()) {
        if sharers > comptime!(1u32 << level) {
            #[unroll]
            for i in 0..OCTET {
                let other = ptx::shuffle_xor::<Real>(totals[i], comptime!(1u32 << level));
                totals[i] += other;
            }
        }
    }
    let mut values = Sequence::<Real>::new();
    #[unroll]
    for i in 0..OCTET {
        values.push(totals[i]);
    }
    sums.store_octet(inside && own == 0, sums.address(at.batch, at.head, at.row, at.channel), &values);
}

#[cube]
impl SplitSums {
    pub fn declare() {
        ptx::declare(comptime!(vec![loaded_shares()]));
    }

    /// The work of number `unit` of the [units](SplitSumsLaunch::units), or of one past them. For whole warps.
    pub fn add(&self, unit: usize) {
        let octet = unit / self.sharers as usize;
        let (line, channel) = (octet / self.octets_per_row, (octet % self.octets_per_row * OCTET) as u32);
        let (matrix, row) = (line / self.rows, (line % self.rows) as i32);
        let at = Place { batch: (matrix / self.heads) as i32, head: (matrix % self.heads) as i32, row, channel };
        add_shares(&self.shares.qk, &self.sums.qk, at, octet < self.octets, self.splits, self.sharers);
        if self.sums.vo.buffer.is_bound() {
            add_shares(&self.shares.vo, &self.sums.vo, at, octet < self.octets, self.splits, self.sharers);
        }
    }
}

fn loaded_shares() -> Registers {
    Registers::new("share", BURST * OCTET)
}

#[cube]
fn kernel(args: &SplitSums, #[comptime] _config: ()) {
    SplitSums::declare();
    args.add(ABSOLUTE_POS);
}

impl SplitSumsLaunch {
    pub fn units(&self) -> usize {
        self.octets * self.sharers as usize
    }

    /// In a launch of its own. A pass that ends with a [`Postprocess`](super::Postprocess) leaves them to that.
    pub fn launch(self, launcher: &Launcher<'_>) {
        launcher.launch::<SplitSums, ()>(
            launcher.elementwise("attention_sum_splits", self.units()),
            kernel::expand,
            self,
            (),
        );
    }
}

/// Has `launch` write the `gradients` of the rows of `work`. If its tiles are split, their sums are still to be taken.
#[must_use]
pub fn with_row_gradients(
    Job { launcher, problem, .. }: Job<'_>,
    work: &Work,
    gradients: [Option<&DeviceTensor>; 2],
    launch: impl FnOnce(SideLaunch),
) -> Option<SplitSumsLaunch> {
    if !work.tiling.is_split {
        launch(Side::write(gradients));
        return None;
    }
    let [batch, heads, rows] = [0, 1, 2].map(|axis| gradients[0].expect("there is a first").shape[axis]);
    let channels = |gradient: &DeviceTensor| gradient.shape[3].next_multiple_of(OCTET);
    let shares = gradients
        .map(|gradient| Some(launcher.empty(&[batch, heads * work.splits, rows, channels(gradient?)], problem.real())));
    launcher.address(shares.iter().flatten());
    launch(Side::write(shares.each_ref().map(Option::as_ref)));

    let octets_per_row = gradients.into_iter().flatten().map(channels).fold(0, usize::max) / OCTET;
    let [qk, vo] = shares.each_ref().map(|shares| shares.as_ref().map_or_else(View::absent, View::read));
    let (octets, splits) = (batch * heads * rows * octets_per_row, work.splits as i32);
    let (shares, sums) = (SideLaunch { qk, vo }, Side::write(gradients));
    // Each burst is a wait for memory. Few octets leave units enough to take all their shares in one.
    let spare = 1 << (1024 * launcher.hardware.multiprocessors / octets.max(1)).max(1).ilog2();
    let sharers = work.splits.div_ceil(BURST).next_power_of_two().min(spare).min(MOST_SHARERS) as u32;
    Some(SplitSumsLaunch { shares, sums, heads, rows, octets_per_row, octets, splits, sharers })
}
