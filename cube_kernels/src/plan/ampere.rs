//! The tile sizes of the Ampere kernels: the first of a list that the device has the shared memory
//! for. The heads of the lists are drawn from measurements on an H200.

use super::{Hardware, Heads, Kernels, Shapes, Sweep, Unfit, tensor_core::first_that_fits};
use crate::{Precision, Problem, rule::Rule};

/// What the driver takes of a multiprocessor's shared memory for each cube.
const RESERVED_BYTES: usize = 1024;

/// Of the keys, or the values, that a streaming warp loads at a time. Measured on an H100.
const STREAMED_BYTES: usize = 16 << 10;

/// How a cube's warps divide a step. Each has one or two *strips* of 16 rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Tiles {
    pub(crate) heads: Heads,
    pub(crate) warps: usize,
    pub(crate) strips: usize,
    /// The warps that have the same rows, for want of registers. They split the columns of the
    /// scores and the channels of the gradients.
    pub(crate) sharers: usize,
    pub(crate) columns: usize,
}

impl Tiles {
    pub(crate) fn rows(self) -> usize {
        self.warps / self.sharers * self.strips * 16
    }

    /// Whether these are the tiles of one warp among [`Streams`].
    pub(crate) fn streams(self) -> bool {
        self.warps == 1
    }

    /// From one row of a tile to the next. Padding puts eight rows in eight different banks. A warp that streams
    /// swizzles instead, because copies are slower where they straddle the lines of shared memory.
    pub(crate) fn pitch(self, channels: usize) -> usize {
        let bytes = channels * self.heads.operand.size();
        if self.streams() { bytes.next_multiple_of(128) } else { bytes + 16 }
    }

    /// Whether a step's keys, and its values, take at most `bytes`, or as few as they can.
    fn loads_within(self, bytes: usize) -> bool {
        self.columns == 16 || self.columns * self.pitch(self.heads.widest()) <= bytes
    }

    /// A row of q and of the output, or of k and v.
    pub(crate) fn pair_pitch(self) -> usize {
        self.pitch(self.heads.scoring) + self.pitch(self.heads.weighting)
    }

    pub(crate) fn forward_bytes(self) -> usize {
        self.rows() * self.pitch(self.heads.scoring) + self.columns * self.pair_pitch()
    }

    /// The cubes of a forward kernel that a device runs at once. Registers allow eight warps to a multiprocessor.
    pub(crate) fn resident_cubes(self, hardware: &Hardware) -> usize {
        let by_memory = (hardware.shared_memory + RESERVED_BYTES) / (self.forward_bytes() + RESERVED_BYTES);
        hardware.multiprocessors * by_memory.min(8 / self.warps)
    }
}

/// A cube with so few rows that it waits for memory, and that no other cube comes back for its keys.
/// Each warp has all the rows, and buffers of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Streams {
    /// Of one warp.
    pub(crate) tiles: Tiles,
    pub(crate) warps: usize,
}

impl Streams {
    /// The channels that each warp takes when their results are joined. The last may lie past the output's.
    pub(crate) fn joined_channels(self) -> usize {
        self.tiles.heads.weighting.div_ceil(self.warps).next_multiple_of(8)
    }

    /// An unfinished result: its output, and four words for each lane's softmax.
    pub(crate) fn part_bytes(self) -> usize {
        (self.tiles.rows() * self.warps * self.joined_channels() + 32 * 4) * 4
    }

    pub(crate) fn warp_bytes(self) -> usize {
        self.tiles.forward_bytes().max(self.part_bytes())
    }

    pub(crate) fn shared_bytes(self) -> usize {
        self.warps * self.warp_bytes()
    }

    /// Large loads pay where a cube outlasts the others, or waits for a block table. A single sequence without pages
    /// has neither, and its parts end closer together with small ones.
    pub(crate) fn for_lone_sequence(self) -> Self {
        let halved = Tiles { columns: self.tiles.columns / 2, ..self.tiles };
        if self.tiles.loads_within(STREAMED_BYTES / 2) { self } else { Self { tiles: halved, ..self } }
    }

    /// The most cubes to split a call into, if it has `tiles` before that. Each cube ends in a join, so one wave of
    /// them is best, provided that equal parts of the tiles would nearly fill it.
    pub(crate) fn wanted_cubes(tiles: usize, hardware: &Hardware) -> usize {
        let wave = hardware.multiprocessors;
        if wave % tiles.max(1) <= wave / 10 { wave } else { 3 * wave }
    }
}

/// The shape of a backward kernel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct SweepTiles {
    pub(crate) tiles: Tiles,
    pub(crate) sweep: Sweep,
    /// Steps that can be in shared memory at once: one or two.
    pub(crate) stages: usize,
}

impl SweepTiles {
    /// Whether a warp needs the gradients of other warps' scores.
    pub(crate) fn exchanges(self) -> bool {
        self.tiles.sharers > 1 || self.sweep == Sweep::Whole
    }

    /// One step's weights, or their gradients.
    pub(crate) fn score_bytes(self) -> usize {
        self.tiles.rows() * self.tiles.pitch(self.tiles.columns)
    }

    pub(crate) fn stage_bytes(self) -> usize {
        self.tiles.columns * self.tiles.pair_pitch() + self.sweep.statistics_bytes(self.tiles.columns)
    }

    pub(crate) fn shared_bytes(self) -> usize {
        let exchanged = usize::from(self.exchanges()) + usize::from(self.tiles.sharers > 1);
        self.tiles.rows() * self.tiles.pair_pitch() + self.stages * self.stage_bytes() + exchanged * self.score_bytes()
    }
}

/// Ever smaller tiles, as warps and columns.
const SHRINKING: [(usize, usize); 6] = [(8, 64), (8, 32), (4, 64), (4, 32), (4, 16), (2, 16)];

/// A cube of four warps needs a second one beside it to keep a multiprocessor busy.
fn fits_twice(bytes: usize, hardware: &Hardware) -> bool {
    2 * bytes + RESERVED_BYTES <= hardware.shared_memory
}

fn forward(heads: Heads, rule: &Rule, hardware: &Hardware) -> Result<Tiles, Unfit> {
    let tiles = |warps, strips, columns| Tiles { heads, warps, strips, sharers: 1, columns };
    let is_light = rule.score.is_none() && !rule.holds_registers();
    // Two strips halve what is read from shared memory for each product.
    let (strips, column_bytes) = match heads.weighting {
        ..=64 if is_light => (2, 256),
        ..=64 => (2, 128),
        65..=128 if !rule.holds_registers() => (2, 128),
        _ => (1, 128),
    };
    let paired = tiles(4, strips, column_bytes / heads.operand.size());
    let paired = fits_twice(paired.forward_bytes(), hardware).then_some(paired);
    let alone = SHRINKING.map(|(warps, columns)| tiles(warps, 1, columns));
    first_that_fits(paired.into_iter().chain(alone), |tiles| tiles.forward_bytes(), hardware.shared_memory)
}

fn backward(heads: Heads, rule: &Rule, hardware: &Hardware, sweep: Sweep) -> Result<SweepTiles, Unfit> {
    let summed_channels = heads.scoring + if sweep.is_transposed() { heads.weighting } else { 0 };
    let sharers = summed_channels.div_ceil(256);
    let shape = |warps, strips, columns, stages| SweepTiles {
        tiles: Tiles { heads, warps, strips, sharers, columns },
        sweep,
        stages,
    };
    let is_light = !rule.has_slope() && !rule.holds_registers();
    let paired = (heads.widest() * heads.operand.size() <= 128 && is_light).then(|| shape(4, 2, 32, 2));
    let paired = paired.filter(|paired| fits_twice(paired.shared_bytes(), hardware));
    let others =
        SHRINKING.into_iter().flat_map(|(warps, columns)| [2, 1].map(|stages| shape(warps, 1, columns, stages)));
    first_that_fits(paired.into_iter().chain(others), |shape| shape.shared_bytes(), hardware.shared_memory)
}

fn heads(problem: &Problem, hardware: &Hardware) -> Result<Heads, Unfit> {
    match hardware.capability {
        Some(_) => Heads::of(problem),
        None => Err(Unfit::Device("8.0 or later")),
    }
}

pub(super) fn plan(problem: &Problem, rule: &Rule, hardware: &Hardware) -> Result<Kernels<Tiles, SweepTiles>, Unfit> {
    let heads = heads(problem, hardware)?;
    Kernels::new(problem, forward(heads, rule, hardware), |sweep| backward(heads, rule, hardware, sweep))
}

/// Where the queries of a key head fill a strip or two, warps stream. More queries get the tiles of any forward pass.
pub(super) fn plan_cached(problem: &Problem, rule: &Rule, hardware: &Hardware) -> Result<Shapes, Unfit> {
    // Operands of 16 bits would cost a copy of the whole cache.
    let precision = if problem.precision == Precision::Exact { Precision::Exact } else { Precision::Tf32 };
    let heads = heads(&Problem { precision, ..*problem }, hardware)?;
    let pairs = problem.queries.div_ceil(2 * problem.sequences().max(1));
    if pairs * problem.heads > 16 * problem.key_heads {
        return forward(heads, rule, hardware).map(Shapes::AmpereCached);
    }
    // With waves of cubes, two share a multiprocessor, so that one loads while the other starts or ends.
    let is_crowded = problem.sequences() * problem.key_heads > 3 * hardware.multiprocessors;
    let most_bytes = if is_crowded { STREAMED_BYTES / 2 } else { STREAMED_BYTES };
    let tiles = [128, 64, 32, 16].map(|columns| Tiles { heads, warps: 1, strips: 1, sharers: 1, columns });
    let tiles = tiles.into_iter().filter(|tiles| tiles.loads_within(most_bytes));
    let choices = [4, 2, 1].into_iter().flat_map(|warps| tiles.clone().map(move |tiles| Streams { tiles, warps }));
    first_that_fits(choices, |streams| streams.shared_bytes(), hardware.shared_memory).map(Shapes::AmpereDecode)
}
