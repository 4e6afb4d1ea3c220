//! Split-KV: the partial results of tiles whose keys are split among cubes, and the launch that combines them.
//!
//! An item that has a whole tile writes the output itself. One that has a split leaves its rows' maxima, sums and
//! weighted values unnormalised. The decode kernel merges its own instead, and so may one for wide heads.

use super::{
    output::{Output, Targets},
    rows::Scale,
    softmax::{FinishedRow, Softmax},
};
use crate::{
    geometry::{Job, KernelParams, Tiling},
    launch::{Binding, Buffer, DeviceTensor, Real, Spec, View, ViewLaunch, real},
    rule::Exact,
    schedule::{Scheduler, TileCoord, Work, WorkItem, slot_count},
    tile::Fragment,
};
use cubecl::prelude::*;

/// The partial results that a unit loads at once. The kernel is a short chain of waits for memory, and little else.
const BURST: usize = 4;
/// The channels of a row that a unit merges, which share their factors.
const CHANNELS: usize = 4;
/// The most units that share the partial results of one value.
const MOST_SHARERS: usize = 16;

#[derive(CubeType, CubeLaunch)]
pub struct Partials {
    /// `[partial results, key heads, rows of a tile, channels]`.
    pub values: View,
    /// The same, with a row's maximum and its sum for channels.
    pub softmax: View,
}

#[cube]
impl Partials {
    pub fn store_softmax(&self, item: WorkItem, row: i32, max_and_sum: (Real, Real)) {
        let offset = self.softmax.offset(item.partial, item.head, row);
        self.softmax.store(offset, 0usize, max_and_sum.0);
        self.softmax.store(offset, 1usize, max_and_sum.1);
    }
}

/// Some values of one row of the output, over some of the keys.
#[derive(CubeType)]
struct Merged {
    softmax: Softmax,
    values: Array<Real>,
    scale: Scale,
}

/// A row of a tile, and the first of a unit's channels with the step to its next.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct Place {
    row: i32,
    channel: usize,
    step: usize,
}

#[cube]
impl Merged {
    fn new(scale: Scale) -> Merged {
        let mut values = Array::<Real>::new(CHANNELS);
        #[unroll]
        for i in 0..CHANNELS {
            values[i] = real(0.0);
        }
        Merged { softmax: Softmax::new(comptime!(Fragment::dense(1, 2, false))), values, scale }
    }

    /// `values` has the channels of one result after the other.
    fn add(&mut self, maxima: &Sequence<Real>, sums: &Sequence<Real>, values: &Sequence<Real>) {
        let factors = self.softmax.merge::<Exact>(0usize, maxima, sums, self.scale);
        #[unroll]
        for i in 0..CHANNELS {
            self.values[i] *= self.softmax.correction[0usize];
            #[unroll]
            for other in 0..maxima.len() {
                self.values[i] += values[comptime!(other * CHANNELS + i)] * factors[other];
            }
        }
    }

    /// Adds every `stride`-th split of the tile from `first` on.
    fn gather(&mut self, partials: &Partials, item: WorkItem, at: Place, first: i32, stride: i32) {
        for start in range_stepped(first, item.splits, stride * comptime!(BURST as i32)) {
            let mut maxima = Sequence::<Real>::new();
            let mut sums = Sequence::<Real>::new();
            let mut values = Sequence::<Real>::new();
            #[unroll]
            for member in 0..BURST {
                let split = start + comptime!(member as i32) * stride;
                let (exists, number) = (split < item.splits, item.partial - item.split + min(split, item.splits - 1));
                let softmax = partials.softmax.offset(number, item.head, at.row);
                maxima.push(select(exists, partials.softmax.load(softmax, 0usize), real(f64::NEG_INFINITY)));
                sums.push(select(exists, partials.softmax.load(softmax, 1usize), real(0.0)));
                let row = partials.values.offset(number, item.head, at.row);
                #[unroll]
                for i in 0..CHANNELS {
                    let value = partials.values.load(row, min(at.channel + i * at.step, partials.values.channels - 1));
                    values.push(select(exists, value, real(0.0)));
                }
            }
            self.add(&maxima, &sums, &values);
        }
    }

    /// Adds to each of the first `width` units what every `width`-th unit after it has gathered.
    fn add_sharers(&mut self, width: i32, sharers: i32, #[comptime] units: usize) {
        let (unit, own) = (UNIT_POS as usize, self.softmax.own_share(0usize));
        let mut all = Shared::<[Real]>::new_slice(comptime!((2 + CHANNELS) * units));
        all[unit] = own.0;
        all[unit + units] = own.1;
        #[unroll]
        for i in 0..CHANNELS {
            all[unit + comptime!((2 + i) * units)] = self.values[i];
        }
        sync_cube();
        if unit < width as usize {
            for sharer in 1..sharers {
                let other = unit + (sharer * width) as usize;
                let mut values = Sequence::<Real>::new();
                #[unroll]
                for i in 0..CHANNELS {
                    values.push(all[other + comptime!((2 + i) * units)]);
                }
                self.add(&one(all[other]), &one(all[other + units]), &values);
            }
        }
        // The next values overwrite these.
        sync_cube();
    }
}

#[cube]
fn one(value: Real) -> Sequence<Real> {
    let mut values = Sequence::<Real>::new();
    values.push(value);
    values
}

#[derive(CubeType, CubeLaunch)]
struct Args {
    params: KernelParams,
    scheduler: Scheduler,
    /// As in [`Schedule::partials`]. In a dense call, every entry is split.
    entries: Buffer,
    partials: Partials,
    output: Output,
    /// The cubes for each partial result and key head.
    parts: usize,
    /// A row of the output is followed by zeros up to here, since a backward pass reads whole octets.
    padded_channels: usize,
    log_e: InputScalar,
}

/// The cubes of a tile share out its rows and channels. This one takes share number `share` of `shares`.
#[cube]
fn combine(args: &Args, item: WorkItem, share: i32, shares: i32, #[comptime] tiling: Tiling, #[comptime] units: usize) {
    let (params, out, segment) = (&args.params, &args.output.out, item.segment);
    let (each, most) = (comptime!(tiling.slots().0 as i32), comptime!(tiling.slots().1 as i32));
    let slots = min(slot_count(segment.queries, params.group, tiling) - item.tile * most, most);
    let step = out.channels.div_ceil(CHANNELS);
    let heads = comptime!(tiling.slot_heads as i32);
    let places = slots * min(segment.queries, each) * heads * step as i32;
    // A tile with few rows has units to spare, which share out its splits.
    let spare = max(comptime!(units as i32) * shares / max(places, 1i32), 1i32);
    let sharers =
        min(min((item.splits - 1) / comptime!(BURST as i32) + 1, spare), comptime!(MOST_SHARERS.min(units) as i32));
    let width = comptime!(units as i32) / sharers;
    let (sharer, own) = (UNIT_POS as i32 / width, UNIT_POS as i32 % width);
    for first in range_stepped(share * width, places, shares * width) {
        let place = min(first + own, places - 1);
        let (row, channel) = (place / step as i32, place as usize % step);
        let (index, member) = (row % slots, row / slots);
        let slot = item.slot(params, index as u32, tiling);
        let (head, query) = (slot.head + member % heads, slot.query + member / heads);
        let site = params.site::<Exact>(segment, head);
        let mut merged = Merged::new(Scale::new::<Exact>(params, site.has_score()));
        merged.gather(
            &args.partials,
            item,
            Place { row: index * comptime!(each * heads) + member, channel, step },
            sharer,
            sharers,
        );
        merged.add_sharers(width, sharers, units);
        if sharer == 0 && first + own < places && query < segment.queries {
            let finished = merged.softmax.finish::<Exact>(&site, merged.scale, 0usize);
            let offset = out.offset(segment.batch, head, segment.first_query + query);
            #[unroll]
            for i in 0..CHANNELS {
                if channel + i * step < out.channels {
                    out.store(offset, channel + i * step, merged.values[i] * finished.factor);
                }
            }
            if channel == 0 {
                let (factor, lse, log_sum) =
                    (finished.factor, finished.lse, finished.log_sum * args.log_e.get::<Real>());
                let row = FinishedRow { factor, lse, max: finished.max, log_sum };
                args.output.store_lse(params, segment, head, query, &row);
                for padding in out.channels..args.padded_channels {
                    out.store(offset, padding, real(0.0));
                }
            }
        }
    }
}

#[cube]
fn kernel(args: &Args, #[comptime] config: (Tiling, usize)) {
    let (tiling, is_listed) = (comptime!(config.0), args.entries.is_bound());
    let coord = args.scheduler.locate((CUBE_POS / args.parts) as u32, tiling);
    let count =
        if is_listed { args.entries.load::<u32>(0usize) } else { args.scheduler.count() / args.scheduler.heads };
    if coord.tile < count {
        let tile = if is_listed { args.entries.load::<u32>(1 + coord.tile as usize) } else { coord.tile };
        let item = args.scheduler.item(&args.params, TileCoord { batch: 0u32, head: coord.head, tile }, tiling);
        let (part, parts) = ((CUBE_POS % args.parts) as i32, args.parts as i32);
        combine(args, item, item.split * parts + part, item.splits * parts, tiling, comptime!(config.1));
    }
}

/// The host side of [`Partials`].
pub struct SplitKv {
    /// The values and the softmax, if tiles may be split.
    tensors: Option<[DeviceTensor; 2]>,
}

impl SplitKv {
    pub fn new(Job { launcher, problem, .. }: Job<'_>, work: &Work) -> Self {
        let tensors = work.tiling.is_split.then(|| {
            let [mut values, softmax] = [problem.value_size.next_multiple_of(8), 2].map(|channels| {
                launcher.empty(&[work.most_partials(), problem.key_heads, work.tiling.rows, channels], problem.real())
            });
            // The rows stay padded, since the tensor-core kernels store whole octets.
            values.shape[3] = problem.value_size;
            launcher.address([&values]);
            [values, softmax]
        });
        Self { tensors }
    }

    fn bind(&self, view: fn(&DeviceTensor) -> ViewLaunch) -> Option<PartialsLaunch> {
        self.tensors.as_ref().map(|[values, softmax]| PartialsLaunch { values: view(values), softmax: view(softmax) })
    }

    /// For the forward kernel.
    pub fn partials(&self) -> Option<PartialsLaunch> {
        self.bind(View::write)
    }

    /// Writes the output of the tiles that were split.
    pub fn combine(&self, job: Job<'_>, work: &Work, targets: Targets<'_>) {
        let (Some(partials), count @ 2..) = (self.bind(View::read), work.most_partials()) else { return };
        let (hardware, items) = (&job.launcher.hardware, count * job.problem.key_heads);
        // Each unit waits for memory a few times, so it takes many to keep the device busy.
        let parts = if hardware.is_cpu { 1 } else { (8 * hardware.multiprocessors / items).clamp(1, 8) };
        let args = ArgsLaunch {
            params: job.params(),
            scheduler: work.scheduler(job, 0),
            entries: work.schedule.as_ref().map_or_else(Binding::absent, |schedule| Binding::read(&schedule.partials)),
            partials,
            output: Output::bind(job, targets),
            parts,
            padded_channels: job.problem.value_size.next_multiple_of(targets.row_multiple),
            log_e: InputScalar::new(targets.log_e, job.problem.real()),
        };
        let spec = Spec { name: "attention_combine", units: hardware.units_per_cube(256), cubes: items * parts };
        job.launcher.launch::<Args, (Tiling, usize)>(spec, kernel::expand, args, (work.tiling, spec.units));
    }
}
