//! Building a schedule from offsets and lengths that may hold anything.
//!
//! An offset is clamped to its tensor and raised to the largest before it, so sequences never overlap.
//! The tokens before the first sequence and after the last become two more, which see nothing. So each
//! row of every result is written exactly once.

use super::{
    Cut, Entry, Indices, Schedule, Scheduled, Sequences, Workspace,
    fold::slot_count,
    offsets,
    scan::{Join, join, own_run, scan},
    schedule::{ScheduleLaunch, WORDS},
};
use crate::{
    DeviceTensor,
    algorithm::{Job, NO_SEQUENCE, Segment, Task},
    launch::{Binding, Buffer, Launcher},
};
use cubecl::{ir::IntKind, prelude::*};

/// A part with fewer steps would spend more on its results than on its keys.
const FEWEST_STEPS: i32 = 2;
/// Work is counted in `f32`, which is exact up to here. A call of this many steps needs no splitting.
const MOST_COUNTED_STEPS: i32 = 1 << 24;

#[derive(CubeType, CubeLaunch)]
struct Args {
    task: Task,
    /// If they are absent, all sequences have equally many queries.
    query_offsets: Indices,
    /// Offsets in a pack, and lengths in a cache.
    keys: Indices,
    sequences: i32,
    /// The entries that would fill the device. Tiles are split into no more than this in all.
    wanted: i32,
    schedule: Schedule,
    shared: Buffer,
    /// To be cleared, if there are any.
    counters: Buffer,
    counter_count: usize,
}

/// A row of q and a row of k.
#[derive(CubeType)]
struct Cursor {
    query: i32,
    key: i32,
}

#[cube]
fn end_of(offsets: &Indices, index: i32, sequences: i32, tokens: i32) -> i32 {
    let (offset, is_given) = (min(index, sequences), offsets.is_bound());
    let end =
        if comptime!(is_given) { offsets.within(0i32, offset, tokens) } else { tokens / max(sequences, 1i32) * offset };
    select(index > sequences, tokens, end)
}

#[cube]
impl Cursor {
    /// Moves over run `index`, which is sequence `index - 1` or the tokens on one side of the sequences.
    fn next(&mut self, args: &Args, index: i32, #[comptime] cut: Cut) -> Segment {
        let task = &args.task;
        let is_sequence = index > 0 && index <= args.sequences;
        // A plain `let` would name the variables, which change below, and not their values.
        let (first_query, first_key) = (max(self.query, 0i32), max(self.key, 0i32));
        self.query = max(first_query, end_of(&args.query_offsets, index, args.sequences, task.queries));
        let mut queries = self.query - first_query;
        let mut keys = 0i32;
        match cut {
            Cut::Packed { transposed, .. } => {
                self.key = max(first_key, end_of(&args.keys, index, args.sequences, task.keys));
                keys = select(is_sequence || transposed, self.key - first_key, 0i32);
                queries = select(is_sequence || comptime!(!transposed), queries, 0i32);
            }
            Cut::Cached(_) => {
                if is_sequence {
                    keys = args.keys.within(0i32, index - 1, task.keys);
                }
            }
        }
        Segment::packed(task, select(is_sequence, index - 1, NO_SEQUENCE), (first_query, queries), (first_key, keys))
    }
}

#[cube]
fn tiles(task: &Task, segment: Segment, #[comptime] cut: Cut) -> i32 {
    match cut {
        Cut::Packed { rows, transposed } => {
            (segment.rows(transposed) + comptime!(rows as i32 - 1)) / comptime!(rows as i32)
        }
        Cut::Cached(fold) => {
            (slot_count(segment.queries, task.group, fold) + comptime!(fold.slots as i32 - 1))
                / comptime!(fold.slots as i32)
        }
    }
}

/// The steps among which a tile may be split: those of the keys that the band reaches.
#[cube]
fn steps(segment: Segment, #[comptime] cut: Cut) -> i32 {
    match cut {
        Cut::Packed { .. } => 0i32.runtime(),
        Cut::Cached(fold) => {
            let reached = min(segment.queries + segment.highest, segment.keys) - max(segment.lowest, 0i32);
            (max(reached, 0i32) + comptime!(fold.keys as i32 - 1)) / comptime!(fold.keys as i32)
        }
    }
}

/// The steps of an entry, if the call's work were shared out evenly among the wanted entries.
#[cube]
fn fair_steps(args: &Args, start: (i32, i32), #[comptime] cut: Cut, #[comptime] units: usize) -> i32 {
    let (first, end) = own_run(args.sequences + 2, units);
    let mut cursor = Cursor { query: start.0, key: start.1 };
    let mut own = 0i32;
    for index in first..end {
        let segment = cursor.next(args, index, cut);
        let work = f32::cast_from(tiles(&args.task, segment, cut)) * f32::cast_from(steps(segment, cut));
        own = join(own, i32::cast_from(min(work, comptime!(MOST_COUNTED_STEPS as f32))), Join::Sum);
    }
    let (_, all) = scan(own, Join::Sum, units);
    select(all < MOST_COUNTED_STEPS, max((all + args.wanted - 1) / args.wanted, FEWEST_STEPS), i32::MAX)
}

#[cube]
fn kernel(args: &Args, #[comptime] config: (Cut, usize)) {
    let (cut, units) = (comptime!(config.0), comptime!(config.1));
    let has_counters = args.counters.is_bound();
    if comptime!(has_counters) {
        for counter in range_stepped(UNIT_POS as usize, args.counter_count, units) {
            args.counters.store::<i32>(counter, 0i32);
        }
    }
    let (first, end) = own_run(args.sequences + 2, units);
    let mut reach = Cursor { query: 0i32, key: 0i32 };
    for index in first..end {
        reach.next(args, index, cut);
    }
    let start = (scan(reach.query, Join::Max, units).0, scan(reach.key, Join::Max, units).0);
    let fair =
        if comptime!(matches!(cut, Cut::Cached(_))) { fair_steps(args, start, cut, units) } else { 1i32.runtime() };

    let mut counter = Cursor { query: start.0, key: start.1 };
    let mut entries = 0i32;
    let mut shares = 0i32;
    for index in first..end {
        let segment = counter.next(args, index, cut);
        let parts = max(steps(segment, cut) / fair, 1i32);
        entries += tiles(&args.task, segment, cut) * parts;
        shares += select(parts > 1, tiles(&args.task, segment, cut) * parts, 0i32);
    }
    let (entries_before, all_entries) = scan(entries, Join::Sum, units);
    let (shares_before, all_shares) = scan(shares, Join::Sum, units);
    if UNIT_POS == 0 {
        args.schedule.words.store::<i32>(0usize, all_entries);
        args.shared.store::<i32>(0usize, all_shares);
    }

    let mut cursor = Cursor { query: start.0, key: start.1 };
    entries = entries_before;
    shares = shares_before;
    for index in first..end {
        let segment = cursor.next(args, index, cut);
        let parts = max(steps(segment, cut) / fair, 1i32);
        for tile in 0..tiles(&args.task, segment, cut) {
            for part in 0..parts {
                args.schedule.store(entries, Entry { segment, tile, part, parts, share: shares });
                if parts > 1 {
                    shares += 1;
                    args.shared.store::<i32>(shares as usize, entries);
                }
                entries += 1;
            }
        }
    }
}

/// `wanted` is the number of entries that would fill the device, if tiles may be split.
pub(super) fn survey(
    launcher: &mut Launcher<'_>,
    job: Job<'_>,
    cut: Cut,
    wanted: usize,
    workspace: Workspace,
) -> Scheduled {
    let problem = &job.call.problem;
    let converted;
    let (query_offsets, keys) = match &job.inputs.sequences {
        Sequences::Offsets { queries, keys } => (Some(queries), keys),
        Sequences::Cached { query_offsets, lengths, .. } => (query_offsets.as_ref(), lengths),
        Sequences::Lengths(lengths) => {
            converted = offsets::of_lengths(launcher, lengths, problem.queries);
            (Some(&converted), &converted)
        }
        Sequences::Positions(positions) => {
            converted = offsets::of_positions(launcher, positions);
            (Some(&converted), &converted)
        }
        Sequences::Dense => unreachable!("a dense call has no schedule"),
    };
    let most = cut.most_tiles(problem) + wanted;
    let words = |len| DeviceTensor::empty(launcher, &[len], ElemType::Int(IntKind::I32));
    let [entries, shared] = [1 + most * WORDS, 1 + wanted].map(words);
    let memory = (workspace.words > 0).then(|| words(workspace.words));
    launcher.address([&entries]);
    let args = ArgsLaunch::new(
        job.task_without_rule(),
        Indices::bind(query_offsets),
        Indices::bind(Some(keys)),
        problem.sequences() as i32,
        wanted as i32,
        ScheduleLaunch::new(Binding::write(&entries)),
        Binding::write(&shared),
        memory.as_ref().map_or_else(Binding::absent, Binding::write),
        workspace.counters,
    );
    let spec = launcher.scanning("attention_survey");
    launcher.launch::<Args, (Cut, usize)>(spec, kernel::expand, args, (cut, spec.units));
    // Position ids allow a sequence for each token, and a cube for each of those would mostly idle.
    let likely_entries = match cut {
        Cut::Packed { rows, .. } => most.min(2 * problem.queries.max(problem.keys).div_ceil(rows) + 8),
        Cut::Cached(_) => most,
    };
    Scheduled { entries, shared, workspace: memory, likely_entries }
}
