//! Choosing the tiles of the decode kernel, and how many cubes share a tile.

use super::{merge_tree::LEVELS, partial::GROUP};
use crate::{
    engine::{
        ampere::{
            plan::{SHORT, slot_heads},
            tiles::{DecodeTiles, Mainloop, WarpTiles, Widening},
        },
        common::Unfit,
        tensor_core::{first_that_fits, may_pack_gqa, packed_rows},
    },
    problem::{Arrangement, Hardware, Lengths, Problem},
    rule::Rule,
    schedule::MERGES_PER_MULTIPROCESSOR,
};

/// Of the keys, or the values, that a warp loads at a time.
const STREAMED_BYTES: usize = 16 << 10;
/// One cube reads so many bytes in the time that a merge would take.
const UNSPLIT_BYTES: usize = 160 << 10;
/// With smaller tiles, one wave that is not full ends sooner than several would.
const ONE_WAVE_BYTES: usize = 1 << 20;
/// What a multiprocessor can read in the time that it takes to start and end one more cube.
const CUBE_BYTES: usize = 32 << 10;
/// No call is split into more cubes for each multiprocessor.
const MOST_WAVES: usize = MERGES_PER_MULTIPROCESSOR / LEVELS as usize;
/// A call that reads less gains more by leaving room for the next kernel to start than by large loads.
const LONG_CALL_BYTES: usize = 384 << 20;
/// What the L2 cache serves a second time at little cost.
const REREAD_BYTES: usize = 48 << 20;
/// What a multiprocessor may read in a [small call](DecodeTiles::suit_small_call).
const SMALL_CALL_BYTES: usize = 768 << 10;
/// A warp has one strip, so each tile reads the keys anew for so many rows.
const ROWS: usize = 16;

/// What the decode kernel has to do in a call.
#[derive(Clone, Copy)]
pub(super) struct Decoding<'a> {
    problem: &'a Problem,
    /// Of a typical call.
    tiles: usize,
    multiprocessors: usize,
}

impl<'a> Decoding<'a> {
    pub fn new(problem: &'a Problem, slot_heads: usize, hardware: &Hardware) -> Self {
        let Lengths { sequences, queries, .. } = problem.typical();
        let rows = queries.next_multiple_of(2 / slot_heads) * problem.group();
        let tiles = (sequences * problem.key_heads * rows.div_ceil(ROWS)).max(1);
        Self { problem, tiles, multiprocessors: hardware.multiprocessors }
    }

    fn key_bytes(self) -> usize {
        let problem = self.problem;
        (problem.head_size + problem.value_size) * if problem.has_fp8_cache { 1 } else { problem.dtype.size() }
    }

    fn tile_bytes(self) -> usize {
        self.problem.reached_keys() * self.key_bytes()
    }

    fn has_window(self) -> bool {
        self.problem.reached_keys() < self.problem.keys
    }

    fn is_one_wave(self) -> bool {
        self.tiles * self.splits() <= self.multiprocessors
    }

    /// The most cubes to split a call into. Where typical tiles stay whole, a long one among short ones may still be split.
    pub fn wanted_cubes(self) -> usize {
        let (splits, wave) = (self.splits(), self.multiprocessors);
        match splits {
            _ if self.is_one_wave() => wave,
            1 if self.is_short() => 3 * wave,
            1 => (3 * wave).min(2 * self.tiles - 1),
            _ => self.tiles * splits,
        }
    }

    fn is_short(self) -> bool {
        self.problem.reached_keys() < self.fewest_keys_to_split()
    }

    pub fn fewest_keys_to_split(self) -> usize {
        UNSPLIT_BYTES / self.key_bytes()
    }

    /// Of a typical tile. Each cube ends in a merge, so one wave of them is best, provided that equal splits would fill
    /// most of it. With more waves, the multiprocessor that has the most cubes sets the time.
    pub fn splits(self) -> usize {
        let (tiles, wave) = (self.tiles, self.multiprocessors);
        let cost = |&splits: &usize| {
            let merge = if splits > 1 { 6 * CUBE_BYTES } else { 0 };
            (tiles * splits).div_ceil(wave) * (self.tile_bytes() / splits + CUBE_BYTES) + merge
        };
        if self.is_short() {
            1
        } else if tiles <= wave && (self.tile_bytes() < ONE_WAVE_BYTES || wave % tiles <= wave / 8) {
            // More would add a level to the merge.
            let (filling, group) = (wave / tiles, GROUP as usize);
            let gain = (self.tile_bytes() / group).saturating_sub(self.tile_bytes() / filling);
            if gain < 2 * CUBE_BYTES { filling.min(group) } else { filling }
        } else {
            (1..=MOST_WAVES).map(|waves| (waves * wave / tiles).max(1)).min_by_key(cost).expect("there is a wave")
        }
    }

    fn keys_of_cube(self) -> usize {
        self.problem.reached_keys() / self.splits()
    }

    /// A multiprocessor has registers for eight warps that widen their keys. As four cubes they start and merge half as
    /// often as two, which pays if the tiles are not long and fill the last wave.
    fn widens_in_waves_of_four(self, tiles: WarpTiles) -> bool {
        tiles.widening == Some(Widening::InRegisters)
            && self.tiles.div_ceil(self.multiprocessors).is_multiple_of(4)
            && self.tile_bytes() < ONE_WAVE_BYTES
            && self.splits() == 1
    }

    /// The best number for a cube, each with these `tiles`.
    fn warps(self, tiles: WarpTiles) -> usize {
        let (keys, channels, line) = (self.keys_of_cube(), tiles.operands.widest(), tiles.operands.k.format.line());
        // A warp that widens its keys, or whose keys are narrow or end within a line, is busy for as long as its loads
        // take. So each scheduler gets two, if there are keys enough to repay the merge.
        let is_doubled = match tiles.widening {
            Some(Widening::InRegisters) => self.is_one_wave(),
            _ if channels < line && keys >= 1536 => true,
            _ => (channels <= line || channels % line != 0) && self.is_one_wave() && keys > 2 * SHORT,
        };
        // Smaller cubes leave less of a last wave idle.
        let is_halved = self.tiles > 3 * self.multiprocessors
            && keys <= 1024
            && self.tile_bytes() <= 256 << 10
            && (!self.has_window() || self.tiles <= 4 * self.multiprocessors);
        // With narrow keys, two cubes of four warps on a multiprocessor take up to a third longer than two of two.
        let cubes = self.tiles * self.splits();
        let is_paired = channels <= line && 2 * cubes > 3 * self.multiprocessors && cubes <= 2 * self.multiprocessors;
        if is_paired && tiles.widening.is_none() && !self.is_short() {
            2
        } else if is_doubled {
            8
        } else if is_halved || self.widens_in_waves_of_four(tiles) {
            2
        } else {
            4
        }
    }

    /// The most keys for a step of one of so many `warps`.
    fn most_columns(self, tiles: WarpTiles, warps: usize) -> usize {
        let (problem, keys) = (self.problem, self.keys_of_cube());
        // With waves of cubes, two share a multiprocessor, so that one loads while the other starts or ends. Large loads
        // pay where a cube waits for a block table, or outlasts the others in a long call.
        let is_long = problem.sequences() > 1 && self.tiles * self.tile_bytes() > LONG_CALL_BYTES;
        let has_large_loads = self.is_one_wave() && warps <= 4 && (problem.is_paged || is_long);
        let bytes = if has_large_loads { STREAMED_BYTES } else { STREAMED_BYTES / 2 };
        // In one wave, a step for each warp is best. A window starts anywhere in its first step, which is loaded whole.
        let by_keys = match (self.is_one_wave(), self.has_window()) {
            (true, has_window) => keys.div_ceil(warps - usize::from(has_window)).next_power_of_two(),
            (false, true) => keys / 8,
            (false, false) => keys / 4,
        };
        let most = by_keys.min(bytes / (tiles.operands.widest() * tiles.held(tiles.operands.k).format.size()));
        if self.widens_in_waves_of_four(tiles) { most.min((most / 2).max(32)) } else { most }
    }
}

impl DecodeTiles {
    /// Whether the queries of a key head fill no more than a strip or two, and it pays for several warps to share the keys.
    pub fn suit(problem: &Problem, rule: &Rule, hardware: &Hardware) -> bool {
        // In a cache, the sequences that may have more queries must add few tiles.
        let spare_rows = problem.queries.saturating_sub(problem.sequences()) * problem.group();
        let is_mostly_decoding =
            problem.is_cached() && problem.group() <= ROWS && 2 * spare_rows <= ROWS * problem.sequences();
        let slot_heads = slot_heads(problem, rule);
        let strips = if is_mostly_decoding { 1 } else { packed_rows(problem, 2 / slot_heads).div_ceil(ROWS) };
        // Many tiles keep the device busy without that.
        let fewest_keys = match strips {
            _ if 2 * Decoding::new(problem, slot_heads, hardware).tiles <= 3 * hardware.multiprocessors => SHORT / 2,
            ..=1 => 2 * SHORT,
            _ => 8 * SHORT,
        };
        strips <= 2 && problem.keys > fewest_keys && !matches!(problem.arrangement, Arrangement::Packed(_))
    }

    /// Whether a call with more rows is so small that a strip for each cube ends sooner than a few large tiles and their
    /// merge would, although each strip reads its keys anew.
    pub fn suit_small_call(problem: &Problem, rule: &Rule, hardware: &Hardware) -> bool {
        let decoding = Decoding::new(problem, slot_heads(problem, rule), hardware);
        let most_bytes = hardware.multiprocessors * SMALL_CALL_BYTES / if problem.is_paged { 2 } else { 1 };
        let may_pack = problem.is_cached() || problem.is_dense() && may_pack_gqa(problem, rule);
        may_pack
            && problem.bias.is_none()
            && problem.keys > 2 * SHORT
            && decoding.tiles > 2 * problem.sequences() * problem.key_heads
            && decoding.tiles <= 2 * hardware.multiprocessors
            && decoding.tiles * decoding.tile_bytes() <= most_bytes
    }

    /// Whether it would read so many keys twice that a tile of more rows is faster, even if it is mostly padding. With
    /// narrow heads, the exponentials of that padding cost more.
    pub fn rereads_much(problem: &Problem, rule: &Rule, hardware: &Hardware) -> bool {
        let (decoding, heads) =
            (Decoding::new(problem, slot_heads(problem, rule), hardware), problem.sequences() * problem.key_heads);
        decoding.tiles > heads && problem.widest_head() > 64 && heads * decoding.tile_bytes() > REREAD_BYTES
    }

    pub fn new(problem: &Problem, rule: &Rule, hardware: &Hardware) -> Result<Self, Unfit> {
        let (plain, slot_heads) = (WarpTiles::plain(problem, hardware)?, slot_heads(problem, rule));
        let in_registers = problem.has_fp8_cache && plain.operands.k.format.size() == 2;
        let widening = if in_registers { Some(Widening::InRegisters) } else { plain.widening };
        let plain =
            WarpTiles { packs_gqa: true, slot_heads, is_split: true, pipeline: Mainloop::Decode, widening, ..plain };
        let decoding = Decoding::new(problem, slot_heads, hardware);
        let most_warps = decoding.warps(plain);
        let most = decoding.most_columns(plain, most_warps).max(16);
        let sizes = [128, 64, 32, 16]
            .into_iter()
            .filter(|&columns| columns <= most)
            .map(|columns| WarpTiles { columns, ..plain });
        let warps = [8, 4, 2, 1].into_iter().filter(|&warps| warps <= most_warps);
        let choices = warps.flat_map(|warps| sizes.clone().map(move |tiles| Self { tiles, warps }));
        first_that_fits(choices, |choice| choice.layout().2, hardware.shared_memory)
    }
}
