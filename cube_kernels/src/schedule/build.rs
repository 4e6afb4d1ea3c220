//! Building a work list from offsets (`cu_seqlens`) and lengths that may hold anything.
//!
//! An offset is clamped to its tensor and raised to the largest before it, so sequences never overlap.
//! The tokens before the first sequence and after the last become two more, which see nothing. So each
//! row of every result is written exactly once.

use super::{
    item::{WorkItem, slot_count},
    offsets,
    scan::{Reduction, own_range, reduce, scan},
    splitting::{MOST_WANTED, Splitting},
    work_list::{Schedule, WORDS, WorkList, WorkListLaunch},
};
use crate::{
    geometry::{Indices, Job, KernelParams, KeySource, NO_SEQUENCE, Segment, Tier, Tiling},
    launch::{Binding, Buffer, Manner},
    problem::{Problem, Sequences},
};
use cubecl::{ir::IntKind, prelude::*};

/// Work is counted in `f32`, which is exact up to here. A call of this many steps needs no splitting.
const MOST_COUNTED_STEPS: i32 = 1 << 24;
/// So many steps, times the wanted entries, fit in an `i32`.
const MOST_SHARED_STEPS: i32 = (1 << 30) / MOST_WANTED as i32;

#[derive(CubeType, CubeLaunch)]
struct Args {
    params: KernelParams,
    /// If they are absent, all sequences have equally many queries.
    query_offsets: Indices,
    /// Offsets in a pack, and lengths in a cache.
    keys: Indices,
    sequences: i32,
    /// The entries that would fill the device. Tiles are split into no more than this in all.
    wanted: i32,
    /// As in [`Splitting::Listed`].
    fewest_steps: i32,
    /// As in [`Tier`]: the most tokens of a short sequence, and one if those are the sequences to list.
    short: i32,
    lists_short: u32,
    list: WorkList,
    partials: Buffer,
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
    /// Moves over range `index`, which is sequence `index - 1` or the tokens on one side of the sequences.
    fn next(&mut self, args: &Args, index: i32, #[comptime] tiling: Tiling) -> Segment {
        let params = &args.params;
        let is_sequence = index > 0 && index <= args.sequences;
        // A plain `let` would name the variables, which change below, and not their values.
        let (first_query, first_key) = (max(self.query, 0i32), max(self.key, 0i32));
        self.query = max(first_query, end_of(&args.query_offsets, index, args.sequences, params.queries));
        let mut queries = self.query - first_query;
        let mut keys = 0i32;
        if comptime!(params.source == KeySource::Packed) {
            self.key = max(first_key, end_of(&args.keys, index, args.sequences, params.keys));
            let own_keys = self.key - first_key;
            let is_short = is_sequence && own_keys > 0 && max(queries, own_keys) <= args.short;
            let is_listed = select(is_short, args.lists_short == 1, args.lists_short == 0);
            keys = select(is_listed && (is_sequence || comptime!(tiling.transposed)), own_keys, 0i32);
            queries = select(is_listed && (is_sequence || comptime!(!tiling.transposed)), queries, 0i32);
        } else if is_sequence {
            keys = args.keys.within(0i32, index - 1, params.keys);
        }
        params.varlen(select(is_sequence, index - 1, NO_SEQUENCE), (first_query, queries), (first_key, keys))
    }
}

#[cube]
fn div_ceil(count: i32, #[comptime] each: usize) -> i32 {
    (count + comptime!(each as i32 - 1)) / comptime!(each as i32)
}

#[cube]
fn tiles(params: &KernelParams, segment: Segment, #[comptime] tiling: Tiling) -> i32 {
    if comptime!(tiling.packs_gqa()) {
        div_ceil(slot_count(segment.queries, params.group, tiling), comptime!(tiling.slots().1))
    } else {
        div_ceil(segment.rows(tiling.transposed), tiling.rows)
    }
}

/// The steps among which a tile may be split: those of the keys that the band reaches.
#[cube]
fn steps(segment: Segment, #[comptime] tiling: Tiling) -> i32 {
    if comptime!(tiling.is_split) {
        let reached = min(segment.queries + segment.highest, segment.keys) - max(segment.lowest, 0i32);
        div_ceil(max(reached, 0i32), tiling.columns)
    } else {
        0i32.runtime()
    }
}

/// The steps of all tiles.
#[cube]
fn all_steps(args: &Args, start: (i32, i32), #[comptime] tiling: Tiling, #[comptime] units: usize) -> i32 {
    let (first, end) = own_range(args.sequences + 2, units);
    let mut cursor = Cursor { query: start.0, key: start.1 };
    let mut own = 0i32;
    for index in first..end {
        let segment = cursor.next(args, index, tiling);
        let work = f32::cast_from(tiles(&args.params, segment, tiling)) * f32::cast_from(steps(segment, tiling));
        own = reduce(own, i32::cast_from(min(work, comptime!(MOST_COUNTED_STEPS as f32))), Reduction::Sum);
    }
    scan(own, args.sequences + 2, Reduction::Sum, units).1
}

/// Each tile of a sequence gets its share of the wanted entries, if the call has `all` steps.
#[cube]
fn splits(args: &Args, segment: Segment, all: i32, #[comptime] tiling: Tiling) -> i32 {
    let (own, coarseness) = (steps(segment, tiling), all / MOST_SHARED_STEPS + 1);
    let share = min(own, all) / coarseness * args.wanted / max((all + coarseness - 1) / coarseness, 1i32);
    select(all < MOST_COUNTED_STEPS && own >= args.fewest_steps, max(min(share, own), 1i32), 1i32)
}

#[cube]
fn kernel(args: &Args, #[comptime] config: (Tiling, usize)) {
    let (tiling, units) = (comptime!(config.0), comptime!(config.1));
    let ranges = args.sequences + 2;
    let (first, end) = own_range(ranges, units);
    let mut reach = Cursor { query: 0i32, key: 0i32 };
    for index in first..end {
        reach.next(args, index, tiling);
    }
    let is_packed = comptime!(args.params.source == KeySource::Packed);
    let first_key = if is_packed { scan(reach.key, ranges, Reduction::Max, units).0 } else { 0i32.runtime() };
    let start = (scan(reach.query, ranges, Reduction::Max, units).0, first_key);
    let all = if comptime!(tiling.is_split) { all_steps(args, start, tiling, units) } else { 0i32.runtime() };

    let mut counter = Cursor { query: start.0, key: start.1 };
    let mut entries = 0i32;
    let mut partials = 0i32;
    for index in first..end {
        let segment = counter.next(args, index, tiling);
        let splits = splits(args, segment, all, tiling);
        entries += tiles(&args.params, segment, tiling) * splits;
        partials += select(splits > 1, tiles(&args.params, segment, tiling) * splits, 0i32);
    }
    let (entries_before, all_entries) = scan(entries, ranges, Reduction::Sum, units);
    let (partials_before, all_partials) = scan(partials, ranges, Reduction::Sum, units);
    if UNIT_POS == 0 {
        args.list.words.store::<i32>(0usize, all_entries);
        args.partials.store::<i32>(0usize, all_partials);
    }

    let mut cursor = Cursor { query: start.0, key: start.1 };
    entries = entries_before;
    partials = partials_before;
    for index in first..end {
        let segment = cursor.next(args, index, tiling);
        let splits = splits(args, segment, all, tiling);
        let count = tiles(&args.params, segment, tiling);
        for number in 0..count {
            // These are taken in the order of the list, and a causal mask makes the last tile the longest.
            let tile = if comptime!(tiling.packs_gqa()) { count - 1 - number } else { number };
            for split in 0..splits {
                let (partial, entry) = (partials, entries as u32);
                args.list.store(WorkItem { segment, head: 0i32, tile, split, splits, partial, entry });
                if splits > 1 {
                    partials += 1;
                    args.partials.store::<i32>(partials as usize, entries);
                }
                entries += 1;
            }
        }
    }
}

/// The most tiles that any offsets can make. The tokens on either side of the sequences count as two more.
fn most_tiles(problem: &Problem, tiling: Tiling) -> usize {
    let tokens = if tiling.transposed { problem.keys } else { problem.queries };
    let ends = (problem.sequences() + 2).min(tokens);
    match tiling.slot_queries {
        Some(queries) => (tokens / queries + ends) * (problem.group() / tiling.slot_heads) / tiling.slots().1 + ends,
        None => tokens / tiling.rows + ends,
    }
}

pub(super) fn build(job: Job<'_>, tiling: Tiling, splitting: Splitting, is_kept: bool) -> Schedule {
    let Job { launcher, problem, .. } = job;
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
    let (wanted, fewest_steps, workspace) = match splitting {
        Splitting::Listed { wanted, fewest_steps, workspace } => (wanted, fewest_steps, workspace),
        Splitting::Even(_) => (0, 0, 0),
    };
    let (Tier::Short(short) | Tier::Long(short)) = job.tier;
    let most = most_tiles(problem, tiling) + wanted;
    let [entries, partials] =
        [1 + most * WORDS, 1 + wanted].map(|len| launcher.empty(&[len], ElemType::Int(IntKind::I32)));
    let workspace = (workspace > 0).then(|| launcher.empty(&[workspace], problem.real()));
    launcher.address([&entries]);
    let args = ArgsLaunch {
        params: job.params_without_rule(),
        query_offsets: Indices::bind(query_offsets),
        keys: Indices::bind(Some(keys)),
        sequences: problem.sequences() as i32,
        wanted: wanted as i32,
        fewest_steps: fewest_steps as i32,
        short: short as i32,
        lists_short: matches!(job.tier, Tier::Short(_)).into(),
        list: WorkListLaunch { words: Binding::write(&entries) },
        partials: Binding::write(&partials),
    };
    let spec = launcher.scanning("attention_schedule");
    launcher.launch_as::<Args, (Tiling, usize)>(Manner::Publishing, spec, kernel::expand, args, (tiling, spec.units));
    // Position ids allow a sequence for each token, and a cube for each of those would mostly idle.
    let usual = problem.typical().sequences + 2 * problem.queries.max(problem.keys).div_ceil(tiling.rows) + 8;
    let likely_entries = if tiling.packs_gqa() { most } else { most.min(usual) };
    Schedule { entries, partials, workspace, likely_entries, is_kept }
}
