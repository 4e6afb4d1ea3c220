//! Splitting a tile's keys among cubes, and joining what they find.
//!
//! An entry that has a whole tile writes the results itself. One that has a part leaves its rows'
//! maxima, sums and weighted values as they are, and a last launch joins those. The Ampere engine's
//! kernel for few queries joins its own parts instead, which are small enough for one cube.

use super::{Entry, Fold, Schedule, Scheduled, Slot, Workspace, fold::slot_count};
use crate::{
    DeviceTensor,
    algorithm::{Job, Scale, Softmax, Task, Totals},
    call::Targets,
    launch::{Binding, Buffer, Launcher, Real, Spec, View, real},
    rule::Exact,
};
use cubecl::prelude::*;

/// The unfinished results of the entries that share their tile.
#[derive(CubeType, CubeLaunch)]
pub(crate) struct Parts {
    /// `[shares, key heads, rows of a tile, channels]`.
    pub values: View,
    /// The same, with a row's maximum and its sum for channels.
    totals: View,
}

#[cube]
impl Parts {
    pub fn store_totals(&self, entry: Entry, key_head: i32, row: i32, totals: (Real, Real)) {
        let offset = self.totals.offset(entry.share, key_head, row);
        self.totals.store(offset, 0usize, totals.0);
        self.totals.store(offset, 1usize, totals.1);
    }
}

/// Some of the keys of one channel of one row.
#[derive(CubeType)]
struct Joined {
    max: Real,
    sum: Real,
    value: Real,
}

#[cube]
impl Joined {
    fn add(&mut self, scale: Scale, other_max: Real, sum: Real, value: Real) {
        let top = max(self.max, other_max);
        let origin = select(top == real(f64::NEG_INFINITY), real(0.0), top);
        let (own, other) =
            (((self.max - origin) * scale.to_natural).exp(), ((other_max - origin) * scale.to_natural).exp());
        self.sum = self.sum * own + sum * other;
        self.value = self.value * own + value * other;
        self.max = top;
    }
}

#[derive(CubeType, CubeLaunch)]
struct Args {
    task: Task,
    schedule: Schedule,
    shared: Buffer,
    parts: Parts,
    out: View,
    totals: Totals,
    key_heads: usize,
}

/// The parts that a unit asks for at once. The kernel is a short chain of waits for memory, and little else.
const BURST: usize = 8;
/// The most units that share one channel of one row, and take its parts in turn.
const MOST_TURNS: usize = 16;

/// Joins every `turns`-th part from `turn` on, for one channel of the row `at`: a key head and a row of the tile.
#[cube]
fn gather(parts: &Parts, entry: Entry, at: (i32, i32), channel: usize, turn: i32, turns: i32, scale: Scale) -> Joined {
    let mut joined = Joined { max: real(f64::NEG_INFINITY), sum: real(0.0), value: real(0.0) };
    for first in range_stepped(turn, entry.parts, turns * comptime!(BURST as i32)) {
        let mut burst = Sequence::<Joined>::new();
        #[unroll]
        for i in 0..BURST {
            let part = first + comptime!(i as i32) * turns;
            let (exists, share) = (part < entry.parts, entry.share - entry.part + min(part, entry.parts - 1));
            let (totals, values) = (parts.totals.offset(share, at.0, at.1), parts.values.offset(share, at.0, at.1));
            burst.push(Joined {
                max: select(exists, parts.totals.load(totals, 0usize), real(f64::NEG_INFINITY)),
                sum: select(exists, parts.totals.load(totals, 1usize), real(0.0)),
                value: select(exists, parts.values.load(values, channel), real(0.0)),
            });
        }
        #[unroll]
        for i in 0..BURST {
            let other = &burst[i];
            joined.add(scale, other.max, other.sum, other.value);
        }
    }
    joined
}

/// Adds to each of the first `width` units what the units of the other turns have gathered.
#[cube]
fn join_turns(joined: &mut Joined, width: i32, turns: i32, scale: Scale, #[comptime] units: usize) {
    let unit = UNIT_POS as usize;
    let mut others = Shared::<[Real]>::new_slice(comptime!(3 * units));
    others[unit] = joined.max;
    others[unit + units] = joined.sum;
    others[unit + comptime!(2 * units)] = joined.value;
    sync_cube();
    if unit < width as usize {
        for turn in 1..turns {
            let other = unit + (turn * width) as usize;
            joined.add(scale, others[other], others[other + units], others[other + comptime!(2 * units)]);
        }
    }
    sync_cube();
}

/// One cube for each part and key head. The cubes of a tile share out its rows and channels.
#[cube]
fn kernel(args: &Args, #[comptime] config: (Fold, usize)) {
    let (task, fold, units) = (&args.task, comptime!(config.0), comptime!(config.1));
    let (share, key_head) = (CUBE_POS / args.key_heads, (CUBE_POS % args.key_heads) as i32);
    if share < args.shared.load::<u32>(0usize) as usize {
        let entry = args.schedule.entry(task, args.shared.load::<u32>(1 + share));
        let (segment, most, channels) = (entry.segment, comptime!(fold.slots as i32), args.out.channels as i32);
        let slots = min(slot_count(segment.queries, task.group, fold) - entry.tile * most, most);
        let values = slots * min(segment.queries, comptime!(fold.queries as i32)) * channels;
        let turns = min((entry.parts - 1) / comptime!(BURST as i32) + 1, comptime!(MOST_TURNS.min(units) as i32));
        let width = comptime!(units as i32) / turns;
        let (turn, own) = (UNIT_POS as i32 / width, UNIT_POS as i32 % width);
        for first in range_stepped(entry.part * width, values, entry.parts * width) {
            let value = min(first + own, values - 1);
            let (row, channel) = (value / channels, (value % channels) as usize);
            let (place, member) = (row % slots, row / slots);
            let slot = Slot::new(task, key_head, entry.tile, place as u32, fold);
            let site = task.site::<Exact>(segment, slot.head);
            let scale = Scale::new::<Exact>(task, site.has_score());
            let at = (key_head, place * comptime!(fold.queries as i32) + member);
            let mut joined = gather(&args.parts, entry, at, channel, turn, turns, scale);
            join_turns(&mut joined, width, turns, scale, units);
            let query = slot.query + member;
            if turn == 0 && first + own < values && query < segment.queries {
                let total = Softmax::of_row(joined.max, joined.sum).finish::<Exact>(&site, scale, 0usize);
                let offset = args.out.offset(0i32, slot.head, segment.first_query + query);
                args.out.store(offset, channel, joined.value * total.factor);
                if channel == 0 {
                    args.totals.store(task, segment, slot.head, query, &total);
                }
            }
        }
    }
}

/// The host side of a pass over a cache.
pub(crate) struct Split {
    pub scheduled: Scheduled,
    fold: Fold,
    values: DeviceTensor,
    totals: DeviceTensor,
}

impl Split {
    /// For a kernel of which the device runs `cubes` at once.
    pub fn new(launcher: &mut Launcher<'_>, job: Job<'_>, fold: Fold, cubes: usize) -> Self {
        let problem = &job.call.problem;
        let wanted = (cubes / problem.key_heads).max(1);
        let [mut values, totals] = [problem.value_size.next_multiple_of(8), 2].map(|channels| {
            DeviceTensor::empty(launcher, &[wanted, problem.key_heads, fold.tiling().rows, channels], problem.real())
        });
        // The rows stay padded, since the tensor-core kernels store whole octets.
        values.shape[3] = problem.value_size;
        launcher.address([&values]);
        Self { scheduled: Scheduled::cached(launcher, job, fold, wanted, Workspace::NONE), fold, values, totals }
    }

    pub fn parts(&self) -> PartsLaunch {
        PartsLaunch::new(View::write(&self.values), View::write(&self.totals))
    }

    /// Writes the results of the tiles that were split.
    pub fn join(&self, launcher: &Launcher<'_>, job: Job<'_>, targets: Targets<'_>) {
        let [wanted, key_heads, ..] = self.values.shape[..] else { unreachable!("the parts have four axes") };
        if wanted == 1 {
            return;
        }
        let units = launcher.hardware.units_per_cube(256);
        let args = ArgsLaunch::new(
            job.task(),
            Schedule::bind(Some(&self.scheduled)),
            Binding::read(&self.scheduled.shared),
            PartsLaunch::new(View::read(&self.values), View::read(&self.totals)),
            View::write(targets.out),
            Totals::bind(targets),
            key_heads,
        );
        let spec = Spec { name: "attention_join_parts", units, cubes: wanted * key_heads };
        launcher.launch::<Args, (Fold, usize)>(spec, kernel::expand, args, (self.fold, units));
    }
}
