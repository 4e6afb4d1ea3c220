//! The gradients of a backward kernel whose tiles are split among cubes. Each split stores its own in f32, and a last
//! launch adds them in a fixed order, so the pass stays deterministic.

use super::octet::OCTET;
use crate::{
    engine::common::{Side, SideLaunch},
    geometry::Job,
    launch::{DeviceTensor, Launcher, Real, View, real},
    schedule::Work,
    tile::{Registers, ptx},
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
}

/// Where an octet of a sum lies.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct Place {
    batch: i32,
    head: i32,
    row: i32,
    channel: u32,
}

#[cube]
fn add_shares(shares: &View, sums: &View, at: Place, splits: i32, #[comptime] loaded: Registers) {
    let (inside, burst) = (sums.has(at.channel), comptime!(loaded.len / OCTET));
    let mut totals = Array::<Real>::new(OCTET);
    #[unroll]
    for i in 0..OCTET {
        totals[i] = real(0.0);
    }
    for first in range_stepped(0i32, splits, comptime!(burst as i32)) {
        #[unroll]
        for member in 0..burst {
            let split = first + comptime!(member as i32);
            let address = shares.address(at.batch, at.head * splits + split, at.row, at.channel);
            shares.load_octet(inside && split < splits, address, comptime!(loaded.chunk(member, OCTET)));
        }
        #[unroll]
        for i in 0..loaded.len {
            totals[comptime!(i % OCTET)] += ptx::get::<Real>(loaded, i);
        }
    }
    let mut values = Sequence::<Real>::new();
    #[unroll]
    for i in 0..OCTET {
        values.push(totals[i]);
    }
    sums.store_octet(inside, sums.address(at.batch, at.head, at.row, at.channel), &values);
}

#[cube]
impl SplitSums {
    pub fn declare() {
        ptx::declare(comptime!(vec![loaded_shares()]));
    }

    /// Adds up octet number `octet`, if there is one.
    pub fn add(&self, octet: usize) {
        if octet < self.octets {
            let (line, channel) = (octet / self.octets_per_row, (octet % self.octets_per_row * OCTET) as u32);
            let (matrix, row) = (line / self.rows, (line % self.rows) as i32);
            let at = Place { batch: (matrix / self.heads) as i32, head: (matrix % self.heads) as i32, row, channel };
            add_shares(&self.shares.qk, &self.sums.qk, at, self.splits, comptime!(loaded_shares()));
            if self.sums.vo.buffer.is_bound() {
                add_shares(&self.shares.vo, &self.sums.vo, at, self.splits, comptime!(loaded_shares()));
            }
        }
    }
}

fn loaded_shares() -> Registers {
    Registers::new("share", 4 * OCTET)
}

#[cube]
fn kernel(args: &SplitSums, #[comptime] _config: ()) {
    SplitSums::declare();
    args.add(ABSOLUTE_POS);
}

impl SplitSumsLaunch {
    /// It takes a unit for each.
    pub fn octets(&self) -> usize {
        self.octets
    }

    /// In a launch of its own. A pass that ends with a [`Postprocess`](super::Postprocess) leaves them to that.
    pub fn launch(self, launcher: &Launcher<'_>) {
        launcher.launch::<SplitSums, ()>(
            launcher.elementwise("attention_sum_splits", self.octets),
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
    Some(SplitSumsLaunch { shares, sums, heads, rows, octets_per_row, octets, splits })
}
