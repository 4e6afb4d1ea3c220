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
    tile::{Fragment, OCTET, Registers, ptx},
};
use cubecl::prelude::*;

/// The partial results that a unit loads at once. The kernel is a short chain of waits for memory, and little else.
const BURST: usize = 4;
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

/// An octet of one row of the output, over some of the keys.
#[derive(CubeType)]
struct Merged {
    softmax: Softmax,
    values: Array<Real>,
    scale: Scale,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Config {
    tiling: Tiling,
    units: usize,
    /// Octets are loaded and stored whole, by inline PTX. The output's rows then end in zeros, which backward reads.
    has_octets: bool,
}

/// The octets of one burst.
fn loaded() -> Registers {
    Registers::new("loaded", BURST * OCTET)
}

/// A row of a tile, and the first channel of a unit's octet.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct Place {
    row: i32,
    channel: usize,
}

#[cube]
impl Merged {
    fn new(scale: Scale) -> Merged {
        let mut values = Array::<Real>::new(OCTET);
        #[unroll]
        for i in 0..OCTET {
            values[i] = real(0.0);
        }
        Merged { softmax: Softmax::new(comptime!(Fragment::dense(1, 2, false))), values, scale }
    }

    /// `values` has the channels of one result after the other.
    fn add(&mut self, maxima: &Sequence<Real>, sums: &Sequence<Real>, values: &Sequence<Real>) {
        let factors = self.softmax.merge::<Exact>(0usize, maxima, sums, self.scale);
        #[unroll]
        for i in 0..OCTET {
            self.values[i] *= self.softmax.correction[0usize];
            #[unroll]
            for other in 0..maxima.len() {
                self.values[i] += values[comptime!(other * OCTET + i)] * factors[other];
            }
        }
    }

    /// Adds every `stride`-th split of the tile from `first` on.
    fn gather(
        &mut self,
        partials: &Partials,
        item: WorkItem,
        at: Place,
        first: i32,
        stride: i32,
        #[comptime] config: Config,
    ) {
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
                if comptime!(config.has_octets) {
                    let from = partials.values.address(number, item.head, at.row, at.channel as u32);
                    partials.values.load_octet(exists, from, comptime!(loaded().chunk(member, OCTET)));
                } else {
                    let row = partials.values.offset(number, item.head, at.row);
                    #[unroll]
                    for i in 0..OCTET {
                        values.push(select(exists, partials.values.load(row, at.channel + i), real(0.0)));
                    }
                }
            }
            #[unroll]
            for i in 0..comptime!(if config.has_octets { loaded().len } else { 0 }) {
                values.push(ptx::get::<Real>(comptime!(loaded()), i));
            }
            self.add(&maxima, &sums, &values);
        }
    }

    /// Adds to each of the first `width` units what every `width`-th unit after it has gathered.
    fn add_sharers(&mut self, width: i32, sharers: i32, #[comptime] units: usize) {
        let (unit, own) = (UNIT_POS as usize, self.softmax.own_share(0usize));
        let mut all = Shared::<[Real]>::new_slice(comptime!((2 + OCTET) * units));
        all[unit] = own.0;
        all[unit + units] = own.1;
        #[unroll]
        for i in 0..OCTET {
            all[unit + comptime!((2 + i) * units)] = self.values[i];
        }
        sync_cube();
        if unit < width as usize {
            for sharer in 1..sharers {
                let other = unit + (sharer * width) as usize;
                let mut values = Sequence::<Real>::new();
                #[unroll]
                for i in 0..OCTET {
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
    log_e: InputScalar,
}

/// The cubes of a tile share out its rows and channels. This one takes share number `share` of `shares`.
#[cube]
fn combine(args: &Args, item: WorkItem, share: i32, shares: i32, #[comptime] config: Config) {
    let (tiling, units) = (comptime!(config.tiling), comptime!(config.units));
    let (params, out, segment) = (&args.params, &args.output.out, item.segment);
    let (each, most) = (comptime!(tiling.slots().0 as i32), comptime!(tiling.slots().1 as i32));
    let slots = min(slot_count(segment.queries, params.group, tiling) - item.tile * most, most);
    let octets = out.channels.div_ceil(OCTET) as u32;
    let heads = comptime!(tiling.slot_heads as i32);
    let places = slots * min(segment.queries, each) * heads * octets as i32;
    // A tile with few rows has units to spare, which share out its splits.
    let spare = max(comptime!(units as i32) * shares / max(places, 1i32), 1i32);
    let sharers =
        min(min((item.splits - 1) / comptime!(BURST as i32) + 1, spare), comptime!(MOST_SHARERS.min(units) as i32));
    let width = comptime!(units as i32) / sharers;
    let (sharer, own) = (UNIT_POS as i32 / width, UNIT_POS as i32 % width);
    for first in range_stepped(share * width, places, shares * width) {
        let place = min(first + own, places - 1);
        let (row, channel) = ((place as u32 / octets) as i32, (place as u32 % octets) as usize * OCTET);
        let (index, member) = ((row as u32 % slots as u32) as i32, (row as u32 / slots as u32) as i32);
        let slot = item.slot(params, index as u32, tiling);
        let (head, query) = (slot.head + member % heads, slot.query + member / heads);
        let site = params.site::<Exact>(segment, head);
        let mut merged = Merged::new(Scale::new::<Exact>(params, site.has_score()));
        merged.gather(
            &args.partials,
            item,
            Place { row: index * comptime!(each * heads) + member, channel },
            sharer,
            sharers,
            config,
        );
        if sharers > 1 {
            merged.add_sharers(width, sharers, units);
        }
        if sharer == 0 && first + own < places && query < segment.queries {
            let finished = merged.softmax.finish::<Exact>(&site, merged.scale, 0usize);
            let row = segment.first_query + query;
            let mut values = Sequence::<Real>::new();
            #[unroll]
            for i in 0..OCTET {
                values.push(select(channel + i < out.channels, merged.values[i] * finished.factor, real(0.0)));
            }
            if comptime!(config.has_octets) {
                out.store_octet(true, out.address(segment.batch, head, row, channel as u32), &values);
            } else {
                #[unroll]
                for i in 0..OCTET {
                    if channel + i < out.channels {
                        out.store(out.offset(segment.batch, head, row), channel + i, values[i]);
                    }
                }
            }
            if channel == 0 {
                let (factor, lse, log_sum) =
                    (finished.factor, finished.lse, finished.log_sum * args.log_e.get::<Real>());
                let row = FinishedRow { factor, lse, max: finished.max, log_sum };
                args.output.store_lse(params, segment, head, query, &row);
            }
        }
    }
}

#[cube]
fn kernel(args: &Args, #[comptime] config: Config) {
    let (tiling, is_listed) = (comptime!(config.tiling), args.entries.is_bound());
    if comptime!(config.has_octets) {
        ptx::declare(comptime!(vec![loaded()]));
    }
    let coord = args.scheduler.locate((CUBE_POS / args.parts) as u32, tiling);
    let count =
        if is_listed { args.entries.load::<u32>(0usize) } else { args.scheduler.count() / args.scheduler.heads };
    if coord.tile < count {
        let tile = if is_listed { args.entries.load::<u32>(1 + coord.tile as usize) } else { coord.tile };
        let item = args.scheduler.item(&args.params, TileCoord { batch: 0u32, head: coord.head, tile }, tiling);
        let (part, parts) = ((CUBE_POS % args.parts) as i32, args.parts as i32);
        combine(args, item, item.split * parts + part, item.splits * parts, config);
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
            let [mut values, softmax] = [problem.value_size.next_multiple_of(OCTET), 2].map(|channels| {
                launcher.empty(&[work.most_partials(), problem.key_heads, work.tiling.rows, channels], problem.real())
            });
            // The rows stay padded, since they are read, and on tensor cores stored, in whole octets.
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
        let parts = if hardware.is_cpu { 1 } else { (4 * hardware.multiprocessors / items).clamp(1, 8) };
        let args = ArgsLaunch {
            params: job.params(),
            scheduler: work.scheduler(job, 0),
            entries: work.schedule.as_ref().map_or_else(Binding::absent, |schedule| Binding::read(&schedule.partials)),
            partials,
            output: Output::bind(job, targets),
            parts,
            log_e: InputScalar::new(targets.log_e, job.problem.real()),
        };
        // In f64, 256 units would need more shared memory than the 16 KiB that any card offers.
        let units = hardware.units_per_cube(1024 / job.problem.real().size());
        let spec = Spec { name: "attention_combine", units, cubes: items * parts };
        let config = Config { tiling: work.tiling, units: spec.units, has_octets: targets.row_multiple == OCTET };
        job.launcher.launch::<Args, Config>(spec, kernel::expand, args, config);
    }
}
