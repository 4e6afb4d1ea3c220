//! Split-KV: the partial results of tiles whose keys are split among cubes, and the launch that combines them.
//!
//! An item that has a whole tile writes the output itself. One that has a split leaves its rows' maxima, sums and
//! weighted values unnormalised. The Ampere decode kernel merges its own instead, which are small enough for one cube.

use super::{
    output::{Output, Targets},
    rows::Scale,
    softmax::Softmax,
};
use crate::{
    geometry::{Job, KernelParams, Tiling},
    launch::{Binding, Buffer, DeviceTensor, Real, Spec, View, ViewLaunch, real},
    rule::Exact,
    schedule::{Splitting, Work, WorkItem, WorkList, slot_count},
    tile::Fragment,
};
use cubecl::prelude::*;

/// The partial results that a unit loads at once. The kernel is a short chain of waits for memory, and little else.
const BURST: usize = 8;
/// The most units that share the partial results of one value.
const MOST_SHARERS: usize = 16;

#[derive(CubeType, CubeLaunch)]
pub struct Partials {
    /// `[partial results, key heads, rows of a tile, channels]`.
    pub values: View,
    /// The same, with a row's maximum and its sum for channels.
    softmax: View,
}

#[cube]
impl Partials {
    pub fn store_softmax(&self, item: WorkItem, row: i32, max_and_sum: (Real, Real)) {
        let offset = self.softmax.offset(item.partial, item.head, row);
        self.softmax.store(offset, 0usize, max_and_sum.0);
        self.softmax.store(offset, 1usize, max_and_sum.1);
    }
}

/// One value of the output, over some of the keys.
#[derive(CubeType)]
struct Merged {
    softmax: Softmax,
    value: Real,
}

#[cube]
impl Merged {
    fn add(&mut self, maxima: &Sequence<Real>, sums: &Sequence<Real>, values: &Sequence<Real>, scale: Scale) {
        let factors = self.softmax.merge::<Exact>(0usize, maxima, sums, scale);
        self.value *= self.softmax.correction[0usize];
        #[unroll]
        for other in 0..values.len() {
            self.value += values[other] * factors[other];
        }
    }

    /// Adds every `stride`-th split of the tile from `first` on, at one `row` and `channel`.
    fn gather(&mut self, partials: &Partials, item: WorkItem, at: (i32, usize), first: i32, stride: i32, scale: Scale) {
        for start in range_stepped(first, item.splits, stride * comptime!(BURST as i32)) {
            let mut maxima = Sequence::<Real>::new();
            let mut sums = Sequence::<Real>::new();
            let mut values = Sequence::<Real>::new();
            #[unroll]
            for i in 0..BURST {
                let split = start + comptime!(i as i32) * stride;
                let (exists, number) = (split < item.splits, item.partial - item.split + min(split, item.splits - 1));
                let softmax = partials.softmax.offset(number, item.head, at.0);
                let value = partials.values.load(partials.values.offset(number, item.head, at.0), at.1);
                maxima.push(select(exists, partials.softmax.load(softmax, 0usize), real(f64::NEG_INFINITY)));
                sums.push(select(exists, partials.softmax.load(softmax, 1usize), real(0.0)));
                values.push(select(exists, value, real(0.0)));
            }
            self.add(&maxima, &sums, &values, scale);
        }
    }

    /// Adds to each of the first `width` units what every `width`-th unit after it has gathered.
    fn add_sharers(&mut self, width: i32, sharers: i32, scale: Scale, #[comptime] units: usize) {
        let (unit, own) = (UNIT_POS as usize, self.softmax.own_share(0usize));
        let mut all = Shared::<[Real]>::new_slice(comptime!(3 * units));
        all[unit] = own.0;
        all[unit + units] = own.1;
        all[unit + comptime!(2 * units)] = self.value;
        sync_cube();
        if unit < width as usize {
            for sharer in 1..sharers {
                let other = unit + (sharer * width) as usize;
                self.add(&one(all[other]), &one(all[other + units]), &one(all[other + comptime!(2 * units)]), scale);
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
    list: WorkList,
    /// As in [`Schedule::partials`].
    entries: Buffer,
    partials: Partials,
    output: Output,
    key_heads: usize,
}

/// One cube for each partial result and key head. The cubes of a tile share out its rows and channels.
#[cube]
fn kernel(args: &Args, #[comptime] config: (Tiling, usize)) {
    let (params, out, tiling, units) = (&args.params, &args.output.out, comptime!(config.0), comptime!(config.1));
    let (each, most) = (comptime!(tiling.slots().0 as i32), comptime!(tiling.slots().1 as i32));
    let (number, key_head) = (CUBE_POS / args.key_heads, (CUBE_POS % args.key_heads) as i32);
    if number < args.entries.load::<u32>(0usize) as usize {
        let item = args.list.item(params, args.entries.load::<u32>(1 + number), key_head);
        let (segment, channels) = (item.segment, out.channels as i32);
        let slots = min(slot_count(segment.queries, params.group, tiling) - item.tile * most, most);
        let values = slots * min(segment.queries, each) * channels;
        let sharers = min((item.splits - 1) / comptime!(BURST as i32) + 1, comptime!(MOST_SHARERS.min(units) as i32));
        let width = comptime!(units as i32) / sharers;
        let (sharer, own) = (UNIT_POS as i32 / width, UNIT_POS as i32 % width);
        for first in range_stepped(item.split * width, values, item.splits * width) {
            let value = min(first + own, values - 1);
            let (row, channel) = (value / channels, (value % channels) as usize);
            let (index, member) = (row % slots, row / slots);
            let slot = item.slot(params, index as u32, tiling);
            let site = params.site::<Exact>(segment, slot.head);
            let scale = Scale::new::<Exact>(params, site.has_score());
            let mut merged =
                Merged { softmax: Softmax::new(comptime!(Fragment::dense(1, 2, false))), value: real(0.0) };
            merged.gather(&args.partials, item, (index * each + member, channel), sharer, sharers, scale);
            merged.add_sharers(width, sharers, scale, units);
            let query = slot.query + member;
            if sharer == 0 && first + own < values && query < segment.queries {
                let finished = merged.softmax.finish::<Exact>(&site, scale, 0usize);
                out.store(
                    out.offset(0i32, slot.head, segment.first_query + query),
                    channel,
                    merged.value * finished.factor,
                );
                if channel == 0 {
                    args.output.store_lse(params, segment, slot.head, query, &finished);
                }
            }
        }
    }
}

/// The host side of [`Partials`].
pub struct SplitKv {
    pub splitting: Splitting,
    /// The values and the softmax, if tiles may be split.
    tensors: Option<[DeviceTensor; 2]>,
}

impl SplitKv {
    /// For a forward kernel of which the device runs `cubes` at once. Only a cache is split.
    pub fn new(Job { launcher, problem, .. }: Job<'_>, tiling: Tiling, cubes: usize) -> Self {
        let wanted = if problem.is_cached() { (cubes / problem.key_heads).max(1) } else { 0 };
        let tensors = problem.is_cached().then(|| {
            let [mut values, softmax] = [problem.value_size.next_multiple_of(8), 2]
                .map(|channels| launcher.empty(&[wanted, problem.key_heads, tiling.rows, channels], problem.real()));
            // The rows stay padded, since the tensor-core kernels store whole octets.
            values.shape[3] = problem.value_size;
            launcher.address([&values]);
            [values, softmax]
        });
        Self { splitting: Splitting { wanted, ..Splitting::default() }, tensors }
    }

    fn bind(&self, view: fn(&DeviceTensor) -> ViewLaunch) -> Option<PartialsLaunch> {
        self.tensors.as_ref().map(|[values, softmax]| PartialsLaunch { values: view(values), softmax: view(softmax) })
    }

    /// For the forward kernel.
    pub fn partials(&self) -> ComptimeOptionArgs<Partials> {
        self.bind(View::write).into()
    }

    /// Writes the output of the tiles that were split.
    pub fn combine(&self, job: Job<'_>, work: &Work, targets: Targets<'_>) {
        let (Some(partials), Some(schedule), 2..) = (self.bind(View::read), &work.schedule, self.splitting.wanted)
        else {
            return;
        };
        let (units, key_heads) = (job.launcher.hardware.units_per_cube(256), job.problem.key_heads);
        let (list, entries) = (WorkList::bind(Some(schedule)), Binding::read(&schedule.partials));
        let args =
            ArgsLaunch { params: job.params(), list, entries, partials, output: Output::bind(job, targets), key_heads };
        let spec = Spec { name: "attention_combine", units, cubes: self.splitting.wanted * key_heads };
        job.launcher.launch::<Args, (Tiling, usize)>(spec, kernel::expand, args, (work.tiling, units));
    }
}
