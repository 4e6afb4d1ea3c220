//! Choosing the tiles of the decode kernel, and how many cubes share a tile.

use crate::{
    engine::{
        ampere::{
            plan::SHORT,
            tiles::{DecodeTiles, Mainloop, WarpTiles, Widening},
        },
        common::Unfit,
        tensor_core::{first_that_fits, packed_rows},
    },
    problem::{Arrangement, Hardware, Lengths, Problem},
};

/// Of the keys, or the values, that a warp loads at a time.
const STREAMED_BYTES: usize = 16 << 10;
/// One cube reads so many bytes in the time that a merge would take.
const UNSPLIT_BYTES: usize = 160 << 10;
/// With smaller tiles, one wave that is not full ends sooner than several would.
const ONE_WAVE_BYTES: usize = 1 << 20;
/// A warp has one strip, so each tile reads the keys anew for so many rows.
const ROWS: usize = 16;

fn tiles(problem: &Problem) -> usize {
    let Lengths { sequences, queries, .. } = problem.typical();
    (sequences * problem.key_heads * (queries.next_multiple_of(2) * problem.group()).div_ceil(ROWS)).max(1)
}

fn key_bytes(problem: &Problem) -> usize {
    (problem.head_size + problem.value_size) * if problem.has_fp8_cache { 1 } else { problem.dtype.size() }
}

impl DecodeTiles {
    /// Whether the queries of a key head fill no more than a strip or two, and there are keys enough for several warps.
    pub fn suit(problem: &Problem) -> bool {
        // In a cache, the sequences that may have more queries must add few tiles.
        let spare_rows = problem.queries.saturating_sub(problem.sequences()) * problem.group();
        let is_mostly_decoding =
            problem.is_cached() && problem.group() <= ROWS && 2 * spare_rows <= ROWS * problem.sequences();
        let has_keys = !matches!(problem.arrangement, Arrangement::Packed(_)) && problem.keys > 2 * SHORT;
        has_keys && (packed_rows(problem, 2) <= 2 * ROWS || is_mostly_decoding)
    }

    pub fn new(problem: &Problem, hardware: &Hardware) -> Result<Self, Unfit> {
        let plain = WarpTiles::plain(problem, hardware)?;
        let in_registers = problem.has_fp8_cache && plain.operands.k.format.size() == 2;
        let widening = if in_registers { Some(Widening::InRegisters) } else { plain.widening };
        let plain = WarpTiles { packs_gqa: true, is_split: true, pipeline: Mainloop::Decode, widening, ..plain };
        let wanted = Self::wanted_cubes(problem, hardware);
        // With waves of cubes, two share a multiprocessor, so that one loads while the other starts or ends. Large loads
        // pay where a cube outlasts the others, or waits for a block table. A single sequence without pages has neither.
        let has_small_loads =
            tiles(problem) > hardware.multiprocessors || (problem.sequences() == 1 && !problem.is_paged);
        // A warp that widens its keys, or whose keys are less than a line, is busy for as long as its loads take. So each
        // scheduler gets two, if there are keys enough to repay the merge.
        let keys_of_cube = problem.reached_keys() / Self::splits(problem, wanted);
        let is_narrow = plain.operands.widest() < plain.operands.k.format.line();
        let is_doubled =
            if in_registers { tiles(problem) <= hardware.multiprocessors } else { is_narrow && keys_of_cube >= 1536 };
        let most_warps = if is_doubled { 8 } else { 4 };
        let most_bytes = if has_small_loads || is_doubled { STREAMED_BYTES / 2 } else { STREAMED_BYTES };
        let keys_of_warp = keys_of_cube / most_warps;
        let suits = |&columns: &usize| {
            let bytes = columns * plain.operands.widest() * plain.held(plain.operands.k).format.size();
            columns == 16 || (bytes <= most_bytes && columns <= keys_of_warp)
        };
        let sizes = [128, 64, 32, 16].into_iter().filter(suits).map(|columns| WarpTiles { columns, ..plain });
        let choices =
            [most_warps, 4, 2, 1].into_iter().flat_map(|warps| sizes.clone().map(move |tiles| Self { tiles, warps }));
        first_that_fits(choices, |choice| choice.layout().2, hardware.shared_memory)
    }

    /// The most cubes to split a call into. Each cube ends in a merge, so one wave of them is best, provided that equal
    /// splits of the tiles would fill most of it.
    pub(super) fn wanted_cubes(problem: &Problem, hardware: &Hardware) -> usize {
        let (wave, tiles) = (hardware.multiprocessors, tiles(problem));
        let is_small = tiles <= wave && problem.reached_keys() * key_bytes(problem) < ONE_WAVE_BYTES;
        if is_small || wave % tiles <= wave / 4 { wave } else { 3 * wave }
    }

    pub(super) fn fewest_keys_to_split(problem: &Problem) -> usize {
        UNSPLIT_BYTES / key_bytes(problem)
    }

    /// Of a typical tile, if the call is split into the `wanted` cubes.
    pub(super) fn splits(problem: &Problem, wanted: usize) -> usize {
        if problem.reached_keys() < Self::fewest_keys_to_split(problem) { 1 } else { (wanted / tiles(problem)).max(1) }
    }
}
