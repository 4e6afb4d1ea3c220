//! Choosing the Ampere kernels' tiles: the first of a list that the device has the shared memory for. The heads of the
//! lists are drawn from measurements on an H200.

use super::tiles::{DecodeTiles, WarpBackward, WarpTiles};
use crate::{
    engine::{
        common::Unfit,
        tensor_core::{BackwardKind, Kernels, Operands, first_that_fits},
    },
    problem::{Hardware, Precision, Problem},
    rule::Rule,
};

/// What the driver takes of a multiprocessor's shared memory for each cube.
const RESERVED_BYTES: usize = 1024;

/// Of the keys, or the values, that a decoding warp loads at a time. Measured on an H100.
const STREAMED_BYTES: usize = 16 << 10;

/// Ever smaller tiles, as warps and columns.
const SHRINKING: [(usize, usize); 6] = [(8, 64), (8, 32), (4, 64), (4, 32), (4, 16), (2, 16)];

/// A cube of four warps needs a second one beside it to keep a multiprocessor busy.
fn fits_twice(bytes: usize, hardware: &Hardware) -> bool {
    2 * bytes + RESERVED_BYTES <= hardware.shared_memory
}

fn operands(problem: &Problem, hardware: &Hardware) -> Result<Operands, Unfit> {
    hardware.capability.ok_or(Unfit::Device("8.0 or later"))?;
    // Operands of 16 bits would cost a copy of the whole cache.
    let keeps_precision = !problem.is_cached() || problem.precision == Precision::Exact;
    Operands::of(&Problem { precision: if keeps_precision { problem.precision } else { Precision::Tf32 }, ..*problem })
}

fn forward(operands: Operands, packs_gqa: bool, rule: &Rule, hardware: &Hardware) -> Result<WarpTiles, Unfit> {
    let tiles = |warps, strips, columns| WarpTiles { operands, warps, strips, warps_across: 1, columns, packs_gqa };
    let is_light = rule.score.is_none() && !rule.holds_registers();
    // Two strips halve what is read from shared memory for each product.
    let (strips, lines) = match operands.v.channels {
        ..=64 if is_light => (2, 2),
        ..=64 => (2, 1),
        65..=128 if !rule.holds_registers() => (2, 1),
        _ => (1, 1),
    };
    let paired = tiles(4, strips, lines * operands.v.format.line());
    let paired = fits_twice(paired.forward_layout().1, hardware).then_some(paired);
    let alone = SHRINKING.map(|(warps, columns)| tiles(warps, 1, columns));
    first_that_fits(paired.into_iter().chain(alone), |tiles| tiles.forward_layout().1, hardware.shared_memory)
}

fn backward(operands: Operands, rule: &Rule, hardware: &Hardware, kind: BackwardKind) -> Result<WarpBackward, Unfit> {
    let summed_channels = operands.k.channels + if kind.is_transposed() { operands.v.channels } else { 0 };
    let warps_across = summed_channels.div_ceil(256);
    let tiles = |warps, strips, columns| WarpTiles { operands, warps, strips, warps_across, columns, packs_gqa: false };
    let shape = |warps, strips, columns, stages| WarpBackward { tiles: tiles(warps, strips, columns), kind, stages };
    let is_light = !rule.has_slope() && !rule.holds_registers();
    let paired = (operands.widest() <= operands.k.format.line() && is_light).then(|| shape(4, 2, 32, 2));
    let paired = paired.filter(|paired| fits_twice(paired.layout().bytes, hardware));
    let others =
        SHRINKING.into_iter().flat_map(|(warps, columns)| [2, 1].map(|stages| shape(warps, 1, columns, stages)));
    first_that_fits(paired.into_iter().chain(others), |shape| shape.layout().bytes, hardware.shared_memory)
}

pub type AmperePlan = Kernels<WarpTiles, WarpBackward>;

impl AmperePlan {
    pub fn ampere(problem: &Problem, rule: &Rule, hardware: &Hardware) -> Result<Self, Unfit> {
        let operands = operands(problem, hardware)?;
        let forward = forward(operands, problem.is_cached(), rule, hardware);
        Self::new(problem, forward, |kind| backward(operands, rule, hardware, kind))
    }
}

impl WarpTiles {
    /// The cubes of a forward kernel that a device runs at once. Registers allow eight warps to a multiprocessor.
    pub fn resident_cubes(self, hardware: &Hardware) -> usize {
        let by_memory = (hardware.shared_memory + RESERVED_BYTES) / (self.forward_layout().1 + RESERVED_BYTES);
        hardware.multiprocessors * by_memory.min(8 / self.warps)
    }

    /// Whether a step's keys, and its values, take at most `bytes`, or as few as they can.
    fn loads_within(self, bytes: usize) -> bool {
        self.columns == 16 || self.forward_layout().0[1..].iter().all(|buffers| buffers.layout.bytes() <= bytes)
    }
}

impl DecodeTiles {
    /// Whether the call reads a cache, and the queries of a key head fill no more than a strip or two.
    pub fn suit(problem: &Problem) -> bool {
        problem.is_cached() && problem.queries.div_ceil(2 * problem.sequences().max(1)) * problem.group() <= 16
    }

    pub fn new(problem: &Problem, hardware: &Hardware) -> Result<Self, Unfit> {
        let operands = operands(problem, hardware)?;
        // With waves of cubes, two share a multiprocessor, so that one loads while the other starts or ends.
        let is_crowded = problem.sequences() * problem.key_heads > 3 * hardware.multiprocessors;
        let most_bytes = if is_crowded { STREAMED_BYTES / 2 } else { STREAMED_BYTES };
        let tiles = |columns| WarpTiles { operands, warps: 1, strips: 1, warps_across: 1, columns, packs_gqa: true };
        let sizes = [128, 64, 32, 16].map(tiles).into_iter().filter(|tiles| tiles.loads_within(most_bytes));
        let choices = [4, 2, 1].into_iter().flat_map(|warps| sizes.clone().map(move |tiles| Self { tiles, warps }));
        let mut chosen = first_that_fits(choices, |choice| choice.layout().2, hardware.shared_memory)?;
        // Large loads pay where a cube outlasts the others, or waits for a block table. A single sequence without pages
        // has neither, and its splits end closer together with small ones.
        if problem.sequences() == 1 && !problem.is_paged && !chosen.tiles.loads_within(STREAMED_BYTES / 2) {
            chosen.tiles.columns /= 2;
        }
        Ok(chosen)
    }

    /// The most cubes to split a call into, if it has `tiles` before that. Each cube ends in a merge, so one wave of
    /// them is best, provided that equal splits of the tiles would nearly fill it.
    pub fn wanted_cubes(tiles: usize, hardware: &Hardware) -> usize {
        let wave = hardware.multiprocessors;
        if wave % tiles.max(1) <= wave / 10 { wave } else { 3 * wave }
    }
}
