//! Choosing the Ampere kernels' tiles: the first of a list that the device has the shared memory for. The heads of the
//! lists are drawn from measurements on an H100 and an H200.

use super::tiles::{Mainloop, WarpTiles, Widening};
use crate::{
    engine::{
        common::Unfit,
        tensor_core::{
            BackwardKind, Operands, bias_format, can_pair_heads, first_that_fits, gains_by_packing, may_pack_gqa,
            needs_splitting, packed_rows,
        },
    },
    problem::{Hardware, Problem},
    rule::Rule,
    schedule::Pace,
};

/// What the driver takes of a multiprocessor's shared memory for each cube.
const RESERVED_BYTES: usize = 1024;

/// Ever smaller tiles, as warps and columns.
pub(super) const SHRINKING: [(usize, usize); 6] = [(8, 64), (4, 64), (8, 32), (4, 32), (4, 16), (2, 16)];

/// The most queries, or keys, of a short sequence.
pub const SHORT: usize = 64;

/// A cube of four warps needs a second one beside it to keep a multiprocessor busy.
pub(super) fn fits_twice(bytes: usize, hardware: &Hardware) -> bool {
    2 * bytes + RESERVED_BYTES <= hardware.shared_memory
}

/// The smallest of 16, 32 and 64 that holds `count`, or else the last.
pub fn fitted(count: usize) -> usize {
    count.next_power_of_two().clamp(16, SHORT)
}

/// Of a tile that packs GQA, and whose warps have one strip. Pairs make a merge longer, so they are taken only where they
/// save a strip.
pub(super) fn slot_heads(problem: &Problem, rule: &Rule) -> usize {
    if problem.group() > 8 && can_pair_heads(problem, rule) { 2 } else { 1 }
}

/// If the Ampere engine can take the problem.
pub fn ampere_operands(problem: &Problem, hardware: &Hardware) -> Result<Operands, Unfit> {
    match (hardware.capability, hardware.card_capability) {
        (Some(_), _) => Operands::of(problem),
        (_, Some(80..)) => Err(Unfit::NoInlinePtx),
        (_, Some(70..)) => Err(Unfit::OldTensorCores),
        _ => Err(Unfit::Device("8.0 or later")),
    }
}

impl WarpTiles {
    /// What the choices of a call have in common.
    pub(super) fn plain(problem: &Problem, hardware: &Hardware) -> Result<Self, Unfit> {
        Ok(Self {
            operands: ampere_operands(problem, hardware)?,
            warps: 1,
            strips: 1,
            warps_across: 1,
            columns: 16,
            packs_gqa: false,
            slot_heads: 1,
            is_split: false,
            swizzles: true,
            pipeline: Mainloop::Alternating,
            rescales_lazily: false,
            bias: None,
            widening: problem.has_fp8_cache.then_some(Widening::InPlace),
        })
    }

    /// For a kernel of some `kind`, or the forward one, that takes `bytes` of shared memory. Registers allow eight warps to
    /// a multiprocessor, and twice as many if their sums are few. A step takes at least one wait for memory.
    pub(super) fn pace_with(self, bytes: usize, kind: Option<BackwardKind>, hardware: &Hardware) -> Pace {
        let summed = self.strips
            * if kind.is_some() {
                self.operands.k.channels + self.operands.v.channels
            } else {
                self.operands.v.channels
            };
        let by_registers =
            if summed <= 64 || self.columns * self.strips <= 16 && summed <= 128 { 16 } else { 8 } / self.warps;
        let together = ((hardware.shared_memory + RESERVED_BYTES) / (bytes + RESERVED_BYTES)).min(by_registers).max(1);
        let operations = self.operands.operations(self.tiling(false), kind) * self.operands.k.format.size() as f64;
        let by_products = operations / 5e6 * 8.0 / self.warps.min(8) as f64;
        Pace { cubes: hardware.multiprocessors * together, step: by_products.max(1.5) }
    }

    /// Of a forward kernel.
    pub(super) fn pace(self, hardware: &Hardware) -> Pace {
        self.pace_with(self.forward_layout().1, None, hardware)
    }

    /// The rows that the longest sequence needs: those of a head, or with PackGQA those of a group.
    pub fn rows_needed(problem: &Problem) -> usize {
        let is_packed = problem.is_cached() || (problem.is_dense() && problem.queries <= SHORT);
        if is_packed { packed_rows(problem, 2) } else { problem.longest_queries }
    }

    /// The tiles of the forward kernel, from the best to the smallest.
    fn choices(problem: &Problem, rule: &Rule, hardware: &Hardware) -> Result<Vec<Self>, Unfit> {
        let problem = &problem.as_small_pack(hardware).unwrap_or(*problem);
        let plain @ Self { operands: Operands { v, .. }, .. } = Self::plain(problem, hardware)?;
        let is_short = problem.keys <= 2 * SHORT;
        let slot_heads = if is_short && problem.is_cached() { slot_heads(problem, rule) } else { 1 };
        let rows = Self::rows_needed(problem) / slot_heads;
        let (pipeline, bias) =
            (if is_short { Mainloop::Short } else { Mainloop::Alternating }, bias_format(problem, rule));
        let tiles = |warps, strips, columns| {
            let columns = problem.fixed_step().unwrap_or(columns);
            let swizzles = strips == 1 || v.channels > v.format.line();
            let rescales_lazily = strips == 2 && v.channels > 64;
            Self { warps, strips, columns, slot_heads, pipeline, bias, swizzles, rescales_lazily, ..plain }
        };
        let is_light = rule.score.is_none() && !rule.holds_registers();
        // Two strips halve what is read from shared memory for each product.
        let (strips, lines) = match v.channels {
            ..=64 if is_light => (2, 2),
            ..=64 => (2, 1),
            65..=128 if !rule.holds_registers() => (2, 1),
            _ => (1, 1),
        };
        let columns = lines * v.format.line();
        // A lone warp takes as long for keys that do not exist, and the host knows only a cache's capacity.
        let most = if problem.is_cached() && is_short && rows <= 16 {
            (8192 / (v.channels * v.format.size())).next_power_of_two().clamp(16, 32)
        } else {
            columns
        };
        let paired = match rows <= SHORT || is_short {
            true => [fitted(problem.keys).min(most), 32].map(|columns| tiles(fitted(rows) / 16, 1, columns)),
            false => [tiles(4, strips, columns), tiles(4, strips, columns / strips)],
        };
        let paired = paired.into_iter().filter(|tiles| fits_twice(tiles.forward_layout().1, hardware));
        let alone = SHRINKING.map(|(warps, columns)| tiles(warps, 1, columns));
        Ok(paired.chain(alone).chain([Self { bias: None, ..tiles(2, 1, 16) }]).collect())
    }

    /// For the forward kernel, with one head in a tile.
    pub fn unpacked(problem: &Problem, rule: &Rule, hardware: &Hardware) -> Result<Self, Unfit> {
        first_that_fits(
            Self::choices(problem, rule, hardware)?,
            |tiles| tiles.forward_layout().1,
            hardware.shared_memory,
        )
    }

    /// For the forward kernel.
    pub fn new(problem: &Problem, rule: &Rule, hardware: &Hardware) -> Result<Self, Unfit> {
        let chosen = Self::unpacked(problem, rule, hardware)?;
        let packed = Self { packs_gqa: true, is_split: true, bias: None, ..chosen };
        let is_short = chosen.pipeline == Mainloop::Short;
        let may_pack = problem.is_cached() || may_pack_gqa(problem, rule);
        let is_split = may_pack
            && !is_short
            && (problem.is_cached() || needs_splitting(problem, packed.tiling(false), packed.pace(hardware)));
        let packs_gqa =
            is_split || problem.is_cached() || may_pack && gains_by_packing(problem, chosen.rows(), 2 * chosen.strips);
        Ok(if packs_gqa { Self { is_split, ..packed } } else { chosen })
    }
}
